"""min_depth_flow_projection."""

import math

import pytest
import torch
from torch.testing import assert_close

import interpolation_references
from flows import pixel_grid, smooth_flow
from interpolation_cases import SHAPE, one_moving_pixel, projection_problem, sideways, strip
from support import assert_values, each_dtype, evaluate, thread_count

project = torch.ops.encoding.min_depth_flow_projection


@pytest.mark.parametrize(
    ("fill_holes", "values", "gradients"),
    [
        (False, [4, 0, -2.5, 0, 0, 0], [-1, 0, 0, 0, -1, 0]),
        (True, [4, 0.75, -2.5, -2.5, -2.5, -2.5], [-4.5, 0, 0, 0, -1.5, 0]),
    ],
    ids=["holes", "filled"],
)
@pytest.mark.parametrize(
    "function",
    [project, interpolation_references.min_depth_flow_projection],
    ids=["op", "reference"],
)
def test_worked_example(device, function, fill_holes, values, gradients):
    flow = sideways([2.5, 1.25, 0, 2, -4, 0.5], device)
    inv_depth = strip([2, 2, 1, 0, 3, 9], device=device)
    result = function(flow, inv_depth, fill_holes)
    result.sum().backward()
    assert_values(result, values + [0] * 6, atol=0)
    assert_values(flow.grad, gradients * 2, atol=0)
    assert_values(inv_depth.grad, [0] * 6, atol=0)


@pytest.mark.parametrize(
    ("landing", "target"),
    [
        ((1.875, 2.875), (1, 2)),
        ((0, 0), (0, 0)),
        ((3, 1.5), (3, 1)),
        ((3, 4), (3, 4)),
        ((3.125, 2), None),
        ((2, 4.125), None),
        ((-0.125, 2), None),
        ((2, -0.125), None),
    ],
    ids=str,
)
def test_competes_for_one_pixel_and_is_credited_once(device, landing, target):
    flow = one_moving_pixel((4, 5), (2, 1), landing, device)
    expected, gradient = torch.zeros_like(flow), torch.zeros_like(flow)
    if target:
        expected[(0, slice(None), *target)] = -flow.detach()[0, :, 2, 1]
        gradient[0, :, 2, 1] = -1
    result = project(flow, torch.ones_like(flow[:, :1]))
    result.sum().backward()
    assert_close((result, flow.grad), (expected, gradient), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("weights", "winner"),
    [
        ([1, 3, 2], 1),
        ([1, 2, 2], 1),
        ([2, 2, 2], 0),
        ([1, 1, 1 + 2**-23], 2),
        ([3e38, torch.inf, torch.inf], 1),
        ([torch.nan, 1, torch.nan], 1),
        ([-5, 0, 2.0**-149], 2),
        ([-torch.inf, -torch.nan, 1], 2),
        ([0, -0.0, -1], None),
        ([torch.nan, -torch.inf, -torch.nan], None),
    ],
    ids=str,
)
def test_contest(device, weights, winner):
    flow = sideways([0.5, -0.75, -2], device)
    result = project(flow, strip(weights, device=device))
    result.sum().backward()
    value = 0 if winner is None else -flow[0, 0, 0, winner].item()
    assert_values(result[0, 0], [value, 0, 0], atol=0)
    assert_values(flow.grad[0, 0], [-(x == winner) for x in range(3)], atol=0)


def test_float64_depths_are_compared_in_full(device):
    flow = sideways([0.5, -0.75, -2], device).double()
    for weights in ([1, 1 + 2**-52, 1], [1e-300, 2e-300, 0], [1e300, 2e300, 1e300]):
        assert project(flow, flow.new_tensor(weights).view(1, 1, 1, 3))[0, 0, 0, 0] == 0.75


def test_tie_goes_to_the_earlier_row_before_the_earlier_column(device):
    flow = 1.5 - pixel_grid(1, 3, 3, device)
    inv_depth = flow.new_tensor([[1, 1, 2], [2, 1, 1], [2, 2, 2]]).view(1, 1, 3, 3)
    assert_values(project(flow, inv_depth)[0, :, 1, 1], [0.5, -1.5], atol=0)


@each_dtype
@pytest.mark.parametrize("motion", ["eighths", "random", "converging"])
def test_many_ties(device, dtype, motion):
    problem = projection_problem("min_depth_flow_projection", SHAPE, device, dtype, motion=motion)
    inv_depth = problem.tensors["inv_depth"]
    inv_depth.copy_(torch.randint_like(inv_depth, -1, 3))
    assert_close(problem.run(), problem.exact, rtol=0, atol=0, check_dtype=False)


def serial_winners(flow, inv_depth):
    """Of one image, pixel by pixel. A hole has -1."""
    _, _, height, width = flow.shape
    xs, ys = (pixel_grid(1, height, width, "cpu") + flow).view(2, -1).tolist()
    best, winners = [0.0] * len(xs), [-1] * len(xs)
    for pixel, (x, y, weight) in enumerate(zip(xs, ys, inv_depth.flatten().tolist(), strict=True)):
        if 0 <= x <= width - 1 and 0 <= y <= height - 1:
            target = math.floor(y) * width + math.floor(x)
            if weight > best[target]:
                best[target], winners[target] = weight, pixel
    return torch.tensor(winners)


# From the pixel grid to the flow.
CONTESTS = {
    "smooth": lambda grid: smooth_flow(grid, 20, 128),
    "zoom_out": lambda grid: 400 - 0.9 * grid + torch.randn_like(grid),
    "from_anywhere": lambda grid: 300 * torch.rand_like(grid) + 500 - grid,
}


@pytest.mark.parametrize("contest", CONTESTS.values(), ids=CONTESTS)
def test_heavy_contests_at_1080p_bit_for_bit(device, contest):
    flow = contest(pixel_grid(1, 1088, 1920, "cpu"))
    inv_depth = torch.randint_like(flow[:, :1], 8) / 4  # so that most depth tests tie
    grad_output = torch.randn_like(flow)
    winners = serial_winners(flow, inv_depth)
    won = winners >= 0

    values = (-flow.view(2, -1)[:, winners]).where(won, 0).view_as(flow)
    gradient = torch.zeros_like(flow)
    gradient.view(2, -1)[:, winners[won]] = -grad_output.view(2, -1)[:, won]
    filled = interpolation_references.filled(values, ~won.view_as(inv_depth))

    tensors = {"flow": flow.to(device), "inv_depth": inv_depth.to(device)}
    for threads in (1, 2, 5):
        with thread_count(threads):
            results = evaluate(project, tensors, grad_output.to(device))
            assert torch.equal(results["output"].cpu(), values)
            assert torch.equal(results["flow"].cpu(), gradient)
            assert not results["inv_depth"].any()
            assert torch.equal(project(**tensors, fill_holes=True).cpu(), filled)
