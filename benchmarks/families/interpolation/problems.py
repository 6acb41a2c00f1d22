"""Random problems for the interpolation family."""

from functools import partial

import torch
from torch import Tensor

from encoding_ops import functional
from families.interpolation import stock
from harness.draw import Draw
from harness.formats import Shape, label
from harness.grid_sample import warp_problem
from harness.random_shapes import REFERENCE, Maker, Problem, in_float32


def positive_maps(draw: Draw, like: Shape, channels: int) -> Tensor:
    values = torch.rand(like[0], channels, *like[2:], device=draw.device) + 0.5
    return values.to(draw.form.dtype, memory_format=draw.form.memory_format).requires_grad_()


def projection(operator: str, draw: Draw) -> Problem:
    shape, fill_holes = draw.shape(cost=8, channels=2), draw.random() < 0.5
    flow, kind = draw.flow(shape)
    inputs, is_mean = [flow], operator != "min_depth_flow_projection"
    if operator != "flow_projection":
        inputs.append((torch.rand_like(flow[:, :1]) + 0.5).requires_grad_(is_mean))
    return Problem(
        f"{label(shape)}, {kind}" + ", filled" * fill_holes,
        inputs,
        partial(getattr(functional, operator), fill_holes=fill_holes),
        REFERENCE,
        partial(
            stock.mean_projection if is_mean else stock.nearest_projection, fill_holes=fill_holes
        ),
        deterministic=draw.deterministic(),
    )


def filter_interpolation(draw: Draw) -> Problem:
    taps = draw.choice([2, 4, 4, 4, 6]) ** 2
    shape = draw.shape(cost=taps)
    flow, kind = draw.flow(shape)
    return Problem(
        draw.describe(shape, f"{taps} taps", kind),
        [draw.maps(shape), flow, positive_maps(draw, shape, taps)],
        functional.filter_interpolation,
        REFERENCE,
        in_float32(stock.filter_interpolation),
        deterministic=draw.deterministic(),
    )


def softsplat(draw: Draw) -> Problem:
    shape = draw.shape(cost=8)
    flow, kind = draw.flow(shape)
    return Problem(
        draw.describe(shape, kind),
        [draw.maps(shape), flow, positive_maps(draw, shape, 1)],
        partial(functional.softsplat, mode="soft"),
        REFERENCE,
        in_float32(stock.softsplat),
        deterministic=draw.deterministic(),
    )


def separable_conv(draw: Draw) -> Problem:
    taps = draw.choice([3, 5, 5, 13, 25])
    shape = draw.shape(cost=taps * taps / 2, channels=draw.choice([1, 3, 3, draw.size(1, 16)]))
    batch, channels, height, width = shape
    input = draw.maps((batch, channels, height + taps - 1, width + taps - 1))
    inputs = [input, positive_maps(draw, shape, taps), positive_maps(draw, shape, taps)]
    description = draw.describe(shape, f"{taps} taps")
    return Problem(description, inputs, functional.separable_conv, REFERENCE, stock.separable_conv)


def separable_conv_flow(draw: Draw) -> Problem:
    shape = draw.shape(cost=2, channels=draw.choice([3, 5, 13, 25, 51]))
    inputs = [positive_maps(draw, shape, shape[1]) for _ in range(2)]
    peer = stock.separable_conv_flow_by_matmul
    return Problem(draw.describe(shape), inputs, functional.separable_conv_flow, "bmm", peer)


PROJECTIONS = "flow_projection", "depth_flow_projection", "min_depth_flow_projection"
PROBLEMS: dict[str, Maker] = {
    **{name: partial(projection, name) for name in PROJECTIONS},
    "filter_interpolation": filter_interpolation,
    "flow_warp": partial(warp_problem, functional.flow_warp, stock.flow_warp),
    "softsplat": softsplat,
    "separable_conv": separable_conv,
    "separable_conv_flow": separable_conv_flow,
}
