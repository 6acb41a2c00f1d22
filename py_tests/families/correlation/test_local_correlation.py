"""local_correlation.

On the GPU, a tile of queries is multiplied with a bounding box of its windows. Windows that lie far
apart take several boxes, and the gradient of a much coarser second map takes split-K.
"""

import pytest
import torch
from torch.testing import assert_close

from correlation_cases import MOTIONS, each_channel_count, local_problem
from flows import pixel_grid
from support import (
    assert_rounded_from,
    assert_values,
    each_16_bit_dtype,
    each_case,
    each_dtype,
    each_non_finite,
    each_striding,
    positive,
)

pytestmark = pytest.mark.portable

local_correlation = torch.ops.encoding.local_correlation

SIZES = {
    "whole_tiles": {"shape": (2, 16, 16, 32)},
    "one_pixel": {"shape": (3, 8, 1, 1), "frame2": (9, 10), "motion": "converging"},
    "one_row": {"shape": (2, 8, 1, 70)},
    "one_column": {"shape": (2, 8, 70, 1)},
    "frame_within_a_tile": {"shape": (2, 8, 3, 2), "motion": "jitter"},
    "second_half_the_size": {"shape": (2, 8, 21, 27), "frame2": (10, 13)},
    "second_much_coarser": {"shape": (2, 8, 27, 35), "frame2": (3, 4), "motion": "jitter"},
    "coarse_with_many_channels": {"shape": (2, 300, 27, 35), "frame2": (5, 9)},
    "second_one_pixel_high": {"shape": (2, 8, 9, 19), "frame2": (1, 2), "motion": "jitter"},
    "second_much_finer": {"shape": (2, 8, 9, 11), "frame2": (110, 170)},
    "second_much_wider": {"shape": (1, 8, 9, 11), "frame2": (5, 3000)},
    "radius_20": {"shape": (1, 8, 11, 13), "frame2": (45, 50), "radius": 20},
    "many_images": {"shape": (66_001, 1, 1, 2), "radius": 0, "motion": "jitter"},
}
WORKLOADS = {
    "sintel": {"shape": (1, 256, 55, 128)},
    "sintel_level_3": {"shape": (1, 64, 55, 128), "frame2": (13, 32)},
    "things": {"shape": (6, 64, 50, 90)},
    "1080p": {"shape": (1, 32, 135, 240), "motion": "boundaries"},
    "large_random": {"shape": (2, 40, 55, 128), "motion": "random"},
    "radius_300": {"shape": (1, 3, 2, 3), "frame2": (3, 700), "radius": 300},
    "several_batches_of_tiles": {"shape": (2, 2, 200, 400), "motion": "boundaries"},
    "over_65535_rows": {"shape": (1, 2, 270_001, 2), "radius": 1, "motion": "jitter"},
}
SHAPE = (2, 40, 14, 19)
each_spread = pytest.mark.parametrize("motion", ["smooth", "random"])


@each_case(SIZES, WORKLOADS)
@each_dtype
def test_sizes(device, case, dtype, unwritten_memory_is_nan):
    local_problem(device=device, dtype=dtype, **case).check_both_layouts()


@pytest.mark.parametrize("motion", MOTIONS)
@each_dtype
def test_motions(device, motion, dtype, unwritten_memory_is_nan):
    local_problem((2, 8, 27, 45), device, dtype, motion=motion).check_both_layouts()


@pytest.mark.parametrize("radius", range(8))
@each_spread
@each_dtype
def test_radii(device, radius, motion, dtype):
    local_problem((1, 8, 19, 26), device, dtype, motion=motion, radius=radius).check_both_layouts()


@each_channel_count
@each_spread
@each_dtype
def test_channels(device, channels, motion, dtype):
    problem = local_problem((1, channels, 6, 9), device, dtype, motion=motion, frame2=(20, 30))
    problem.check_both_layouts()


@each_striding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides(device, striding, dtype):
    local_problem(SHAPE, device, dtype).check_striding(striding)


@each_spread
def test_each_gradient_alone(device, motion):
    local_problem(SHAPE, device, motion=motion).check_each_gradient_alone()


@pytest.mark.parametrize("motion", ["smooth", "random", "converging"])
def test_repeats_without_being_asked(device, motion):
    local_problem((2, 32, 40, 50), device, motion=motion).check_repeats()


@each_dtype
@each_non_finite
@pytest.mark.parametrize("key", ["fmap1", "fmap2", "grad_output"])
def test_non_finite_value_reaches_only_what_uses_it(device, dtype, value, key):
    local_problem(SHAPE, device, dtype, positive, "jitter").check_with_one(value, key)


@pytest.mark.parametrize(
    "case",
    [{"shape": (1, 600, 9, 12)}, {"shape": (1, 8, 24, 24), "motion": "converging"}],
    ids=["many_channels", "many_pixels"],
)
def test_float32_sums_have_no_bias(device, case):
    # The slopes are differences of those sums, and far less exact.
    local_problem(device=device, draw=positive, **case).check_both_layouts(["fmap1", "fmap2"])


@pytest.mark.parametrize(
    ("dtype", "features", "gradient"),
    [
        (torch.float32, 2.0**50, 2.0**-100),
        (torch.float32, 2.0**-50, 2.0**100),
        (torch.float16, 2.0**4, 2.0**-18),
        (torch.float16, 2.0**-8, 2.0**13),
    ],
    ids=str,
)
def test_magnitudes(device, dtype, features, gradient):
    problem = local_problem(SHAPE, device, dtype)
    for key, factor in {"fmap1": features, "fmap2": features, "grad_output": gradient}.items():
        problem.tensor(key).mul_(factor)
    problem.check()


@pytest.mark.parametrize("far", [1e4, -1e4, 2.0**31, -(2.0**31), 2.0**32 + 512, 1e30, -3e38])
@each_dtype
def test_far_positions_give_zeros(device, far, dtype):
    problem = local_problem((2, 8, 14, 19), device, dtype)
    coords = problem.tensors["coords"]
    coords[0, 0, 3, 4] = coords[0, 1, 9, ::2] = coords[1] = far
    assert not problem.exact["output"][1].any()
    problem.check_both_layouts()


@each_non_finite
@each_dtype
@pytest.mark.parametrize("axis", [0, 1], ids=["x", "y"])
def test_non_finite_position_spoils_only_its_pixel(device, value, dtype, axis):
    problem = local_problem((2, 8, 14, 19), device, dtype)
    exact = problem.exact
    coords = problem.tensors["coords"].clone()
    coords[0, axis, 5, 6] = value
    got = problem.run({"coords": coords})

    assert got["output"][0, :, 5, 6].isnan().all()
    for results in (got, exact):
        results["fmap2"][0] = 0  # unspecified, like the pixel's own gradients
        for key in ("output", "fmap1", "coords"):
            results[key][0, :, 5, 6] = 0
    for key in got:
        assert_rounded_from(got[key], exact[key])


def test_horizontal_offset_is_the_slow_index(device):
    x, y = pixel_grid(1, 5, 5, device).split(1, 1)
    coords = torch.tensor([2.5, 2.0], device=device).view(1, 2, 1, 1)
    window = local_correlation(x.new_ones(1, 1, 1, 1), 10 * x + y, coords, 1)
    assert_values(window, [16, 17, 18, 26, 27, 28, 36, 37, 38])


def test_slope_at_a_whole_position_is_from_the_right_and_from_below(device):
    x, y = pixel_grid(1, 4, 4, device).split(1, 1)
    coords = torch.ones(1, 2, 1, 1, device=device, requires_grad=True)
    local_correlation(x.new_ones(1, 1, 1, 1), x**2 + y**3, coords, 0).backward()
    assert_values(coords.grad, [4 - 1, 8 - 1])


@each_16_bit_dtype
def test_sums_are_not_kept_in_16_bits(device, dtype):
    ones = torch.ones(1, 4096, 1, 1, device=device, dtype=dtype)
    assert_values(local_correlation(ones, ones, ones.new_zeros(1, 2, 1, 1), 0), [4096])

    first = ones.new_ones(1, 1, 256, 128)
    second = ones.new_ones(1, 1, 1, 1).requires_grad_()
    local_correlation(first, second, first.new_zeros(1, 2, 256, 128), 0).backward(first)
    assert_values(second.grad, [256 * 128])


@pytest.mark.parametrize(
    ("shape", "frame2"),
    [((2, 0, 4, 5), (4, 5)), ((2, 3, 4, 5), (0, 5)), ((2, 3, 4, 5), (4, 0))],
    ids=["no_channels", "no_rows", "no_columns"],
)
def test_empty_sums_are_zero(device, shape, frame2, unwritten_memory_is_nan):
    problem = local_problem(shape, device, frame2=frame2, radius=1)
    expected = {"output": problem.grad_output, **problem.tensors}
    assert_close(problem.run(), {key: torch.zeros_like(like) for key, like in expected.items()})


def test_no_pixels_look_up_anything(device, unwritten_memory_is_nan):
    second = torch.ones(2, 3, 4, 5, device=device, requires_grad=True)
    result = local_correlation(second.new_ones(2, 3, 0, 5), second, second.new_ones(2, 2, 0, 5), 1)
    result.sum().backward()
    assert result.shape == (2, 9, 0, 5)
    assert not second.grad.any()
