"""`fill_holes`, in all three projections."""

import pytest
import torch
from torch.testing import assert_close

import interpolation_references
from interpolation_cases import FILLED, SHAPE, each_of, projection_problem
from support import assert_values, compute_dtype, each_dtype, thread_count, whole

pytestmark = pytest.mark.each_order

OUT = 1e4  # of the frame


def fill_around(pixels, frame, device):
    """Only `pixels` are no holes. Each stays where it is, with a sub-pixel u."""
    flow = torch.full((1, 2, *frame), OUT, device=device)
    for (y, x), u in pixels.items():
        flow[0, :, y, x] = flow.new_tensor([u, 0])
    ones = torch.ones_like(flow[:, :1])
    result = torch.ops.encoding.min_depth_flow_projection(flow.requires_grad_(), ones, True)
    return -result[0, 0], flow


def test_plain_mean_of_the_nearest_in_each_direction(device):
    donors = {(3, 1): 1 / 2, (3, 7): 1 / 4, (2, 2): 1 / 8, (6, 2): 1 / 16}
    others = {(3, 0): 0.75, (3, 8): 0.75, (0, 2): 0.75, (7, 2): 0.75, (4, 3): 0.75}
    values, flow = fill_around(donors | others, (8, 10), device)
    assert values[3, 2] == 15 / 64
    values[3, 2].backward()
    assert [flow.grad[0, 0, y, x] for y, x in donors] == [0.25] * 4
    assert flow.grad.count_nonzero() == 4


def test_a_filled_hole_is_no_donor(device):
    values, flow = fill_around({(1, 1): 0.5}, (3, 4), device)
    assert_values(values, [0, 0.5, 0, 0, *[0.5] * 4, 0, 0.5, 0, 0], atol=0)
    values.sum().backward()
    assert flow.grad[0, 0, 1, 1] == 6


def test_a_value_of_zero_is_no_hole(device):
    values, _ = fill_around({(0, 0): 0.5, (0, 2): 0, (0, 4): 0.25}, (1, 6), device)
    assert_values(values, [0.5, 0.25, 0, 0.125, 0.25, 0.25], atol=0)


@each_of(FILLED)
def test_donors_come_from_no_other_image(device, make):
    problem = make((3, 2, 9, 11), device)
    problem.tensors["flow"][1] = OUT
    problem.check_both_layouts()
    assert not any(result[1].any() for result in problem.run().values())


@each_of(FILLED)
@pytest.mark.parametrize("share", [0.5, 0.9, 0.999], ids=str)
def test_scattered_holes(device, make, share):
    problem = make((2, 2, 70, 270), device)
    flow = problem.tensors["flow"]
    flow.masked_fill_(torch.rand_like(flow[:, :1]) < share, OUT)
    problem.check_both_layouts()


@each_of(FILLED)
@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)], ids=str)
def test_one_donor_in_a_corner(device, make, corner):
    problem = make((1, 2, 33, 259), device)
    flow = problem.tensors["flow"].fill_(OUT)
    flow[(0, slice(None), *corner)] = flow.new_tensor(
        [-0.5 if end else 0.5 for end in corner[::-1]]
    )
    problem.check_both_layouts()


@each_of(FILLED)
def test_frame_of_99_percent_holes(device, make):
    problem = make((1, 2, 272, 480), device, draw=whole, motion="smooth")
    flow = problem.tensors["flow"]
    centre = flow[..., 122:150, 216:264].clone()
    flow.fill_(OUT)[..., 122:150, 216:264] = centre
    for threads in (1, 2, 5):
        with thread_count(threads):
            problem.check()


@each_of(FILLED)
def test_frame_of_nothing_but_holes(device, make):
    problem = make((1, 2, 1088, 1920), device)
    problem.tensors["flow"].fill_(OUT)
    assert not any(result.any() for result in problem.run().values())


@each_of(FILLED)
@pytest.mark.parametrize("frame", [(1, 70_000), (70_000, 1)], ids=str)
def test_donors_however_far_away(device, make, frame):
    problem = make((1, 2, *frame), device, draw=whole)
    flow = problem.tensors["flow"].fill_(1e6).view(2, -1)
    flow[:, 2] = flow[:, -3] = 0
    flow[int(frame[0] > 1), [2, -3]] = flow.new_tensor([0.5, -1.25])
    problem.check()


@each_dtype
def test_donors_are_summed_in_a_fixed_order(device, dtype):
    """((left + right) + above) + below, in the working type."""
    problem = projection_problem("min_depth_flow_projection", SHAPE, device, dtype, fill_holes=True)
    flow, inv_depth = problem.tensors.values()
    flow.copy_(5 * torch.randn_like(flow))
    wide = compute_dtype(dtype)
    expected = interpolation_references.min_depth_flow_projection(
        flow.to(wide), inv_depth.to(wide), fill_holes=True
    )
    assert_close(problem.run()["output"], expected.to(dtype), rtol=0, atol=0)


@each_of(FILLED)
def test_gradcheck_with_many_holes(device, make):
    problem = make((1, 2, 6, 7), device, torch.float64, motion="jitter")
    flow = problem.tensors["flow"]
    flow.masked_fill_(torch.rand_like(flow[:, :1]) < 0.8, OUT)
    leaves = [tensor.requires_grad_() for tensor in problem.tensors.values()]
    assert torch.autograd.gradcheck(problem.function, leaves)


@each_of(FILLED)
def test_non_finite_gradient_of_a_hole_reaches_only_its_donors(device, make):
    problem = make(SHAPE, device)
    problem.tensors["flow"][..., 5:16, 9:25] = OUT
    problem.check_with_one(torch.nan, "grad_output")
