"""What FlopCounterMode counts for each row of operator_table.py."""

from math import prod

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import matrix_forms
from encoding_ops import functional
from operator_table import SAMPLES
from support import run_python

# In forward passes. Any other gradient costs one.
GRADIENT_COSTS = {
    ("aggregate", "codewords"): 0,
    ("deform_conv2d", "bias"): 0,
    ("encode", "x"): 1.5,
    ("encode", "scale"): 0.5,
}


def each(condition):
    return pytest.mark.parametrize("sample", list(filter(condition, SAMPLES)), ids=str)


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def forward_and_backward(function, tensors, wanted):
    tensors = {name: t.detach().requires_grad_(name in wanted) for name, t in tensors.items()}
    outputs = []
    forward = flops(lambda: outputs.extend(function(**tensors)))
    return forward, flops(outputs[0].sum().backward) if wanted else 0


@each(lambda sample: True)
def test_forward(sample):
    batch, side = 3, 7
    call, tensors = sample.bind(sample.op), sample.make("cpu", batch=batch, side=side)
    frame = (side, side) if sample.has_products else call(**tensors)[0].shape[-2:]
    expected = 2 * batch * prod(frame) * sample.terms_per_pixel
    for context in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with context:
            assert flops(lambda: call(**tensors)) == expected


@each(lambda sample: sample.terms_per_pixel)
def test_only_the_wanted_gradients_count(sample):
    for name in sample.differentiable:
        forward, backward = forward_and_backward(sample.bind(sample.op), sample.make("cpu"), [name])
        assert backward == forward * GRADIENT_COSTS.get((sample.name, name), 1), name


@each(lambda sample: sample.name in ("encode", "aggregate"))
def test_counts_as_the_matrix_products_of_stock_torch_do(sample):
    ours, stock = (
        forward_and_backward(sample.bind(function), sample.make("cpu"), sample.differentiable)
        for function in (sample.op, getattr(matrix_forms, sample.name))
    )
    assert ours == stock


def test_flownet_counts_the_window_that_an_even_kernel_size_gives():
    x = torch.empty(1, 5, 8, 8, device="meta")
    assert flops(lambda: functional.flownet_correlation(x, x, 1, 4, 0, 1, 1)) == 2 * 64 * 5 * 9


COUNT = """
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    torch.ops.encoding.correlation(*torch.ones(2, 1, 3, 4, 5))
print(counter.get_total_flops(), type(torch.utils.flop_counter.__loader__).__name__)
"""


@pytest.mark.parametrize("first", ["torch", "torch.utils.flop_counter"])
def test_either_may_be_imported_first(first):
    printed = run_python("-c", f"import {first}, encoding_ops{COUNT}")
    assert printed.split() == ["120", "SourceFileLoader"]
