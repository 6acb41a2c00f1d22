"""flownet_correlation. test_correlation.py covers the kernels that it shares with correlation."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close

from correlation_cases import flownet_options, flownet_problem
from support import assert_values, each_case, each_dtype, each_non_finite, each_striding, positive

flownet_correlation = torch.ops.encoding.flownet_correlation


def call(shape, *options):
    return {"shape": shape, **flownet_options(*options)}


# The options are pad_size, kernel_size, max_displacement, stride1 and stride2.
CASES = {
    "flownetc": call((1, 12, 22, 27), 20, 1, 20, 1, 2),
    "pwc": call((2, 20, 13, 19), 4, 1, 4, 1, 1),
    "no_displacement": call((2, 5, 7, 9), 0, 1, 0, 1, 1),
    "cropped": call((2, 5, 15, 19), 1, 1, 4, 1, 1),
    "padded": call((2, 5, 7, 9), 5, 1, 2, 1, 1),
    "strided": call((2, 5, 15, 18), 3, 1, 3, 2, 1),
    "cropped_and_strided": call((2, 5, 19, 24), 0, 3, 5, 3, 2),
    "stride2_leaves_a_remainder": call((2, 5, 11, 13), 5, 1, 5, 1, 3),
    "stride2_beyond_the_displacement": call((2, 5, 11, 13), 2, 1, 2, 1, 3),
    "windows_leave_the_padding": call((2, 5, 11, 13), 2, 5, 2, 1, 2),
    "even_kernel": call((2, 5, 11, 13), 3, 4, 2, 1, 1),
    "kernel_of_two": call((2, 5, 11, 13), 2, 2, 2, 1, 1),
    "split_patch": call((1, 5, 14, 23), 20, 1, 20, 1, 1),
}
WORKLOADS = {
    "large_flownetc": call((4, 256, 48, 64), 20, 1, 20, 1, 2),
    "large_pwc": call((8, 32, 96, 128), 4, 1, 4, 1, 1),
}
each_path = pytest.mark.parametrize(
    "case", [CASES["pwc"], CASES["windows_leave_the_padding"]], ids=["plain", "windows"]
)


@each_case(CASES, WORKLOADS)
@each_dtype
def test_sizes_and_options(device, case, dtype, unwritten_memory_is_nan):
    flownet_problem(device=device, dtype=dtype, **case).check_both_layouts()


@pytest.mark.parametrize("kernel_size", [1, 2, 3, 5])
def test_every_small_setting(device, kernel_size):
    for pad_size, reach, stride1, stride2 in product([0, 1, 4], [0, 2, 3], [1, 2, 3], [1, 2]):
        options = flownet_options(pad_size, kernel_size, reach, stride1, stride2)
        flownet_problem((1, 2, 11, 12), device, **options).check()


@each_path
@each_striding
def test_strides(device, case, striding):
    flownet_problem(device=device, **case).check_striding(striding)


@each_path
@each_non_finite
@pytest.mark.parametrize("key", ["input1", "input2", "grad_output"])
def test_non_finite_value_reaches_only_what_uses_it(device, case, value, key):
    flownet_problem(device=device, draw=positive, **case).check_with_one(value, key)


def test_is_correlation_averaged_over_channels(device):
    ones = torch.ones(1, 4, 5, 5, device=device)
    means = flownet_correlation(ones, ones, 4, 1, 4, 1, 1)
    assert_values(means[0, 40], [1] * 25)
    assert_close(4 * means, torch.ops.encoding.correlation(ones, ones, patch_size=9).flatten(1, 2))


def test_first_window_is_centred_on_the_first_pixel(device):
    ones = torch.ones(1, 1, 4, 4, device=device)
    assert_values(9 * flownet_correlation(ones, ones, 0, 3, 0, 1, 1), [4, 6, 6, 9])


def test_even_kernel_is_one_smaller_but_divides_by_its_size(device):
    ones = torch.ones(1, 1, 2, 2, device=device)
    assert_values(flownet_correlation(ones, ones, 0, 2, 0, 1, 1), [0.25] * 4)


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_mean_is_taken_before_rounding(device, kernel_size):
    twenties = torch.full((1, 256, 4, 4), 20, device=device, dtype=torch.float16)
    means = flownet_correlation(twenties, twenties, 0, kernel_size, 0, 1, 1)
    assert_values(means[..., 1, 1], [400])


@each_path
def test_small_float16_gradient_survives_the_division(device, case):
    problem = flownet_problem(device=device, dtype=torch.float16, **case)
    problem.tensors["input2"] *= 1024
    problem.grad_output *= 2**-14
    problem.check()
