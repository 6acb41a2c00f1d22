"""flow_warp."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from flows import pixel_grid
from interpolation_cases import SHAPE, warp_problem
from support import assert_values, each_non_finite, evaluate, positive, whole

pytestmark = pytest.mark.each_order

flow_warp = torch.ops.encoding.flow_warp


@pytest.mark.parametrize(
    ("shift", "values", "slopes", "shares"),
    [
        (0, [1, 2, 4, 8], [1, 2, 4, 0], [1, 1, 1, 1]),
        (0.25, [1.25, 2.5, 5, 8], [1, 2, 4, 0], [0.75, 1, 1, 1.25]),
        (-0.25, [0, 1.75, 3.5, 7], [0, 1, 2, 4], [0.25, 1, 1, 0.75]),
        (1, [2, 4, 8, 0], [2, 4, 0, 0], [0, 1, 1, 1]),
        (-1, [0, 1, 2, 4], [0, 1, 2, 4], [1, 1, 1, 0]),
        (3.875, [8, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]),
        (4, [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("axis", [0, 1], ids=["x", "y"])
def test_the_border_is_lopsided(device, axis, shift, values, slopes, shares):
    frame = (4, 1) if axis else (1, 4)
    image = torch.tensor([1.0, 2, 4, 8], device=device).view(1, 1, *frame).requires_grad_()
    flow = image.new_zeros(1, 2, *frame)
    flow[:, axis] = shift
    result = flow_warp(image, flow.requires_grad_())
    result.sum().backward()
    assert_values(result, values)
    assert_values(flow.grad[:, axis], slopes)
    assert_values(flow.grad[:, 1 - axis], [0] * 4)
    assert_values(image.grad, shares)


def test_is_grid_sample_for_inside_pixels(device):
    problem = warp_problem(SHAPE, device, torch.float64)
    grid = pixel_grid(SHAPE[0], *SHAPE[2:], device).double()
    last = grid.amax((0, 2, 3), keepdim=True)
    problem.tensors["flow"] = torch.rand_like(grid) * last - grid

    def stock(input, flow):
        return F.grid_sample(
            input, (2 * (grid + flow) / last - 1).movedim(1, -1), align_corners=True
        )

    assert_close(problem.run(), evaluate(stock, problem.tensors, problem.grad_output))


@each_non_finite
def test_pixels_that_leave_the_frame_use_no_value(device, value):
    problem = warp_problem(SHAPE, device, draw=positive)
    problem.tensors["flow"].fill_(-100)
    problem.features.fill_(value)
    problem.grad_output.fill_(value)
    assert not any(result.any() for result in problem.run().values())


def test_all_pixels_to_one(device):
    """The sums are exact."""
    problem = warp_problem((2, 3, 100, 130), device, draw=whole)
    problem.tensors["flow"].copy_(40.25 - pixel_grid(2, 100, 130, device))
    assert_close(problem.run(), problem.exact, rtol=0, atol=0, check_dtype=False)
