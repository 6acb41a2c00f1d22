"""correlation.

On the GPU, a block takes a tile of 16 to 128 pixels from one lattice of a dilated patch, and
channels 64 bytes at a time. A patch too big for a block takes several launches. A kernel, stride or
padding takes a scratch volume, in chunks of images and then of displacements if there are few
channels.
"""

import pytest
import torch
from torch.testing import assert_close

from correlation_cases import correlation_problem, each_channel_count
from support import (
    assert_values,
    each_16_bit_dtype,
    each_case,
    each_dtype,
    each_non_finite,
    each_striding,
    positive,
)

pytestmark = pytest.mark.portable

correlation = torch.ops.encoding.correlation


def call(shape, patch_size, **options):
    return {"shape": shape, "patch_size": patch_size, **options}


PATCHES = {
    "one": call((2, 8, 9, 17), 1),
    "three": call((2, 8, 33, 35), 3),
    "whole_tiles": call((2, 16, 16, 32), 9),
    "ragged": call((2, 16, 19, 37), 9),
    "even": call((2, 8, 13, 18), (4, 6)),
    "oblong": call((2, 8, 13, 40), (3, 17)),
    "two_rows": call((2, 8, 13, 40), (2, 30)),
    "stereo": call((2, 16, 5, 100), (1, 81)),
    "short_stereo": call((2, 16, 7, 45), (1, 21)),
    "column": call((2, 8, 37, 9), (21, 1)),
    "wide": call((1, 8, 22, 27), 21),
    "dilated": call((1, 8, 23, 29), 21, dilation_patch=2),
    "dilated_unequally": call((2, 8, 23, 29), (5, 7), dilation_patch=(3, 2)),
    "dilated_stereo": call((2, 8, 5, 70), (1, 21), dilation_patch=(5, 2)),
    "dilated_even": call((2, 8, 17, 22), (4, 2), dilation_patch=(2, 3)),
    "dilated_beyond_the_frame": call((2, 8, 9, 12), 3, dilation_patch=(40, 11)),
    "split_both_ways": call((1, 5, 23, 26), 41),
    "split_row": call((1, 5, 2, 700), (1, 1300)),
    "split_column": call((2, 5, 38, 11), (35, 3)),
    "split_and_dilated": call((1, 3, 21, 30), (37, 40), dilation_patch=2),
    "one_pixel": call((3, 8, 1, 1), 9),
    "one_row": call((2, 8, 1, 150), 5),
    "one_column": call((2, 8, 150, 1), 5),
    "frame_within_a_tile": call((2, 8, 3, 2), 3),
    "frame_within_the_patch": call((2, 196, 6, 8), 9),
    "many_images": call((66_001, 2, 1, 2), (1, 3)),
}
WINDOWS = {
    "kernel": call((2, 32, 14, 19), 5, kernel_size=3, padding=1),
    "kernel_unpadded": call((2, 8, 14, 19), 3, kernel_size=(2, 5)),
    "kernel_covers_the_frame": call((2, 8, 6, 7), 3, kernel_size=(6, 7)),
    "kernel_dilated": call((2, 8, 14, 19), 3, kernel_size=3, padding=2, dilation=(2, 3)),
    "stride": call((2, 8, 14, 19), 5, stride=(2, 3)),
    "stride_beyond_the_frame": call((2, 8, 6, 7), 3, stride=10),
    "padding": call((2, 8, 9, 11), 5, padding=(1, 4)),
    "padding_beyond_the_kernel": call((2, 8, 5, 6), 3, kernel_size=2, padding=5),
    "stride_undoes_padding": call((2, 8, 3, 3), 3, stride=2, padding=1),
    "one_axis_only": call((2, 8, 9, 21), (1, 9), kernel_size=(1, 3), padding=(0, 1)),
    "chunks_of_images": call((7, 24, 12, 15), 7, kernel_size=3, padding=1),
    "chunks_of_rows": call((2, 12, 20, 23), 9, kernel_size=3, stride=2, padding=1),
    "chunks_within_a_row": call((1, 1, 20, 45), (3, 41), kernel_size=3, stride=3),
    "split_patch": call((1, 4, 12, 25), 41, kernel_size=2),
    "everything": call(
        (2, 7, 21, 26),
        (4, 5),
        kernel_size=(3, 2),
        stride=(2, 3),
        padding=(3, 1),
        dilation=(2, 3),
        dilation_patch=(3, 2),
    ),
}
# Enough tiles for the largest blocks.
WORKLOADS = {
    "flownetc": call((4, 256, 48, 64), 21, dilation_patch=2),
    "pwc_level_2": call((8, 32, 96, 128), 9),
    "pwc_level_3": call((8, 64, 48, 64), 9),
    "pwc_ragged": call((1, 32, 271, 483), 9),
    "dispnetc": call((1, 128, 96, 192), (1, 81)),
    "patch_matching": call((4, 64, 48, 64), 9, kernel_size=3, padding=1),
    "large_split": call((2, 72, 50, 61), 41),
    "lower_halves_of_some_images": call((3, 864, 5, 6), 41),
    "large_chunks": call((5, 3, 150, 201), 9, kernel_size=3, stride=2),
    "over_65535_rows": call((1, 2, 270_001, 2), 3),
    "over_65535_columns": call((1, 2, 1, 1_100_001), (1, 3)),
}
# One for each path. The middle pixel's patch lies inside the frame.
PATHS = {
    "square": call((2, 40, 15, 20), 9),
    "stereo": call((2, 40, 3, 52), (1, 41)),
    "dilated": call((2, 40, 17, 19), 7, dilation_patch=2),
    "split": call((1, 8, 39, 8), (35, 3)),
    "windows": call((2, 16, 15, 18), 7, kernel_size=3, padding=1),
}
each_path = pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)


@each_case(PATCHES | WINDOWS, WORKLOADS)
@each_dtype
def test_sizes_and_options(device, case, dtype, unwritten_memory_is_nan):
    correlation_problem(device=device, dtype=dtype, **case).check_both_layouts()


@each_channel_count
@each_dtype
@pytest.mark.parametrize(
    "options",
    [{"patch_size": 5}, {"patch_size": (1, 19)}, {"patch_size": 3, "dilation_patch": 2}],
    ids=["square", "stereo", "dilated"],
)
def test_channels(device, channels, dtype, options):
    correlation_problem((1, channels, 9, 21), device, dtype, **options).check_both_layouts()


@each_path
@each_striding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides(device, case, striding, dtype):
    correlation_problem(device=device, dtype=dtype, **case).check_striding(striding)


@each_path
def test_each_gradient_alone(device, case):
    correlation_problem(device=device, **case).check_each_gradient_alone()


@each_path
def test_repeats_without_being_asked(device, case):
    correlation_problem(device=device, **case).check_repeats()


@pytest.mark.parametrize(
    ("sizes", "unused"),
    [
        ({"patch_size": 3}, {"dilation": 0}),
        (
            {"kernel_size": (1, 3), "patch_size": (3, 1)},
            {"dilation": (0, 1), "dilation_patch": (1, 0)},
        ),
    ],
    ids=["kernel", "one_axis_each"],
)
def test_dilation_of_a_single_tap_may_be_zero(device, sizes, unused):
    first, second = torch.randn(2, 1, 3, 6, 7, device=device)
    correlation = torch.ops.encoding.correlation
    assert torch.equal(
        correlation(first, second, **sizes, **unused), correlation(first, second, **sizes)
    )
    with pytest.raises(RuntimeError, match="expected dilation"):
        correlation(first, second, kernel_size=3, patch_size=3, **unused)


def test_maps_may_be_expanded(device):
    problem = correlation_problem((3, 8, 9, 10), device, patch_size=5)
    first, second = problem.tensors.values()
    problem.tensors = {
        "input1": first[:1].expand_as(first),
        "input2": second[:, :1].expand_as(first),
    }
    problem.check()


@each_path
@each_dtype
@each_non_finite
@pytest.mark.parametrize("key", ["input1", "input2", "grad_output"])
def test_non_finite_value_reaches_only_what_uses_it(device, case, dtype, value, key):
    correlation_problem(device=device, dtype=dtype, draw=positive, **case).check_with_one(
        value, key
    )


@each_case(
    {"many_channels": call((1, 600, 9, 20), 5), "large_patch": call((1, 4, 24, 28), 21)},
    {"flownetc": WORKLOADS["flownetc"], "dispnetc": WORKLOADS["dispnetc"]},
)
def test_float32_sums_have_no_bias(device, case):
    correlation_problem(device=device, draw=positive, **case).check_both_layouts()


@each_path
@pytest.mark.parametrize(
    ("dtype", "features", "gradient"),
    [
        (torch.float32, 2.0**50, 2.0**-100),
        (torch.float32, 2.0**-50, 2.0**100),
        (torch.float16, 2.0**4, 2.0**-18),
        (torch.float16, 2.0**-8, 2.0**13),  # a window's sum of these is beyond float16
    ],
    ids=str,
)
def test_magnitudes(device, case, dtype, features, gradient):
    problem = correlation_problem(device=device, dtype=dtype, draw=positive, **case)
    for key, factor in {"input1": features, "input2": features, "grad_output": gradient}.items():
        problem.tensor(key).mul_(factor)
    problem.check()


@each_16_bit_dtype
def test_sums_are_not_kept_in_16_bits(device, dtype):
    ones = torch.ones(1, 4096, 2, 2, device=device, dtype=dtype)
    assert_values(correlation(ones, ones), [4096] * 4)


@pytest.mark.parametrize(
    ("patch", "dilation", "displacements"),
    [(3, 2, [-2, 0, 2]), (4, 1, [-1, 0, 1, 2]), (4, 2, [-3, -1, 1, 3]), (4, 3, [-4, -1, 2, 5])],
)
@pytest.mark.parametrize("axis", [0, 1], ids=["vertical", "horizontal"])
def test_displacements(device, patch, dilation, displacements, axis):
    ramp = torch.arange(-5.0, 6, device=device).unsqueeze(1 - axis).expand(1, 1, 11, 11)
    sizes = (patch, 1) if axis == 0 else (1, patch)
    volume = correlation(torch.ones_like(ramp), ramp, patch_size=sizes, dilation_patch=dilation)
    assert volume.shape == (1, *sizes, 11, 11)
    assert_values(volume[..., 5, 5], displacements)


def test_borders_count_as_zeros(device):
    neighbours = [4, 6, 4, 6, 9, 6, 4, 6, 4]
    ones = torch.ones(1, 2, 3, 3, device=device)
    assert_values(correlation(ones[:, :1], ones[:, :1], kernel_size=3, padding=1), neighbours)
    first = ones.clone().requires_grad_()
    correlation(first, ones, patch_size=3).sum().backward()
    assert_values(first.grad, neighbours * 2)


@pytest.mark.parametrize(
    ("shape", "options", "result_shape"),
    [
        ((2, 0, 4, 5), {}, (2, 3, 3, 4, 5)),
        ((2, 0, 4, 5), {"kernel_size": 3}, (2, 3, 3, 2, 3)),
        ((2, 4, 0, 5), {"padding": 1}, (2, 3, 3, 2, 7)),
    ],
    ids=["no_channels", "no_channels_with_a_kernel", "only_padding"],
)
def test_empty_sums_are_zero(device, shape, options, result_shape, unwritten_memory_is_nan):
    results = correlation_problem(shape, device, patch_size=3, **options).run()
    assert_close(results["output"], torch.zeros(result_shape, device=device))
    assert results["input1"].shape == results["input2"].shape == shape


@pytest.mark.cuda
def test_runs_on_the_device_of_its_inputs():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ones = torch.ones(1, 512, 4, 4, device="cuda:1")
    assert_close(correlation(ones, ones), ones.new_full((1, 1, 1, 4, 4), 512))
