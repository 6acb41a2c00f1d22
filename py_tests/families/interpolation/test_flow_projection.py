"""flow_projection and depth_flow_projection."""

import pytest
import torch
from torch.testing import assert_close

from flows import pixel_grid
from interpolation_cases import SHAPE, one_moving_pixel, projection_problem, sideways, strip
from support import assert_rounded_from, assert_values, each_dtype, whole

pytestmark = pytest.mark.each_order

flow_projection = torch.ops.encoding.flow_projection
depth_flow_projection = torch.ops.encoding.depth_flow_projection

OUT = 100  # of the frame
each_filling = pytest.mark.parametrize("fill_holes", [False, True], ids=["holes", "filled"])


@pytest.mark.parametrize(
    ("landing", "targets"),
    [
        ((1.25, 2.75), [(1, 2), (1, 3), (2, 2), (2, 3)]),
        ((1, 2), [(1, 2), (1, 3), (2, 2), (2, 3)]),
        ((0, 0), [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ((3, 1.5), [(3, 1), (3, 2)]),
        ((0.5, 4), [(0, 4), (1, 4)]),
        ((3, 4), [(3, 4)]),
        ((3.125, 2), []),
        ((2, 4.125), []),
        ((-0.125, 2), []),
        ((2, -0.125), []),
    ],
    ids=str,
)
def test_votes_count_in_full(device, landing, targets):
    flow = one_moving_pixel((4, 5), (2, 1), landing, device)
    expected = torch.zeros_like(flow)
    for y, x in targets:
        expected[0, :, y, x] = -flow.detach()[0, :, 2, 1]
    result = flow_projection(flow)
    assert_close(result, expected, rtol=0, atol=0)
    result.sum().backward()
    assert_values(flow.grad[0, :, 2, 1], [-len(targets)] * 2)
    assert flow.grad.count_nonzero() == 2 * bool(targets)


def test_votes_that_the_clamp_puts_on_one_pixel_all_count(device):
    # The last pixel gets two corners of the first source pixel, and four of the second.
    assert_values(flow_projection(sideways([1.0, 1, OUT], device))[0, 0], [0, -1, -1])
    assert_values(flow_projection(sideways([1.5, 1, OUT], device))[0, 0], [0, -1.5, -7 / 6])


def test_known_weighted_mean_and_its_gradients(device):
    flow, inv_depth = sideways([2.0, OUT, 0.5, OUT], device), strip([1, 9, 3, 9], device=device)
    result = depth_flow_projection(flow, inv_depth)
    assert_values(result[0, 0], [0, 0, -0.875, -0.875])
    result[0, 0, 0, 2].backward()
    assert_values(flow.grad, [-0.25, 0, -0.75, 0] + [0] * 4)
    assert_values(inv_depth.grad, [-(2 - 0.875) / 4, 0, -(0.5 - 0.875) / 4, 0])


@each_filling
def test_without_depth_is_with_a_depth_of_ones(device, fill_holes):
    problem = projection_problem("flow_projection", SHAPE, device, fill_holes=fill_holes)
    ones = torch.ones_like(problem.features[:, :1])
    problem.function = lambda flow: depth_flow_projection(flow, ones, fill_holes)
    problem.check()


def test_depth_has_no_gradient_on_uniform_flow(device):
    problem = projection_problem("depth_flow_projection", SHAPE, device)
    problem.tensors["flow"].fill_(1.5)
    gradient = problem.run()["inv_depth"]
    zeros = torch.zeros_like(gradient, dtype=torch.float64)
    assert_rounded_from(gradient, zeros, problem.magnitudes["inv_depth"])


@pytest.mark.parametrize("weights", [(0, 0), (-1, -2), (1, -1), (1, -2), (-0.0, -0.0)], ids=str)
def test_total_that_is_not_positive_is_a_hole(device, weights):
    flow = sideways([1.5, 0.25, OUT, OUT], device)
    inv_depth = strip([*weights, 1, 1], device=device)
    result = depth_flow_projection(flow, inv_depth)
    result.sum().backward()
    assert not any(tensor.any() for tensor in (result, flow.grad, inv_depth.grad))


@each_filling
def test_weights_of_any_sign(device, fill_holes):
    problem = projection_problem(
        "depth_flow_projection", SHAPE, device, torch.float64, fill_holes=fill_holes
    )
    problem.tensors["inv_depth"].copy_(whole(problem.tensors["inv_depth"].shape))
    assert_close(problem.run(), problem.exact, rtol=1e-12, atol=1e-12)  # the totals are exact


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**-30, 2.0**100], ids=str)
@each_filling
def test_there_is_no_epsilon(device, factor, fill_holes):
    problem = projection_problem("depth_flow_projection", SHAPE, device, fill_holes=fill_holes)
    problem.tensors["inv_depth"] *= factor
    problem.check()


def test_subnormal_total_is_no_hole(device):
    inv_depth = strip([2.0**-140, 1, 1], device=device)
    result = depth_flow_projection(sideways([1.0, OUT, OUT], device), inv_depth)
    assert_values(result[0, 0], [0, -1, -1])


def test_subnormal_votes_that_all_meet(device):
    """A GPU cannot add these atomically, and must not queue a million of them."""
    flow = 40 - pixel_grid(1, 1024, 1024, device)
    result = depth_flow_projection(flow, torch.full_like(flow[:, :1], 2.0**-145))
    assert result.isfinite().all()
    assert result[..., 40:42, 40:42].count_nonzero() == result.count_nonzero() == 8


def test_weights_many_orders_apart(device):
    problem = projection_problem("depth_flow_projection", SHAPE, device)
    inv_depth = problem.tensors["inv_depth"]
    inv_depth.copy_(1e-6 + torch.exp(6 * torch.randn_like(inv_depth)))
    problem.check()


def test_nan_weight_spoils_its_targets_which_are_not_holes(device):
    flow = sideways([1.0, OUT, OUT, OUT, 0.5, OUT], device)
    inv_depth = strip([torch.nan, torch.nan, 1, 1, 1, 1], device=device)
    for fill_holes, hole in [(False, 0), (True, torch.nan)]:
        result = depth_flow_projection(flow, inv_depth, fill_holes)[0, 0, 0]
        expected = result.new_tensor([hole, torch.nan, torch.nan, hole, -0.5, -0.5])
        assert_close(result, expected, equal_nan=True)


@each_filling
def test_nan_weight_reaches_only_what_uses_it(device, fill_holes):
    problem = projection_problem(
        "depth_flow_projection", SHAPE, device, motion="jitter", fill_holes=fill_holes
    )
    problem.check_with_one(torch.nan, "inv_depth")


@pytest.mark.parametrize("value", [torch.nan, torch.inf], ids=str)
def test_weights_outside_and_gradients_on_holes_are_not_used(device, value):
    problem = projection_problem("depth_flow_projection", SHAPE, device)
    problem.tensors["flow"][..., 5:15, 9:25] = OUT
    changes = {key: problem.tensor(key).clone() for key in ("inv_depth", "grad_output")}
    changes["inv_depth"][..., 5:15, 9:25] = changes["grad_output"][..., 8:12, 12:22] = value
    problem.check(changes)


@each_dtype
@each_filling
def test_all_pixels_to_one(device, dtype, fill_holes):
    """The sums are exact, so no source pixel may be lost."""
    shape = (2, 2, 100, 128)
    problem = projection_problem(
        "depth_flow_projection", shape, device, dtype, whole, fill_holes=fill_holes
    )
    problem.tensors["flow"].copy_(40 - pixel_grid(2, *shape[2:], device))
    problem.tensors["inv_depth"].copy_(whole((2, 1, *shape[2:])).abs() + 1)
    problem.check_both_layouts()
