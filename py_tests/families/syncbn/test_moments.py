import math

import pytest
import torch

import syncbn_references
from encoding_ops.functional import moments
from support import assert_rounded_from, assert_values, compute_dtype, each_dtype, each_layout
from syncbn_cases import each_shape, random_input

pytestmark = pytest.mark.portable


@each_shape
@each_dtype
@each_layout
def test_shapes(device, shape, dtype, layout):
    x = random_input(shape, dtype, device, layout).requires_grad_()
    wide = x.detach().double().requires_grad_()
    got, exact = moments(x), syncbn_references.moments(wide)
    incoming = [torch.randn_like(moment) for moment in got]
    torch.autograd.backward(got, incoming)
    torch.autograd.backward(exact, incoming)
    for moment, expected in zip(got, exact, strict=True):
        assert moment.dtype == compute_dtype(dtype)
        assert_rounded_from(moment, expected)
    assert_rounded_from(x.grad, wide.grad)


def test_one_output_unused(device):
    x = torch.tensor([[1.0], [3.0]], device=device, requires_grad=True)
    moments(x)[1].backward()
    assert_values(x.grad, [1, 3])


def test_bad_values_stay_in_their_channel(device):
    x = torch.ones(2, 3, 5, device=device)
    x[0, 0, 0], x[1, 2, 4] = math.inf, math.nan
    expected = x.new_tensor([math.inf, 1, math.nan])
    torch.testing.assert_close(moments(x), (expected, expected), equal_nan=True)


def test_refusals(device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match="moments: expected input to be of at least 2 dim"):
        moments(x[0])
    with pytest.raises(RuntimeError, match="_moments_backward: expected grad_mean_square to be"):
        torch.ops.encoding._moments_backward(x[0], x[0, :2], x)
