"""separable_conv and separable_conv_flow."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from interpolation_cases import SHAPE, centroid_problem, separable_problem
from interpolation_references import NO_CENTROID
from support import assert_values, each_dtype, each_non_finite, positive, thread_count, whole

pytestmark = pytest.mark.usefixtures("unwritten_memory_is_nan")

separable_conv = torch.ops.encoding.separable_conv
separable_conv_flow = torch.ops.encoding.separable_conv_flow


def taps(values, device):
    """The filter of a single pixel."""
    return (
        torch.tensor(values, dtype=torch.float32, device=device).view(1, -1, 1, 1).requires_grad_()
    )


@pytest.mark.portable
@pytest.mark.parametrize("size", [*range(1, 11), 13, 14, 15, 16, 17, 25, 26, 27, 51, 52, 53])
def test_filter_sizes(device, size):
    for shape in [(1, 3, 3, 259), (2, 5, 6, 7), (1, 1, 1, 1)]:
        # A result of one value may cancel, unless it is exact.
        draw = whole if shape[3] == 1 else torch.randn
        separable_problem(shape, device, draw=draw, size=size).check_both_layouts()
        centroid_problem(shape, device, size=size).check_both_layouts()


@each_dtype
def test_51_taps_in_each_dtype(device, dtype):
    separable_problem((1, 3, 5, 35), device, dtype, size=51).check_each_gradient_alone()
    centroid_problem((1, 3, 5, 35), device, dtype, size=51).check_each_gradient_alone()


@pytest.mark.parametrize("size", [5, 28])
def test_several_tiles_each_way(device, size):
    for dtype in (torch.float32, torch.float64):
        separable_problem((2, 4, 37, 70), device, dtype, size=size).check()


def test_filter_longer_than_a_run_of_pixels(device):
    separable_problem((1, 1, 2, 11), device, draw=whole, size=260).check()
    centroid_problem((1, 1, 2, 11), device, draw=whole, size=260).check()


def test_windows_cross_the_rows_of_every_thread():
    problem = separable_problem((1, 3, 23, 70), "cpu", size=51)
    problem.check()
    first, *others = (thread_count(count)(problem.run)() for count in (1, 2, 5))
    assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_known_values_without_a_flip(device):
    image = torch.tensor([[[[1.0, 2], [3, 4]]]], device=device, requires_grad=True)
    vertical, horizontal = taps([1, 10], device), taps([1, 100], device)
    result = separable_conv(image, vertical, horizontal)
    result.backward(torch.ones_like(result))
    assert_values(result, [4231])
    assert_values(image.grad, [1, 100, 10, 1000])
    assert_values(vertical.grad, [201, 403])
    assert_values(horizontal.grad, [31, 42])


@pytest.mark.parametrize("size", [4, 5])
def test_one_filter_for_all_pixels_is_conv2d(device, size):
    image = torch.randn(2, 1, 12 + size - 1, 19 + size - 1, device=device, dtype=torch.float64)
    down, across = torch.randn(2, size, device=device, dtype=torch.float64)
    filters = [each.view(1, size, 1, 1).expand(2, size, 12, 19) for each in (down, across)]
    assert_close(separable_conv(image, *filters), F.conv2d(image, down.outer(across)[None, None]))


@each_non_finite
@pytest.mark.parametrize("key", ["input", "vertical", "horizontal", "grad_output"])
@pytest.mark.parametrize("size", [3, 11, 15])
def test_non_finite_value_stays_in_its_window(device, value, key, size):
    separable_problem((2, 3, 14, 29), device, draw=positive, size=size).check_with_one(value, key)


@pytest.mark.parametrize(
    ("values", "centroid", "slopes"),
    [
        ([5], 0, [0]),
        ([0, 0, 2], 1, [-1, -0.5, 0]),
        ([1, 1, 1, 1], 0, [-0.375, -0.125, 0.125, 0.375]),
        ([-3, -1], -0.25, [0.0625, -0.1875]),
        ([2, 0, -1], -3, [2, 3, 4]),
        ([0], NO_CENTROID, [0]),
        ([0, -0.0, 0], NO_CENTROID, [0, 0, 0]),
        ([1, 2, -3], NO_CENTROID, [0, 0, 0]),
        ([1, torch.nan, 1], NO_CENTROID, [0, 0, 0]),
        ([torch.inf, 1, -torch.inf], NO_CENTROID, [0, 0, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("channel", [0, 1], ids=["horizontal", "vertical"])
def test_known_centroids(device, channel, values, centroid, slopes):
    """The other channel is that of a filter whose first tap has all the weight."""
    size = len(values)
    filters = [taps([1] + [0] * (size - 1), device) for _ in range(2)]
    filters[channel] = taps(values, device)
    result = separable_conv_flow(horizontal=filters[0], vertical=filters[1])
    result.sum().backward()
    assert_values(result[:, channel], [centroid])
    assert_values(filters[channel].grad, slopes)
    assert_values(result[:, 1 - channel], [-(size - 1) / 2])
    assert_values(filters[1 - channel].grad, range(size))


@each_non_finite
def test_marker_passes_no_gradient_whatever_comes(device, value):
    zeros = taps([0, 0, 0], device)
    result = separable_conv_flow(zeros, zeros)
    result.backward(torch.full_like(result, value))
    assert_values(zeros.grad, [0, 0, 0])


@each_dtype
@pytest.mark.parametrize("size", [2, 5, 13])
def test_signed_filters_with_sums_of_zero(device, dtype, size):
    problem = centroid_problem(SHAPE, device, dtype, whole, size)
    assert (problem.exact["output"] == NO_CENTROID).any()
    problem.check_both_layouts()


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**100], ids=str)
def test_centroid_has_no_epsilon(device, factor):
    problem = centroid_problem(SHAPE, device)
    for tensor in problem.tensors.values():
        tensor *= factor
    problem.check()


def test_subnormal_sum_has_a_centroid(device):
    tiny = taps([0, 0, 2.0**-140], device)
    assert_values(separable_conv_flow(tiny, tiny), [1, 1])
