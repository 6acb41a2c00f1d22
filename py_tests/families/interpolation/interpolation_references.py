"""The interpolation family in plain torch, written from docs/interpolation.md.

They compute in the dtype of their arguments, which is float64 unless a test is about float32's
own rounding. Gradients come from autograd. Pixels that take no part are left out rather than
multiplied by zero, which would spread a NaN.
"""

import math
from itertools import product

import torch

NO_CENTROID = -2000.0


def as_rows(image):
    """(B, C, H, W) as one row of C values for each pixel."""
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def as_image(rows, like):
    return rows.unflatten(0, (like.shape[0], *like.shape[2:])).permute(0, 3, 1, 2)


class Landings:
    """Where those pixels land that pass `takes_part(X, Y, width, height)`."""

    def __init__(self, flow, takes_part):
        _, _, self.height, self.width = flow.shape
        x = (torch.arange(self.width, device=flow.device) + flow[:, 0]).flatten()
        y = (torch.arange(self.height, device=flow.device)[:, None] + flow[:, 1]).flatten()
        self.pixels = takes_part(x.double(), y.double(), self.width, self.height).nonzero()[:, 0]
        x, y = x[self.pixels], y[self.pixels]
        self.x0, self.y0 = x.floor().long(), y.floor().long()
        self.alpha, self.beta = x - self.x0, y - self.y0

    def own(self, image):
        return as_rows(image)[self.pixels]

    def clamped(self, down, right):
        """The pixels at an offset from (y0, x0), clamped to the frame."""
        image = self.pixels // (self.height * self.width)
        row = (self.y0 + down).clamp(0, self.height - 1)
        return (image * self.height + row) * self.width + (self.x0 + right).clamp(0, self.width - 1)

    def corners(self):
        """For each of the four: its pixel, whether that is in the frame, and its two weights."""
        for down, right in product((0, 1), repeat=2):
            in_frame = _in_frame(self.x0 + right, self.y0 + down, self.width, self.height)
            a = self.alpha if right else 1 - self.alpha
            b = self.beta if down else 1 - self.beta
            yield self.clamped(down, right), in_frame, a[:, None], b[:, None]


def _inside(x, y, width, height):
    return (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)


def _in_frame(x, y, width, height):
    return (x >= 0) & (x < width) & (y >= 0) & (y < height)


def touches_frame(x, y, width, height):
    return (x >= -1) & (x < width) & (y >= -1) & (y < height)


def _ratio(numerator, denominator, undefined, instead=0.0):
    return (numerator / denominator.masked_fill(undefined, 1)).masked_fill(undefined, instead)


def _nearest_before(values, holes, dim):
    """The last value along `dim` that is no hole, or 0, and whether there is one."""
    places = torch.ones_like(holes).cumsum(dim) - 1
    last = places.masked_fill(holes, -1).cummax(dim).values
    return values.gather(dim, last.clamp(min=0).expand_as(values)).where(last >= 0, 0), last >= 0


def filled(values, holes):
    total, donors = 0, 0
    for dim in (3, 2):  # left, right, above, below
        before = _nearest_before(values, holes, dim)
        after = [t.flip(dim) for t in _nearest_before(values.flip(dim), holes.flip(dim), dim)]
        for value, found in (before, after):
            total, donors = total + value, donors + found.to(values.dtype)
    return _ratio(total, donors, donors == 0).where(holes, values)


def depth_flow_projection(flow, inv_depth, fill_holes=False):
    landings = Landings(flow, _inside)
    weights = landings.own(inv_depth)
    votes = torch.cat([-weights * landings.own(flow), weights], 1)
    sums = flow.new_zeros(inv_depth.numel(), 3)
    for targets, *_ in landings.corners():
        sums = sums.index_add(0, targets, votes)
    weighted, totals = as_image(sums, flow).split([2, 1], 1)
    result = _ratio(weighted, totals, totals <= 0)
    return filled(result, totals <= 0) if fill_holes else result


def flow_projection(flow, fill_holes=False):
    return depth_flow_projection(flow, torch.ones_like(flow[:, :1]), fill_holes)


def min_depth_flow_projection(flow, inv_depth, fill_holes=False):
    landings = Landings(flow, _inside)
    weights, targets = landings.own(inv_depth.detach())[:, 0], landings.clamped(0, 0)
    weights, nobody = weights.where(weights > 0, 0), inv_depth.numel()
    largest = weights.new_zeros(nobody).scatter_reduce(0, targets, weights, "amax")
    best = landings.pixels.where((weights > 0) & (weights == largest[targets]), nobody)
    winners = best.new_full([nobody], nobody).scatter_reduce(0, targets, best, "amin")

    # The depth comes along only so that autograd gives it a gradient of zeros.
    rows = as_rows(torch.cat([-flow, inv_depth], 1))
    result = as_image(torch.cat([rows, rows.new_zeros(1, 3)])[winners, :2], flow)
    return filled(result, as_image(winners[:, None] == nobody, flow)) if fill_holes else result


def filter_interpolation(input, flow, filter):
    height, width = input.shape[2:]
    short = ((flow[:, 0].abs() < width / 2) & (flow[:, 1].abs() < height / 2)).flatten()
    landings = Landings(flow, lambda *position: _inside(*position) & short)
    size = math.isqrt(filter.shape[1])
    radius, rows, total = size // 2, as_rows(input), 0
    taps = landings.own(filter).unbind(1)
    for j, i in product(range(size), repeat=2):
        a = 1 - landings.alpha if i < radius else landings.alpha
        b = 1 - landings.beta if j < radius else landings.beta
        samples = rows.index_select(0, landings.clamped(1 - radius + j, 1 - radius + i))
        total = total + (b * a * taps[j * size + i])[:, None] * samples
    return as_image(rows.index_copy(0, landings.pixels, total), input)


def flow_warp(input, flow):
    landings, rows = Landings(flow, _in_frame), as_rows(input)
    total = sum(a * b * rows.index_select(0, taps) for taps, _, a, b in landings.corners())
    return as_image(torch.zeros_like(rows).index_copy(0, landings.pixels, total), input)


def separable_conv(input, vertical, horizontal):
    _, size, height, _ = vertical.shape
    across = horizontal.movedim(1, -1).unsqueeze(1)
    return sum(
        down * (across * input[:, :, j : j + height].unfold(3, size, 1)).sum(-1)
        for j, down in enumerate(vertical.split(1, 1))
    )


def _centroid(taps):
    size = taps.shape[1]
    total = taps.sum(1, keepdim=True)
    undefined = (total == 0) | total.isnan()
    moment = (torch.arange(size, device=taps.device)[:, None, None] * taps).sum(1, keepdim=True)
    return (_ratio(moment, total, undefined) - (size - 1) / 2).masked_fill(undefined, NO_CENTROID)


def separable_conv_flow(vertical, horizontal):
    return torch.cat([_centroid(horizontal), _centroid(vertical)], 1)


def _splat(values, flow):
    landings = Landings(flow, touches_frame)
    own, sums = landings.own(values), torch.zeros_like(as_rows(values))
    for targets, kept, a, b in landings.corners():
        sums = sums.index_add(0, targets[kept], (a * b)[kept] * own[kept])
    return as_image(sums, values)


def importance(flow, metric, mode):
    if metric is None:
        return torch.ones_like(flow[:, :1])
    return metric.exp() if mode == "soft" else metric


def softsplat(input, flow, metric=None, mode="sum"):
    if mode == "sum":
        return _splat(input, flow)
    weights = importance(flow, metric, mode)
    totals = _splat(weights, flow)
    return _ratio(_splat(weights * input, flow), totals, totals == 0)
