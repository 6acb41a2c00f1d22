"""filter_interpolation."""

import pytest
import torch
from torch.testing import assert_close

from flows import pixel_grid
from interpolation_cases import SHAPE, filter_problem, one_moving_pixel, warp_problem
from support import assert_values, each_non_finite, positive, whole

pytestmark = pytest.mark.each_order

filter_interpolation = torch.ops.encoding.filter_interpolation


def numbered(height, width, device):
    """10 * row + column."""
    x, y = pixel_grid(1, height, width, device).split(1, 1)
    return 10 * y + x


@pytest.mark.portable
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6, 8, 9, 13])
def test_filter_sizes(device, size):
    for shape in [(1, 3, 4, 259), (2, 17, 15, 18)]:
        filter_problem(shape, device, size=size).check_both_layouts()


@pytest.mark.parametrize("size", [7, 51])
def test_filter_larger_than_the_frame(device, size):
    filter_problem((1, 2, 4, 9), device, draw=whole, size=size).check_both_layouts()


@pytest.mark.parametrize(
    ("size", "tap", "sample", "weight"),
    [
        (1, (0, 0), 45, 0.125 * 0.25),
        (2, (0, 0), 34, 0.875 * 0.75),
        (2, (0, 1), 35, 0.875 * 0.25),
        (3, (0, 0), 34, 0.875 * 0.75),
        (3, (1, 0), 44, 0.125 * 0.75),
        (3, (2, 2), 56, 0.125 * 0.25),
        (4, (0, 0), 23, 0.875 * 0.75),
        (4, (1, 2), 35, 0.875 * 0.25),
        (4, (3, 1), 54, 0.125 * 0.75),
    ],
    ids=str,
)
def test_each_quadrant_carries_one_bilinear_weight(device, size, tap, sample, weight):
    flow = one_moving_pixel((8, 9), (2, 2), (3.125, 4.25), device)
    filter = flow.new_zeros(1, size * size, 8, 9)
    filter[:, tap[0] * size + tap[1]] = 2
    result = filter_interpolation(numbered(8, 9, device), flow, filter)
    assert_values(result[0, 0, 2, 2], [2 * weight * sample])


@pytest.mark.parametrize(
    ("source", "landing", "active"),
    [
        ((1, 1), (1, 4.375), True),
        ((1, 1), (1, 4.5), False),  # half of an odd width
        ((1, 5), (1, 1.625), True),
        ((1, 5), (1, 1.5), False),
        ((1, 1), (3.875, 1), True),
        ((1, 1), (4, 1), False),
        ((4, 1), (1.125, 1), True),
        ((4, 1), (1, 1), False),
        ((1, 1), (0, 0), True),
        ((1, 1), (0, -0.125), False),
        ((1, 1), (-0.125, 0), False),
        ((4, 5), (5, 6), True),
        ((4, 5), (5, 6.125), False),
        ((4, 5), (5.125, 6), False),
    ],
    ids=str,
)
def test_inactive_pixels_copy_the_input(device, source, landing, active):
    image, flow = numbered(6, 7, device), one_moving_pixel((6, 7), source, landing, device)
    expected = image.clone()
    if active:
        expected[(0, 0, *source)] = 10 * landing[0] + landing[1]
    assert_close(filter_interpolation(image, flow, image.new_ones(1, 4, 6, 7)), expected)


def test_inactive_pixels_pass_their_gradient_to_the_input(device):
    problem = filter_problem(SHAPE, device)
    problem.tensors["flow"].fill_(100)
    results = problem.run()
    assert torch.equal(results["output"], problem.features)
    assert torch.equal(results["input"], problem.grad_output)
    assert not results["flow"].any()
    assert not results["filter"].any()


@each_non_finite
@pytest.mark.parametrize("key", ["input", "filter", "grad_output"])
def test_inactive_pixels_use_no_window(device, value, key):
    problem = filter_problem(SHAPE, device, draw=positive, motion="jitter")
    problem.tensors["flow"][..., 5:15, 9:25] = 100
    problem.tensor(key)[..., 9:12, 13:21] = value
    problem.check_both_layouts()


@each_non_finite
def test_non_finite_filter_reaches_only_what_uses_it(device, value):
    filter_problem(SHAPE, device, draw=positive, motion="jitter").check_with_one(value, "filter")


def test_two_by_two_ones_are_bilinear_warping(device):
    problem = warp_problem(SHAPE, device)
    flow = problem.tensors["flow"]
    flow[..., :2, :] = flow[..., -2:, :] = flow[..., :2] = flow[..., -2:] = 0  # all stay inside
    ones = flow.new_ones(2, 4, *SHAPE[2:])
    problem.function = lambda input, flow: filter_interpolation(input, flow, ones)
    problem.check()


def test_gradient_from_a_concatenation(device):
    problem = filter_problem((3, *SHAPE[1:]), device)
    tensors = {key: tensor.requires_grad_() for key, tensor in problem.tensors.items()}
    result = problem.function(**tensors)
    other = torch.full_like(result, torch.nan)
    torch.cat([other, result], 1).backward(torch.cat([other, problem.grad_output], 1))
    expected = problem.run()
    assert_close({key: t.grad for key, t in tensors.items()}, {k: expected[k] for k in tensors})


def test_all_pixels_to_one(device):
    """The sums are exact."""
    problem = filter_problem((1, 3, 101, 131), device, draw=whole)
    middle = problem.features.new_tensor([65.25, 50.25]).view(1, 2, 1, 1)
    problem.tensors["flow"].copy_(middle - pixel_grid(1, 101, 131, device))
    assert_close(problem.run(), problem.exact, rtol=0, atol=0, check_dtype=False)
