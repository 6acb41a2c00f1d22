"""softsplat."""

import math

import pytest
import torch
from torch.testing import assert_close

from flows import pixel_grid
from interpolation_cases import (
    MODES,
    SHAPE,
    SPLATS,
    each_of,
    one_moving_pixel,
    sideways,
    splat_problem,
    strip,
)
from support import assert_values, each_non_finite, whole

pytestmark = pytest.mark.each_order

softsplat = torch.ops.encoding.softsplat

OUT = 100  # of the frame


@pytest.mark.parametrize(
    ("landing", "weights"),
    [
        ((1.5, 2.25), {(1, 2): 0.375, (1, 3): 0.125, (2, 2): 0.375, (2, 3): 0.125}),
        ((1, 2), {(1, 2): 1}),
        ((-0.25, 2), {(0, 2): 0.75}),
        ((1, -0.75), {(1, 0): 0.25}),
        ((-0.5, -0.5), {(0, 0): 0.25}),
        ((3.25, 4.5), {(3, 4): 0.375}),
        ((1, -1), {}),
        ((1, 5), {}),
        ((4, 2), {}),
    ],
    ids=str,
)
def test_corners_outside_the_frame_are_dropped(device, landing, weights):
    flow = one_moving_pixel((4, 5), (2, 1), landing, device)
    ones, expected = flow.new_ones(1, 1, 4, 5), flow.new_zeros(1, 1, 4, 5)
    for (y, x), weight in weights.items():
        expected[0, 0, y, x] = weight
    assert_close(softsplat(ones, flow), expected)
    assert_close(softsplat(ones, flow, mode="avg"), expected.sign())


@pytest.mark.parametrize(
    ("landing", "slope"),
    [(-1.125, 0), (-1, 1), (-0.5, 1), (0, 1), (1, 2), (2, -4), (2.5, -4), (3, 0)],
)
def test_slope_is_the_one_from_the_right(device, landing, slope):
    flow = sideways([landing, OUT, OUT], device)
    softsplat(flow.new_ones(1, 1, 1, 3), flow).backward(strip([1, 2, 4], device=device))
    assert_values(flow.grad[0, 0], [slope, 0, 0])


@pytest.mark.parametrize(
    ("mode", "metric", "expected"),
    [
        ("sum", None, [0, 20, 10]),
        ("avg", None, [0, 40 / 3, 20]),
        ("linear", [1, 6, 1], [0, 17.5, 20]),
        ("linear", [-1, -6, 1], [0, 17.5, 20]),
        ("linear", [-1, 6, 1], [0, 25, 20]),
        ("linear", [-1, 2, 1], [0, 0, 20]),
        ("linear", [0, 0, 1], [0, 0, 0]),
        ("linear", [2.0**-140, 6 * 2.0**-140, 1], [0, 17.5, 20]),
        ("soft", [0, math.log(6), 0], [0, 17.5, 20]),
        ("soft", [0, -torch.inf, 0], [0, 10, 0]),
        ("soft", [-torch.inf, -torch.inf, 0], [0, 0, 0]),
        ("soft", [-300, math.log(6) - 300, 0], [0, 17.5, 20]),
        ("soft", [1e30, 1e30, 0], [0, 40 / 3, 20]),
        ("soft", [3e38, -3e38, 0], [0, 10, 20]),
        ("soft", [-500, 500, 0], [0, 20, 20]),
    ],
    ids=str,
)
def test_known_values(device, mode, metric, expected):
    metric = metric and strip(metric, device=device)
    image, flow = strip([10, 20, 30], device=device), sideways([1, 0.5, OUT], device)
    assert_values(softsplat(image, flow, metric, mode), expected)


def test_total_of_zero_passes_no_gradient(device):
    image, flow = strip([10, 20, 30], device=device), sideways([1, 0, OUT], device)
    metric = strip([-1, 1, 1], device=device)
    softsplat(image, flow, metric, "linear").sum().backward()
    assert not any(tensor.grad.any() for tensor in (image, flow, metric))


@each_of(SPLATS)
@each_non_finite
def test_values_that_take_no_part_are_not_used(device, make, value):
    problem = make(SHAPE, device)
    problem.tensors["flow"][..., 5:15, 9:25] = OUT
    changes = {key: tensor.clone() for key, tensor in problem.in_layout("contiguous").items()}
    for key in changes.keys() - {"flow"}:
        changes[key][..., 8:12, 12:22] = value
    problem.check(changes)


@pytest.mark.parametrize("mode", MODES[2:])
def test_nan_metric_reaches_only_what_uses_it(device, mode):
    splat_problem(SHAPE, device, motion="jitter", mode=mode).check_with_one(torch.nan, "metric")


def test_sum_is_the_transpose_of_warping_for_inside_pixels(device):
    problem = splat_problem(SHAPE, device, torch.float64)
    image, flow = problem.tensors.values()
    flow[..., :2, :] = flow[..., -2:, :] = flow[..., :2] = flow[..., -2:] = 0
    warped = torch.ops.encoding.flow_warp(problem.grad_output, flow)
    assert_close((softsplat(image, flow) * problem.grad_output).sum(), (image * warped).sum())
    assert_close(problem.run()["input"], warped)


METRICS = {
    "high": lambda uniform: 40 - uniform,
    "low": lambda uniform: uniform - 40,
    "whole_range": lambda uniform: 80 * uniform - 40,
    "both_ends": lambda uniform: 80 * uniform.round() - 40,
}


@pytest.mark.portable
@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
@pytest.mark.parametrize("motion", ["jitter", "random", "boundaries"])
def test_soft_mode_over_a_wide_range(device, metric, motion):
    problem = splat_problem(SHAPE, device, motion=motion, mode="soft")
    flow = problem.tensors["flow"]
    flow += (flow.frac() == 0) / 8  # beside a total of e^-40, the slope of e^40 could overflow
    problem.tensors["metric"] = metric(torch.rand_like(problem.tensors["metric"]))
    problem.check_both_layouts()


@pytest.mark.parametrize("shift", [-1e4, -300, 100, 1e4])
@pytest.mark.parametrize("motion", ["eighths", "random"])
def test_soft_mode_ignores_a_common_shift(device, shift, motion):
    problem = splat_problem(SHAPE, device, motion=motion, mode="soft")
    metric = problem.tensors["metric"]
    metric.copy_((64 * metric).round() / 64)  # so that shifting it is exact
    problem.check({"metric": metric + shift})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_near_pixel_with_a_weight_of_zero_hides_nothing(device, dtype):
    image = torch.rand(1, 2, 6, 7, device=device, dtype=dtype, requires_grad=True)
    flow = torch.zeros_like(image, requires_grad=True)
    metric = (-1e4 * torch.rand_like(image[:, :1])).requires_grad_()
    result = softsplat(image, flow, metric, "soft")
    result.sum().backward()
    assert_close([result, image.grad], [image, torch.ones_like(image)])
    assert_close(metric.grad, torch.zeros_like(metric))
    assert flow.grad.isfinite().all()


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**100], ids=str)
def test_there_is_no_epsilon(device, factor):
    problem = splat_problem(SHAPE, device, mode="linear")
    problem.tensors["metric"] *= factor
    problem.check()


def test_weights_of_any_sign(device):
    problem = splat_problem(SHAPE, device, torch.float64, motion="half_pixels", mode="linear")
    problem.tensors["metric"].copy_(whole(problem.tensors["metric"].shape))
    assert_close(problem.run(), problem.exact, rtol=1e-11, atol=1e-11)  # the totals are exact


def test_16_bit_metric_is_widened_before_its_exponential(device):
    problem = splat_problem(SHAPE, device, torch.float16, motion="jitter", mode="soft")
    problem.tensors["metric"] += 30
    problem.check()


@each_of(SPLATS)
def test_all_pixels_to_one(device, make):
    """The sums are exact, so none of their terms may be lost."""
    problem = make((2, 3, 100, 130), device, draw=whole)
    problem.tensors["flow"].copy_(40.25 - pixel_grid(2, 100, 130, device))
    if "metric" in problem.tensors:
        problem.tensors["metric"].fill_(0 if problem.options["mode"] == "soft" else 2)
    problem.check_both_layouts()
