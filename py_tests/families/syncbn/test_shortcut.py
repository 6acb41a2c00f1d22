"""A norm hands its residual's gradient to the norm that made the residual, if nobody could tell."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import syncbn_references
from encoding_ops.functional import syncbn_forward
from support import each_dtype, each_layout, in_layout
from syncbn_cases import assert_matches, random_arguments, random_input, run, safe_gradient

pytestmark = pytest.mark.portable


class Blocks:
    """Three residual blocks, whose branch is a sine. `results` are those of each."""

    def __init__(self, normalize, device):
        torch.manual_seed(0)
        self.x = random_input((4, 3, 5), torch.float64, device).requires_grad_()
        self.weight = torch.rand(3, dtype=torch.float64, device=device).add(0.5).requires_grad_()
        self.normalize = normalize
        self.results = [self.block(self.x)]
        for _ in range(2):
            self.results.append(self.block(self.results[-1]))
        self.loss = self.results[-1].square().sum()

    def block(self, x):
        return self.normalize(x.sin(), self.weight, None, None, None, activation="relu", residual=x)


def plain(blocks):
    blocks.loss.backward()


def with_tensor_hook(blocks):
    blocks.results[1].register_hook(lambda gradient: gradient.square())
    blocks.loss.backward()


def with_retained_gradient(blocks):
    blocks.results[1].retain_grad()
    blocks.loss.backward()
    return blocks.results[1].grad


def with_node_hooks(blocks):
    seen = []
    blocks.results[0].grad_fn.register_prehook(lambda given: seen.append(given[0].clone()))
    blocks.results[1].grad_fn.register_hook(lambda _, given: seen.append(given[0].clone()))
    blocks.loss.backward()
    return seen


def by_autograd_grad(blocks):
    return torch.autograd.grad(blocks.loss, [blocks.results[1], blocks.x])


def for_some_inputs(blocks):
    blocks.loss.backward(inputs=[blocks.results[0], blocks.weight])
    return blocks.results[0].grad


def twice(blocks):
    blocks.loss.backward(retain_graph=True)
    blocks.loss.backward()


def with_a_second_derivative(blocks):
    [gradient] = torch.autograd.grad(blocks.loss, blocks.x, create_graph=True)
    (blocks.loss + gradient.square().sum()).backward()


def with_two_shortcuts(blocks):
    (blocks.loss + blocks.block(blocks.results[1]).sum() + blocks.results[1].sum()).backward()


def with_only_a_shortcut(blocks):
    x = blocks.x.cos()
    y = blocks.normalize(x, None, None, None, None, activation="relu", residual=blocks.results[0])
    y.square().sum().backward()


def checkpointed(blocks, use_reentrant):
    def two(x):
        return blocks.block(blocks.block(x))

    checkpoint(two, blocks.results[0], use_reentrant=use_reentrant).square().sum().backward()


def after_an_error(blocks):
    def fail(gradient):
        raise ZeroDivisionError

    source = blocks.results[0]
    branch = source.sin()
    branch.register_hook(fail)
    y = blocks.normalize(branch, None, None, None, None, activation="relu", residual=source)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    source.square().sum().backward()


USES = [
    plain,
    with_tensor_hook,
    with_retained_gradient,
    with_node_hooks,
    by_autograd_grad,
    for_some_inputs,
    twice,
    with_a_second_derivative,
    with_two_shortcuts,
    with_only_a_shortcut,
    pytest.param(partial(checkpointed, use_reentrant=True), id="reentrant_checkpoint"),
    pytest.param(partial(checkpointed, use_reentrant=False), id="checkpoint"),
    after_an_error,
]


@pytest.mark.parametrize("use", USES)
def test_every_observer_gets_the_whole_gradient(device, use):
    def outcome(normalize):
        blocks = Blocks(normalize, device)
        return use(blocks), blocks.x.grad, blocks.weight.grad

    assert_close(outcome(syncbn_forward), outcome(syncbn_references.syncbn_forward))


def operators_in_backward(loss):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    return profile.events()


def test_the_earlier_norm_does_the_addition(device):
    events = operators_in_backward(Blocks(syncbn_forward, device).loss)
    additions = [event for event in events if event.name in ("aten::add", "aten::add_")]
    # The engine's own additions come after the node has returned.
    assert (
        sum(event.cpu_parent.name.startswith("torch::autograd::CppNode") for event in additions)
        == 2
    )


@pytest.mark.cuda
@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(9, 256, 31, 31), (5, 82, 75, 75), (64, 96, 40, 40)], ids=str)
def test_the_kernel_adds_the_two_gradients(shape, dtype, layout):
    arguments = random_arguments(shape, dtype, "cuda", layout, residual=True)
    # Few enough digits that their sum is exact in every dtype.
    first = (safe_gradient(arguments, activation="relu") * 8).round() / 8
    second = in_layout(first.sign() * torch.randint_like(first, 8) / 4, layout)
    exact = run(
        syncbn_references.syncbn_forward,
        arguments,
        first + second,
        torch.float64,
        activation="relu",
    )
    leaves = {n: t.requires_grad_() for n, t in arguments.items() if "running" not in n}
    y = syncbn_forward(**arguments, activation="relu")
    # Its ReLU lets everything through, so its residual's gradient is `second`.
    ones = torch.ones_like(arguments["weight"])
    z = syncbn_forward(torch.zeros_like(y), ones, ones, None, None, activation="relu", residual=y)
    events = operators_in_backward((y * first).sum() + (z * second).sum())

    assert any(event.name == "encoding::_syncbn_shortcut_backward" for event in events)
    running = {name: t for name, t in arguments.items() if "running" in name}
    gradients = {name: leaf.grad for name, leaf in leaves.items()}
    assert_matches({"output": y.detach(), **gradients, **running}, exact)
