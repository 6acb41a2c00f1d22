import re

import pytest
import torch

from deformable_cases import attention_problem, convolution_problem

ATTENTION = [
    ("spatial_shapes", torch.ones(2, 3).long(), "spatial_shapes to be of shape [2, 2], got [2, 3]"),
    ("level_start_index", torch.ones(3).long(), "level_start_index to be of shape [2], got [3]"),
    ("sampling_locations", torch.ones(2, 5, 2, 3, 4, 2), "of shape [2, 5, 2, 2, 4, 2], got"),
    ("attention_weights", torch.ones(2, 5, 2, 8), "weights to be of shape [2, 5, 2, 2, 4], got"),
    ("attention_weights", torch.ones(2, 5, 2, 2, 4).double(), "or float32, got float64"),
    ("value", torch.ones(()).expand(2, 2**31, 2, 1), "value to be of fewer than 2^31 pixels"),
]
CONVOLUTION = [
    ("weight", torch.ones(16, 5, 3, 3), "weight to be of shape [groups * n, 16 / groups, kH, kW]"),
    ("weight", torch.ones(15, 8, 3, 3), "weight to be of shape [groups * n, 16 / groups, kH, kW]"),
    ("weight", torch.ones(16, 16, 0, 3), "weight to be of at least one row and column"),
    ("weight", torch.ones(16, 16, 3, 3).half(), "weight to be float32, got float16"),
    ("bias", torch.ones(3), "bias to be of shape [16], got [3]"),
    ("offset", torch.ones(2, 27, 9, 13), "offset to be of 18 channels for each of some groups"),
    ("offset", torch.ones(2, 54, 9, 13), "groups that divide the 16 of input"),
    ("offset", torch.ones(2, 18, 9, 12), "offset to be of shape [2, 18, 9, 13], got"),
    ("mask", torch.ones(2, 18, 9, 13), "mask to be of shape [2, 9, 9, 13], got"),
    ("stride", [1, 0], "stride to be from 1 to 536870911, got 0"),
    ("padding", [2**28, 1], "padding to be such that the padded input has sides below 2^29"),
    ("dilation", [1, 8], "input to be at least 17 wide once padded"),
]


def assert_refused(problem, name, value, message):
    with pytest.raises(RuntimeError, match=f"^{problem.name}: expected .*{re.escape(message)}"):
        problem.op(**problem.arguments | {name: value})


@pytest.mark.parametrize(("name", "value", "message"), ATTENTION)
def test_attention(name, value, message):
    assert_refused(attention_problem("cpu", queries=5), name, value, message)


@pytest.mark.parametrize(("name", "value", "message"), CONVOLUTION)
def test_convolution(name, value, message):
    assert_refused(convolution_problem("cpu"), name, value, message)
