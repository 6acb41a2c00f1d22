"""An optimized copy of a model beside the untouched one."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from encoding_ops import optimization_report, optimize


def with_random_norms(model):
    """Fresh norms hide mistakes: many start as the identity, and some at zero."""
    with torch.no_grad():
        for module in model.modules():
            if getattr(module, "running_var", None) is not None:
                for tensor in (module.weight, module.running_var):
                    if tensor is not None:
                        tensor.uniform_(0.5, 1.5)
                for tensor in (module.bias, module.running_mean):
                    if tensor is not None:
                        tensor.uniform_(-0.2, 0.2)
    return model


def step(model, inputs):
    """Everything that one call and its backward give or change."""
    torch.manual_seed(1)
    model.zero_grad()
    inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
    outputs = [leaf for leaf in tree_leaves(model(*inputs)) if isinstance(leaf, torch.Tensor)]
    if losses := [output.sin().mean() for output in outputs if output.requires_grad]:
        sum(losses).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return outputs, inputs, gradients, model.state_dict()


def assert_same_step(optimized, stock, *inputs):
    """Returns the report."""
    with optimization_report(optimized) as report:
        got = step(optimized, inputs)
    expected = step(stock, inputs)
    assert_close(got, expected)
    assert [x.stride() for x in got[0]] == [x.stride() for x in expected[0]]
    return report


def compare(model, *inputs):
    return assert_same_step(optimize(copy.deepcopy(model)), model, *inputs)


def operators_run_by(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return {event.name for event in profile.events()}
