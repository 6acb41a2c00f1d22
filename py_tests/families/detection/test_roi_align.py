"""roi_align: where it samples."""

import pytest
import torch
from torch.testing import assert_close

from roi_cases import SHAPE, align_problem, each_backward, ramp, uniform
from support import assert_values, each_dtype, positive

roi_align = torch.ops.encoding.roi_align

each_convention = pytest.mark.parametrize("aligned", [False, True], ids=["legacy", "aligned"])
# Sides of 0, 1/2 and -4 pixels, on one axis and on both.
DEGENERATE = [
    [0, 5.25, 4.25, 5.25 + width, 4.25 + height]
    for width in (0, 0.5, -4, 4)
    for height in (0, 0.5, -4, 4)
]


def pooled(input, corners, *arguments):
    return roi_align(input, input.new_tensor([[0, *corners]]), 1.0, *arguments)


@pytest.mark.parametrize(
    ("aligned", "expected"), [(True, [6, 7, 11, 12]), (False, [9, 10, 14, 15])]
)
def test_half_pixel_shift(device, aligned, expected):
    assert_values(pooled(ramp(5, 5, device), (1, 1, 3, 3), 2, 2, 2, aligned), expected)


@each_convention
@pytest.mark.parametrize("sampling_ratio", [-3, -1, 0, 1, 2, 3, 5, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each_backward(8)
def test_sampling_ratios(device, channels, aligned, sampling_ratio, dtype):
    options = {"sampling_ratio": sampling_ratio, "aligned": aligned}
    align_problem(device, dtype, (2, channels, 29, 43), 30, **options).check_both_layouts()


@pytest.mark.parametrize("bins", [(32, 32), (32, 33), (1, 63), (64, 1)], ids=str)
def test_most_samples_that_the_gpu_keeps_in_a_table(device, bins):
    align_problem(device, count=3, bins=bins, sampling_ratio=4).check_both_layouts()


def test_largest_sampling_ratio(device):
    rois = [[0, 1, 2, 9, 6], [1, -4.5, 3, 27.5, 11]]
    problem = align_problem(device, rois=rois, spatial_scale=1.0, bins=(2, 2), sampling_ratio=1024)
    problem.check_both_layouts()


@each_convention
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_coordinates_and_scale(device, aligned, sampling_ratio, dtype):
    starts = uniform(-10, 50, 40, 2)
    rois = torch.cat([torch.randint(2, (40, 1)), starts, starts + uniform(0, 30, 40, 2)], 1)
    options = {"spatial_scale": 0.3, "sampling_ratio": sampling_ratio, "aligned": aligned}
    # A few roundings of a position, each up to half a step at the map's far side, on two axes.
    allowance = 4 * torch.finfo(dtype).eps * max(SHAPE[2:])
    align_problem(device, dtype, rois=rois, **options).check_both_layouts(allowance=allowance)


@pytest.mark.parametrize(
    ("position", "expected"),
    [(-1 - 2**-10, 0), (-1, 1), (-0.5, 1), (0.25, 1.25), (3, 8), (3.5, 8), (4, 8), (4 + 2**-10, 0)],
)
@pytest.mark.parametrize("axis", ["x", "y"])
def test_samples_count_up_to_one_pixel_outside(device, position, expected, axis):
    line = torch.tensor([1.0, 2, 4, 8], device=device, requires_grad=True)
    start, end = position - 0.5, position + 0.5
    if axis == "x":
        output = pooled(line.view(1, 1, 1, 4), (start, 0, end, 1), 1, 1, 1)
    else:
        output = pooled(line.view(1, 1, 4, 1), (0, start, 1, end), 1, 1, 1)
    assert_values(output, [expected], atol=0)
    assert_values(torch.autograd.grad(output.sum(), line)[0].sum(), [expected != 0], atol=0)


def test_samples_outside_count_in_the_mean(device):
    assert_values(pooled(torch.ones(1, 1, 4, 4, device=device), (0, 0, 8, 4), 1, 1), [0.5])


@each_convention
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
@each_dtype
@each_backward(8)
def test_tiny_empty_and_inverted_rois(device, channels, aligned, sampling_ratio, dtype):
    options = {"spatial_scale": 1.0, "sampling_ratio": sampling_ratio, "aligned": aligned}
    problem = align_problem(
        device, dtype, (2, channels, 13, 19), rois=DEGENERATE, bins=(2, 4), **options
    )
    problem.check_both_layouts()


def test_inverted_roi_is_mirrored_if_aligned_and_sampled_at_a_fixed_ratio(device):
    input = ramp(5, 5, device)
    assert_values(pooled(input, (3, 1, 1, 3), 2, 2, 2, True), [7, 6, 12, 11])
    assert_values(pooled(input, (3, 1, 1, 3), 2, 2, -1, True), [0, 0, 0, 0])


def test_inverted_rois_that_overhang(device):
    rois = [[0, 30.25, 20.25, -9.75, -3.75], [1, 40.25, 2, 8.25, 10], [1, 3, 7.25, 11, -24.75]]
    options = {"spatial_scale": 1.0, "sampling_ratio": 4, "aligned": True}
    align_problem(device, rois=rois, bins=(4, 8), **options).check_both_layouts()


@each_convention
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each_backward(8)
def test_huge_rois_with_adaptive_sampling(device, channels, aligned, dtype):
    """A side of 2^20 has samples exactly one pixel apart. The map meets one bin, or four."""
    half = 2.0**19
    for start in (-half + 5.25, -half + 1000.25):
        rois = [[1, start, start, start + 2 * half, start + 2 * half]]
        options = {"spatial_scale": 1.0, "aligned": aligned, "draw": positive}
        problem = align_problem(
            device, dtype, (2, channels, 13, 19), rois=rois, bins=(4, 4), **options
        )
        assert problem.exact["output"].any()
        problem.check_both_layouts()


def test_work_is_bounded_by_the_map(device):
    """Each roi has over 10^12 samples. About one falls in each unit square of [-1, 31]²."""
    input = torch.ones(1, 4, 31, 31, device=device, requires_grad=True)
    corners = torch.cat([-uniform(6e5, 2**20, 500, 2), uniform(6e5, 2**20, 500, 2)], 1).float()
    output = roi_align(input, torch.cat([torch.zeros(500, 1), corners], 1).to(device), 1.0, 7, 7)
    bin_areas = (corners[:, 2:] - corners[:, :2]).prod(1) / 49
    samples_inside = output.detach()[:, 0].sum((1, 2)).cpu() * bin_areas
    assert_close(samples_inside, torch.full([500], 32.0**2), rtol=0, atol=34**2 - 32**2)
    output.sum().backward()
    assert_close(input.grad.sum(), output.detach().sum(), rtol=1e-4, atol=0)


def test_roi_is_void_beyond_2_to_the_20_after_scaling(device):
    input = torch.ones(1, 1, 4, 4, device=device)
    rois = input.new_tensor([[0, 0, 0, 2.0**22, 4], [0, 0, 0, 2.0**22 + 0.5, 4]])
    assert (roi_align(input, rois, 0.25, 1, 1).flatten() > 0).tolist() == [True, False]


def test_pixels_between_the_samples_are_not_read(device):
    input = torch.full((1, 8, 16, 16), torch.nan, device=device)
    for y in (3, 11):
        input[..., y : y + 2, 3:5] = input[..., y : y + 2, 11:13] = 1
    assert_values(pooled(input, (0, 0, 16, 16), 1, 1, 2, True), [1] * 8)


def test_float64_keeps_its_coordinates(device):
    input = ramp(1, 4, device).double()
    assert_values(pooled(input, (1 + 1e-10, 0, 2 + 1e-10, 1), 1, 1, 1), [1.5 + 1e-10], atol=1e-14)
