"""roi_pool: its bins, and which pixel wins each."""

import pytest
import torch
from torch.testing import assert_close

from roi_cases import each_backward, pool_problem, ramp
from support import (
    assert_values,
    each_dtype,
    each_layout,
    each_non_finite,
    in_layout,
    positive,
    whole,
)

roi_pool = torch.ops.encoding.roi_pool


def pooled(input, corners, *bins):
    return roi_pool(input, torch.tensor([[0.0, *corners]], device=input.device), 1.0, *bins)


def columns_of_bins(start, end, bins, device, dtype=torch.float32):
    """The first and the last column of each bin."""
    row = ramp(1, 200, device).to(dtype)
    first, last = (
        pooled(t, (start, 0, end, 0), 1, bins)[1].flatten().tolist() for t in (-row, row)
    )
    return list(zip(first, last, strict=True))


def test_known_values(device):
    output, argmax = pooled(ramp(5, 5, device), (1, 1, 3, 3), 2, 2)
    assert_values(output, [12, 13, 17, 18], atol=0)
    assert_close(argmax, output.int())


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (0.5, 2.5, (1, 3)),
        (0.5 - 2**-25, 2.49, (0, 2)),
        (-0.49, -0.49, (0, 0)),
        (-0.5, -0.5, (-1, -1)),
        (7, 2, (7, 7)),
    ],
)
def test_corners_round_half_away_from_zero(device, start, end, expected):
    assert columns_of_bins(start, end, 1, device) == [expected]


@each_dtype
@pytest.mark.parametrize(("width", "last"), [(56, 55), (57, 57), (114, 114), (121, 121)])
def test_last_bin_may_gain_a_pixel_by_float32_rounding(device, dtype, width, last):
    assert columns_of_bins(0, width - 1, 7, device, dtype)[-1][1] == last


@pytest.mark.parametrize("bins", [3, 7, 14])
@pytest.mark.parametrize("axis", ["x", "y"])
def test_every_side(device, bins, axis):
    """Values rise along the axis, so a pixel that a bin gains also gets its gradient."""
    rois = torch.tensor([[0, 2, 0, 2 + side, 1] for side in range(130)])
    frame, sizes = (2, 135), (1, bins)
    if axis == "y":
        rois, frame, sizes = rois[:, [0, 2, 1, 4, 3]], frame[::-1], sizes[::-1]
    problem = pool_problem(device, shape=(1, 4, *frame), rois=rois, spatial_scale=1.0, bins=sizes)
    problem.features[:, :2] = ramp(*frame, "cpu")
    problem.check_both_layouts()


def test_float64_rois_and_the_scale_are_narrowed_first(device):
    row = ramp(1, 8, device).double()
    rois = row.new_tensor([[0, 0, 0, 2.5 - 1e-12, 0]])
    assert_values(roi_pool(row, rois, 1.0, 1, 1)[0], [3], atol=0)
    assert_values(
        roi_pool(row, row.new_tensor([[0, 0, 0, 5, 0]]), 0.5 - 1e-12, 1, 1)[0], [3], atol=0
    )


@each_dtype
def test_first_of_equal_maxima_wins(device, dtype):
    pool_problem(device, dtype, (2, 20, 21, 27), 40, draw=whole).check_both_layouts()


@each_dtype
def test_zeros_of_either_sign_are_equal(device, dtype):
    problem = pool_problem(device, dtype)
    problem.features.mul_(0)
    problem.check_both_layouts()


@each_dtype
def test_negative_maxima(device, dtype):
    problem = pool_problem(device, dtype, draw=positive)
    problem.features.mul_(-100)
    problem.check_both_layouts()


@each_dtype
@each_layout
@pytest.mark.parametrize("channels", [1, 16])
def test_only_values_above_the_lowest_compete(device, dtype, layout, channels):
    lowest, nan, inf = torch.finfo(dtype).min, torch.nan, torch.inf
    pairs = [nan, -5, -5, nan, -inf, -7, nan, nan, -inf, lowest, 3, inf]
    row = torch.tensor(pairs, dtype=dtype, device=device).repeat(1, channels, 1, 1)
    row = in_layout(row, layout).requires_grad_()
    output, argmax = pooled(row, (0, 0, 11, 0), 1, 6)
    assert output[0, :, 0].tolist() == [[-5, -5, -7, lowest, lowest, inf]] * channels
    assert argmax[0, :, 0].tolist() == [[1, 2, 5, -1, -1, 11]] * channels
    output.backward(torch.ones_like(output))
    assert_values(row.grad, [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 1] * channels, atol=0)


@each_non_finite
def test_non_finite_pixels_among_others(device, value):
    problem = pool_problem(device, shape=(2, 20, 13, 19), count=40)
    problem.features.masked_fill_(torch.rand(problem.features.shape) < 0.3, value)
    # In float64, a bin without a winner would hold another lowest value.
    expected = problem.exact["output"].clamp(min=torch.finfo(torch.float32).min).float()
    results = {key: result.cpu() for key, result in problem.run().items()}
    assert_close(results["output"], expected, rtol=0, atol=0)
    assert_close(results["argmax"], problem.exact["argmax"])
    assert_close(results["input"], problem.exact["input"].float())


def test_empty_bins(device):
    output, argmax = pooled(ramp(2, 2, device) - 9, (-2, 0, 3, 1), 1, 3)
    assert_values(output, [0, -6, 0], atol=0)
    assert argmax.flatten().tolist() == [-1, 3, -1]


def test_tiny_inverted_and_huge_rois(device):
    far = 2.0**20
    extents = [
        (4, 4),
        (9, 2),
        (3.2, 3.4),
        (-far, far),
        (5, far),
        (-far, 6),
        (far, far),
        (0, far + 1),
    ]
    rois = [[1, x1, y1, x2, y2] for x1, x2 in extents for y1, y2 in extents]
    pool_problem(device, rois=rois, spatial_scale=1.0, bins=(7, 7)).check_both_layouts()


@pytest.mark.parametrize("spatial_scale", [0.3, 1 / 3, 1.7])
def test_any_scale(device, spatial_scale):
    pool_problem(device, count=60, spatial_scale=spatial_scale).check_both_layouts()


@pytest.mark.parametrize("width", [128, 129])
def test_largest_map_that_the_gpu_sums_in_shared_memory(device, width):
    pool_problem(device, shape=(2, 3, 88, width), count=300, bins=(7, 7)).check_both_layouts()


@each_layout
@each_backward(8)
def test_backward_survives_any_argmax(device, channels, layout):
    rois = torch.tensor([[0.0, 0, 0, 3, 3]], device=device)
    argmax = torch.tensor([-2, 16, 2**31 - 1, -(2**31)], dtype=torch.int32, device=device)
    argmax = in_layout(argmax.view(2, 2).repeat(1, channels, 1, 1), layout)
    gradient = torch.ops.encoding._roi_pool_backward(
        torch.ones_like(argmax, dtype=torch.float32), rois, argmax, [1, 4, 4], False, 1.0
    )
    assert not gradient.any()


def test_argmax_beyond_16_bits(device):
    rois = [[0, 250, 280, 299, 299], [0, 0, 215, 20, 225]]
    problem = pool_problem(device, torch.float16, (1, 8, 300, 300), rois=rois, spatial_scale=1.0)
    assert problem.exact["argmax"].max() > 2**16
    problem.check_both_layouts()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_few_rois_on_a_large_map(device, dtype):
    """Rois that overlap, repeat or are smaller than their bins share pixels."""
    rois = [[0, 5, 9, 250, 190], [0, 5, 9, 250, 190], [0, 100, 90, 102, 91], [1, -20, 150, 99, 230]]
    shape = (2, 40, 200, 260)
    pool_problem(
        device, dtype, shape, rois=rois, spatial_scale=1.0, bins=(7, 9)
    ).check_both_layouts()
