"""The max pooling that `optimize` uses, against torch's in float64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import each_dtype, each_layout, in_layout

WINDOWS = [(3, 2, 1), (3, 2, 0), (2, 2, 0), (3, 1, 1), (1, 1, 0), (2, 1, 1), (5, 3, 2), (15, 4, 7)]


def max_pool(x, *window):
    return torch.ops.encoding._max_pool(x, *window)[0]


def assert_like_torch(x, window):
    exact = x.detach().cpu().double().contiguous().requires_grad_()
    y, expected = max_pool(x.requires_grad_(), *window), F.max_pool2d(exact, *window)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y.cpu().double(), expected, rtol=0, atol=0, equal_nan=True)
    # Small integers, whose sums are exact.
    gradient = torch.randint_like(expected, -3, 4)
    y.backward(gradient.to(y))
    expected.backward(gradient)
    assert_close(x.grad.cpu().double(), exact.grad, rtol=0, atol=0)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("channels", [3, 16])
@each_dtype
@each_layout
def test_values_and_ties(device, window, channels, dtype, layout):
    x = torch.randn(2, channels, 11, 18, device=device).mul(2).round().relu()
    assert_like_torch(in_layout(x.to(dtype), layout), window)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite(device, value):
    x = torch.randn(2, 8, 9, 9, device=device)
    x[torch.rand_like(x) < 0.7] = value
    assert_like_torch(in_layout(x, "channels_last"), (3, 2, 1))


def test_second_and_batched_derivatives(device):
    x = torch.randn(2, 2, 5, 4, dtype=torch.float64, device=device, requires_grad=True)

    def function(x):
        return max_pool(x, 3, 2, 1).square()

    assert torch.autograd.gradcheck(function, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)
