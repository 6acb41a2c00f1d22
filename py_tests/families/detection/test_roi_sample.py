"""roi_sample: its lattice, and its extrapolation."""

import pytest
import torch

from roi_cases import SHAPE, ramp, sample_problem, uniform
from support import assert_values, each_dtype

roi_sample = torch.ops.encoding.roi_sample


def test_lattice_reaches_one_pixel_past_the_second_corner(device):
    input = ramp(5, 5, device)
    output = roi_sample(input, input.new_tensor([[0, 1, 0, 2, 2]]), 1.0, 2, 3)
    assert_values(output, [1, 2, 3, 16, 17, 18])


@pytest.mark.parametrize(
    ("position", "weights"),
    [
        (-(2**-10), [0, 0, 0, 0]),
        (0, [1, 0, 0, 0]),
        (1.25, [0, 0.75, 0.25, 0]),
        (3, [0, 0, 0, 1]),
        (3.75, [0, 0, -0.75, 1.75]),
        (4, [0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("axis", ["x", "y"])
def test_extrapolates_past_the_last_pixel_and_stops_before_the_first(
    device, position, weights, axis
):
    line = torch.tensor([1.0, 2, 4, 8], device=device, requires_grad=True)
    input, start = line.expand(1, 1, 2, 4), [position, 0]
    if axis == "y":
        input, start = input.mT, start[::-1]
    first = roi_sample(input, line.new_tensor([[0, *start, 9, 9]]), 1.0, 2, 2)[0, 0, 0, 0]
    assert_values(first, [sum(w * 2**i for i, w in enumerate(weights))], atol=0)
    assert_values(torch.autograd.grad(first, line)[0], weights, atol=0)


@each_dtype
def test_tiny_and_inverted_rois(device, dtype):
    """Inverted by a pixel or more, all points of an axis coincide."""
    sides = (0, -0.5, -1, -4, 3)
    rois = [[1, 5.25, 4.25, 5.25 + width, 4.25 + height] for width in sides for height in sides]
    sample_problem(device, dtype, rois=rois, spatial_scale=1.0, bins=(3, 5)).check_both_layouts()


@each_dtype
def test_rois_within_the_extrapolated_margin(device, dtype):
    _, _, height, width = SHAPE
    rois = [[0, width - 0.75, height - 0.875, width - 1.25, height - 1.125]]
    sample_problem(device, dtype, rois=rois, spatial_scale=1.0, bins=(3, 5)).check_both_layouts()


def test_huge_rois(device):
    """The middle point of the first two, and the first of the third, lie in the map."""
    far = 2.0**19
    rois = [
        [0, 3.5 - far, 2, 2.5 + far, 9],
        [1, 2, 4.5 - far, 9, 3.5 + far],
        [1, 2, 3, 2 * far, 2 * far],
    ]
    problem = sample_problem(device, rois=rois, spatial_scale=1.0, bins=(3, 5))
    assert problem.exact["output"].flatten(1).any(1).all()
    problem.check_both_layouts()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_coordinates_and_scale(device, dtype):
    starts = uniform(-10, 50, 40, 2)
    rois = torch.cat([torch.randint(2, (40, 1)), starts, starts + uniform(0, 30, 40, 2)], 1)
    # A few roundings of a position, each up to half a step at the map's far side, on two axes.
    allowance = 4 * torch.finfo(dtype).eps * max(SHAPE[2:])
    sample_problem(device, dtype, rois=rois, spatial_scale=0.3).check_both_layouts(None, allowance)


def test_image_whose_start_float32_cannot_hold(device):
    input = torch.zeros(2, 255, 201, 331, dtype=torch.float16, device=device)
    input[1, :, 100, 100] = 1
    output = roi_sample(input, torch.tensor([[1.0, 100, 100, 100, 100]], device=device), 1.0, 2, 2)
    assert_values(output, [1, 0, 0, 0] * 255, atol=0)
