"""Random problems for the interpolation family, and their comparison with float64."""

from functools import cached_property, partial

import pytest
import torch

import interpolation_references
from correlation_cases import Problem, positions
from interpolation_references import Landings, as_image, as_rows, importance, touches_frame
from support import compute_dtype, evaluate, in_layout, positive

SHAPE = (2, 5, 21, 34)
# Flow that fails every range test. Some of it would be inside after a wrapping conversion.
WILD = [torch.nan, torch.inf, -torch.inf, 1e30, -3e38, 2.0**31, -(2.0**31), 2.0**32, 2.0**64]


def largest(tensor):
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


class InterpolationProblem(Problem):
    references = interpolation_references
    slopes = ("flow", "inv_depth", "metric")

    def check_format(self, output, first):
        follows = self.name != "separable_conv_flow" and not first.is_contiguous()
        if follows and first.is_contiguous(memory_format=torch.channels_last):
            assert output.is_contiguous(memory_format=torch.channels_last)
        elif not (follows and first.stride(1) == 1):  # a slice of channels-last may give either
            assert output.is_contiguous()

    def in_layout(self, layout):
        return {key: in_layout(self.tensor(key), layout) for key in [*self.tensors, "grad_output"]}

    def without_cancellation(self, **changes):
        """The exact results for the size of the incoming gradient."""
        reference = partial(getattr(self.references, self.name), **self.options)
        tensors = self.tensors | changes
        return evaluate(reference, tensors, self.grad_output.abs(), dtype=torch.float64)


class Projection(InterpolationProblem):
    @cached_property
    def magnitudes(self):
        """The flows that meet in a pixel may cancel, and so may f + out in the depth's gradient."""
        flow = self.tensors["flow"].double()
        longest = largest(flow.where(flow.abs() < max(flow.shape[2:]), 0))
        shares = self.without_cancellation()["flow"].abs()
        weights = self.tensors.get("inv_depth", flow.new_ones(())).abs()
        if self.name == "min_depth_flow_projection":
            return {"output": longest, "flow": shares, "inv_depth": 0.0}
        of_depth = 2 * longest * shares.sum(1, keepdim=True) / weights
        return {"output": longest, "flow": shares, "inv_depth": of_depth}


class Warp(InterpolationProblem):
    @cached_property
    def magnitudes(self):
        """Where the clamp makes the taps one pixel, nothing is left of their products."""
        product = largest(self.grad_output) * largest(self.features)
        return {"flow": max(largest(self.exact["flow"]), product)}


class Centroids(InterpolationProblem):
    @cached_property
    def magnitudes(self):
        """For sums that are exact or do not cancel. A tap's index and the centroid do."""
        size = self.features.shape[1]
        result = {"output": size + self.exact["output"].abs()}
        numerators = (result["output"] * self.grad_output.abs()).split(1, 1)
        for key, numerator in zip(["horizontal", "vertical"], numerators, strict=True):
            result[key] = numerator / self.tensors[key].double().sum(1, keepdim=True).abs()
        return result


class Splat(InterpolationProblem):
    @cached_property
    def magnitudes(self):
        """For positive weights. A small total amplifies the rounding of input - out."""
        mode, input, flow = self.options["mode"], self.features.double().abs(), self.tensors["flow"]
        result = self.without_cancellation(input=input)
        metric = self.tensors["metric"].double() if "metric" in self.tensors else None
        weights = importance(flow.double(), metric, mode)
        shares, means = self.grad_output.double().abs(), torch.zeros_like(input)
        if mode != "sum":
            totals = self.references.softsplat(weights, flow.double())
            shares, means = (shares / totals).where(totals != 0, 0), result["output"]

        landings = Landings(flow.double(), touches_frame)
        sums = input.new_zeros(weights.numel(), 3)
        for targets, kept, a, b in landings.corners():
            terms = as_rows(shares)[targets] * (landings.own(input) + as_rows(means)[targets])
            terms = terms.sum(1, keepdim=True).where(kept[:, None], 0)
            sums[landings.pixels] += terms * torch.cat([b, a, a * b], 1)
        of_flow, of_weights = as_image(sums, input).split([2, 1], 1)
        of_metric = of_weights * weights if mode == "soft" else of_weights
        return result | {"flow": of_flow * weights, "metric": of_metric}


def random_flow(shape, device, dtype, motion="eighths"):
    """Every landing is exact. Eighths are exact in 16 bits too, and often land on a border."""
    if motion != "eighths":
        start, end = (positions(key, shape, shape[2:], device, dtype) for key in ("still", motion))
        if motion == "converging":  # a long sum of equal weights drifts unless it is exact
            end = (8 * end).round() / 8
        return end - start
    flow = torch.randint(-12, 13, (shape[0], 2, *shape[2:]), device=device) / 8
    for component, size in zip(flow.unbind(1), (shape[3], shape[2]), strict=True):
        if size == 1:  # or hardly a pixel would stay inside
            component *= torch.rand_like(component) < 0.25
    return flow.to(compute_dtype(dtype))


def _planes(count, shape, device, dtype, draw):
    return draw((shape[0], count, *shape[2:]), device=device, dtype=dtype)


def projection_problem(
    name, shape, device, dtype=torch.float32, draw=torch.randn, motion="eighths", fill_holes=False
):
    """The flow decides the result's dtype, so here it has `dtype`. Its landings stay exact."""
    tensors = {"flow": random_flow(shape, device, dtype, motion).to(dtype)}
    if name != "flow_projection":
        tensors["inv_depth"] = _planes(1, shape, device, dtype, positive)
    return Projection(name, tensors, {"fill_holes": fill_holes}, draw)


def _image_and_flow(shape, device, dtype, draw, motion):
    image = draw(shape, device=device, dtype=dtype)
    return {"input": image, "flow": random_flow(shape, device, dtype, motion)}


def filter_problem(shape, device, dtype=torch.float32, draw=torch.randn, motion="eighths", size=4):
    tensors = _image_and_flow(shape, device, dtype, draw, motion)
    tensors["filter"] = _planes(size * size, shape, device, dtype, draw)
    return Warp("filter_interpolation", tensors, {}, draw)


def warp_problem(shape, device, dtype=torch.float32, draw=torch.randn, motion="eighths"):
    return Warp("flow_warp", _image_and_flow(shape, device, dtype, draw, motion), {}, draw)


def splat_problem(
    shape, device, dtype=torch.float32, draw=torch.randn, motion="eighths", mode="sum"
):
    tensors = _image_and_flow(shape, device, dtype, draw, motion)
    if mode in ("linear", "soft"):
        values = positive if mode == "linear" else torch.randn
        tensors["metric"] = _planes(1, shape, device, dtype, values)
    return Splat("softsplat", tensors, {"mode": mode}, draw)


def _filter_pair(size, *arguments):
    return {key: _planes(size, *arguments) for key in ("vertical", "horizontal")}


def separable_problem(shape, device, dtype=torch.float32, draw=torch.randn, size=3):
    """`shape` is the result's."""
    padded = (*shape[:2], shape[2] + size - 1, shape[3] + size - 1)
    tensors = {"input": draw(padded, device=device, dtype=dtype)}
    tensors |= _filter_pair(size, shape, device, dtype, draw)
    return InterpolationProblem("separable_conv", tensors, {}, draw)


def centroid_problem(shape, device, dtype=torch.float32, draw=positive, size=5):
    tensors = _filter_pair(size, shape, device, dtype, draw)
    return Centroids("separable_conv_flow", tensors, {}, torch.randn)


PROJECTIONS = ("flow_projection", "depth_flow_projection", "min_depth_flow_projection")
MODES = ("sum", "avg", "linear", "soft")

UNFILLED = {name: partial(projection_problem, name) for name in PROJECTIONS}
FILLED = {f"{name}_filled": partial(make, fill_holes=True) for name, make in UNFILLED.items()}
SPLATS = {f"softsplat_{mode}": partial(splat_problem, mode=mode) for mode in MODES}
WARPS = {"filter_interpolation": filter_problem, "flow_warp": warp_problem}
WITH_FLOW = UNFILLED | FILLED | WARPS | SPLATS
WITH_CHANNELS = WARPS | SPLATS | {"separable_conv": separable_problem}
PROBLEMS = WITH_FLOW | WITH_CHANNELS | {"separable_conv_flow": centroid_problem}


def each_of(problems):
    return pytest.mark.parametrize("make", problems.values(), ids=problems)


def strip(*channels, device):
    """One image that is one pixel high. It requires a gradient."""
    values = torch.tensor(channels, dtype=torch.float32, device=device)
    return values.view(1, len(channels), 1, -1).requires_grad_()


def sideways(u, device):
    return strip(u, [0] * len(u), device=device)


def one_moving_pixel(frame, source, landing, device):
    """Flow that takes `source` to `landing`, both (y, x), and all else out of the frame."""
    flow = torch.full((1, 2, *frame), 1e4, device=device)
    flow[0, :, source[0], source[1]] = flow.new_tensor(landing[::-1]) - flow.new_tensor(
        source[::-1]
    )
    return flow.requires_grad_()
