"""roi_crop: its grids, and their gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from roi_cases import crop_problem, each_backward, off_the_pixels, ramp
from support import assert_values, each_16_bit_dtype, each_dtype

roi_crop = torch.ops.encoding.roi_crop

# From regular grids to ones that a kernel cannot take for lattices.
DISTORTIONS = {
    "random": lambda grid: 2.6 * torch.rand_like(grid) - 1.3,
    "jitter": lambda grid: grid + 0.05 * torch.randn_like(grid),
    "rotated": lambda grid: grid @ grid.new_tensor([[0.8, 0.6], [-0.6, 0.8]]),
    "mirrored": lambda grid: grid.flip(1, 2),
    "axes_swapped": lambda grid: grid.flip(3),
    "one_point": lambda grid: torch.full_like(grid, 0.1),
    "one_stray_point": lambda grid: (
        grid.flatten(1).index_fill(1, torch.tensor([20, 21]), 0.9).view_as(grid)
    ),
    "outside": lambda grid: grid + 5,
}


def distorted_problem(distortion, device, dtype=torch.float32, **sizes):
    problem = crop_problem(device, dtype, **{"bins": (5, 7)} | sizes)
    problem.regions = off_the_pixels(DISTORTIONS[distortion](problem.regions))
    return problem


@pytest.mark.parametrize("distortion", DISTORTIONS)
@each_dtype
@each_backward(20)
def test_irregular_grids(device, channels, distortion, dtype):
    distorted_problem(distortion, device, dtype, shape=(2, channels, 21, 35)).check_both_layouts()


@pytest.mark.parametrize("bins", [(14, 14), (17, 19), (40, 60)], ids=str)
@pytest.mark.parametrize("distortion", ["random", "one_point"])
def test_large_irregular_grids(device, bins, distortion):
    distorted_problem(distortion, device, count=4, bins=bins).check_both_layouts()


@pytest.mark.parametrize("wanted", ["input", "grid"])
@pytest.mark.parametrize("channels", [3, 36])
@each_dtype
def test_each_gradient_alone(device, wanted, channels, dtype):
    problem = distorted_problem("jitter", device, dtype, shape=(2, channels, 9, 11))
    problem.check_both_layouts([wanted])


def test_y_comes_first(device):
    input = ramp(3, 5, device)
    grid = input.new_tensor([[-1, -1], [-1, 1], [1, -1], [0, 0.25]]).view(1, 1, 4, 2)
    assert_values(roi_crop(input, grid), [0, 4, 10, 7.5], atol=0)


def test_each_image_takes_a_block_of_grids(device):
    input = torch.arange(3.0, device=device).view(3, 1, 1, 1)
    assert_values(roi_crop(input, input.new_zeros(6, 1, 1, 2)), [0, 0, 1, 1, 2, 2], atol=0)


def test_is_grid_sample_for_one_grid_per_image(device):
    problem = distorted_problem("random", device, torch.float64, count=2)
    input, grid = (tensor.clone().requires_grad_() for tensor in problem.tensors.values())
    output = F.grid_sample(input, grid.flip(-1), "bilinear", "zeros", align_corners=True)
    output.backward(problem.grad_output)
    expected = {"output": output, "input": input.grad, "grid": grid.grad}
    assert_close(problem.run(), expected, check_device=False)


def test_slope_at_a_whole_pixel_is_the_forward_difference(device):
    row = torch.tensor([1.0, 2, 4, 8, 16], device=device).view(1, 1, 1, 5)
    grid = row.new_tensor([[0, x / 2 - 1] for x in range(-2, 6)]).view(1, 1, 8, 2)
    roi_crop(row, grid.requires_grad_()).sum().backward()
    assert_values(grid.grad[..., 1] / 2, [0, 1, 1, 2, 4, 8, -16, 0], atol=0)
    assert not grid.grad[..., 0].any()


@each_dtype
def test_points_on_whole_pixels_and_on_the_border(device, dtype):
    problem = crop_problem(device, dtype, (2, 8, 9, 17), bins=(6, 7))
    problem.regions = torch.randint_like(problem.regions, -6, 7) / 4
    problem.check_both_layouts()


@pytest.mark.parametrize(
    "value", [torch.nan, torch.inf, -torch.inf, 1e30, -(2.0**31), 2.0**18], ids=str
)
@pytest.mark.parametrize("axis", [0, 1], ids=["y", "x"])
@each_backward(8)
def test_void_points_give_zeros_and_no_gradient(
    device, channels, value, axis, unwritten_memory_is_nan
):
    problem = crop_problem(device, shape=(2, channels, 13, 19), placement="interior")
    void = torch.rand(problem.regions.shape[:3]) < 0.2
    void[3] = True
    problem.regions[..., axis].masked_fill_(void, value)
    problem.check_both_layouts()
    results = problem.run(
        {"grad_output": lambda t: t.masked_fill(void.to(device)[:, None], torch.nan)}
    )
    assert not results["output"].cpu().movedim(1, -1)[void].any()
    assert not results["grid"].cpu()[void].any()
    assert_close(results, problem.run(), rtol=0, atol=0)


def test_non_finite_border_does_not_reach_points_beyond_it(device):
    input = torch.full((1, 8, 5, 5), torch.nan, device=device)
    grid = input.new_tensor([[0, 1.75], [-1.75, 0], [9, -9]]).view(1, 1, 3, 2)
    assert_values(roi_crop(input, grid), [0] * 24, atol=0)


@each_16_bit_dtype
def test_gradient_of_a_16_bit_grid(device, dtype):
    problem = crop_problem(device)
    problem.regions = ((problem.regions * 32).round() / 32).to(dtype)
    problem.check_both_layouts()
