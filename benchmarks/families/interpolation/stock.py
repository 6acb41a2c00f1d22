"""The interpolation family in vectorised stock PyTorch."""

import math
from itertools import product

import torch
from torch import Tensor

from harness.flows import pixel_grid
from harness.grid_sample import grid_of, sample_with_border

CORNERS = list(product((0, 1), repeat=2))  # down, across


class Landing:
    """Where a flow takes each pixel. All its tensors are (B, 1, H·W)."""

    def __init__(self, flow: Tensor) -> None:
        self.height, self.width = flow.shape[2:]
        positions = (pixel_grid(1, self.height, self.width, flow.device) + flow).flatten(2)
        cells = positions.detach().floor()
        self.x, self.y = positions.detach().split(1, 1)
        self.column, self.row = cells.long().split(1, 1)
        self.fractions = (positions - cells).split(1, 1)

    def inside(self) -> Tensor:
        in_columns = (self.x >= 0) & (self.x <= self.width - 1)
        return in_columns & (self.y >= 0) & (self.y <= self.height - 1)

    def clamped_place(self, down: int, across: int) -> Tensor:
        row = (self.row + down).clamp(0, self.height - 1)
        return row * self.width + (self.column + across).clamp(0, self.width - 1)

    def in_frame(self, down: int, across: int) -> Tensor:
        row, column = self.row + down, self.column + across
        return (row >= 0) & (row < self.height) & (column >= 0) & (column < self.width)

    def weight(self, down: int, across: int) -> Tensor:
        rightwards, downwards = self.fractions
        return (rightwards if across else 1 - rightwards) * (downwards if down else 1 - downwards)


def _nearest_donors(is_hole: Tensor, dim: int) -> list[tuple[Tensor, Tensor]]:
    """For both directions, each pixel's donor along `dim` and whether there is one."""
    size = is_hole.shape[dim]
    index = torch.arange(size, device=is_hole.device).view(-1, *[1] * (3 - dim))
    before = torch.where(is_hole, -1, index).cummax(dim).values
    after = torch.where(is_hole, size, index).flip(dim).cummin(dim).values.flip(dim)
    return [(before.clamp(min=0), before >= 0), (after.clamp(max=size - 1), after < size)]


def _filled(flow: Tensor, is_hole: Tensor) -> Tensor:
    sums, donors = torch.zeros_like(flow), torch.zeros_like(is_hole, dtype=flow.dtype)
    for dim in (2, 3):
        for index, exists in _nearest_donors(is_hole, dim):
            sums = sums + flow.gather(dim, index.expand_as(flow)) * exists
            donors += exists
    return torch.where(is_hole, sums / donors.clamp(min=1), flow)


def mean_projection(flow: Tensor, inv_depth: Tensor | None = None, *, fill_holes: bool) -> Tensor:
    landing = Landing(flow)
    weights = landing.inside() * (1.0 if inv_depth is None else inv_depth.flatten(2))
    votes = torch.cat([-weights * flow.flatten(2), weights], 1)
    sums = torch.zeros_like(votes)
    for corner in CORNERS:
        sums.scatter_add_(2, landing.clamped_place(*corner).expand_as(votes), votes)
    flow_sums, totals = sums.unflatten(2, flow.shape[2:]).split(2, 1)
    is_hole = totals <= 0
    projected = flow_sums / totals.masked_fill(is_hole, 1)
    return _filled(projected, is_hole) if fill_holes else projected


def nearest_projection(flow: Tensor, inv_depth: Tensor, *, fill_holes: bool) -> Tensor:
    landing = Landing(flow)
    places, pixels = landing.clamped_place(0, 0), landing.height * landing.width
    weights = inv_depth.detach().flatten(2) * landing.inside()
    largest = torch.zeros_like(weights).scatter_reduce_(2, places, weights, "amax")
    is_best = (weights > 0) & (weights == largest.gather(2, places))
    rivals = torch.where(is_best, torch.arange(pixels, device=flow.device), pixels)
    winners = torch.full_like(places, pixels).scatter_reduce_(2, places, rivals, "amin")
    is_hole = (winners == pixels).view_as(inv_depth)
    won = flow.flatten(2).gather(2, winners.clamp(max=pixels - 1).expand(-1, 2, -1))
    projected = -won.view_as(flow) * ~is_hole
    return _filled(projected, is_hole) if fill_holes else projected


def filter_interpolation(input: Tensor, flow: Tensor, filter: Tensor) -> Tensor:
    landing, pixels, side = Landing(flow), input.flatten(2), math.isqrt(filter.shape[1])
    weights = {corner: landing.weight(*corner) for corner in CORNERS}
    offsets = product(range(1 - side // 2, 1 - side // 2 + side), repeat=2)
    sums = torch.zeros_like(pixels)
    for (down, across), tap in zip(offsets, filter.flatten(2).split(1, 1), strict=True):
        values = pixels.gather(2, landing.clamped_place(down, across).expand_as(pixels))
        sums.addcmul_(weights[down > 0, across > 0] * tap, values)
    u, v = flow.detach().flatten(2).abs().split(1, 1)
    active = landing.inside() & (u < landing.width / 2) & (v < landing.height / 2)
    return torch.where(active, sums, pixels).view_as(input)


def flow_warp(input: Tensor, flow: Tensor) -> Tensor:
    in_frame = Landing(flow).in_frame(0, 0).unflatten(2, flow.shape[2:])
    return sample_with_border(input, grid_of(flow)) * in_frame


def softsplat(input: Tensor, flow: Tensor, metric: Tensor) -> Tensor:
    """In mode "soft"."""
    landing, masses = Landing(flow), metric.flatten(2).exp()
    values = torch.cat([input.flatten(2) * masses, masses], 1)
    sums = torch.zeros_like(values)
    for corner in CORNERS:
        weights = landing.weight(*corner) * landing.in_frame(*corner)
        sums.scatter_add_(2, landing.clamped_place(*corner).expand_as(values), values * weights)
    weighted, totals = sums.split([input.shape[1], 1], 1)
    return (weighted / totals.masked_fill(totals == 0, 1)).view_as(input)


def separable_conv(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    height, width = vertical.shape[2:]
    across = horizontal.split(1, 1)
    columns = [input[..., i : i + width] for i in range(len(across))]
    output = input.new_zeros(*input.shape[:2], height, width)
    for j, down in enumerate(vertical.split(1, 1)):
        row = torch.zeros_like(output)
        for weights, values in zip(across, columns, strict=True):
            row.addcmul_(weights, values[:, :, j : j + height])
        output.addcmul_(down, row)
    return output


def _centroid(first_moment: Tensor, total: Tensor, taps: int) -> Tensor:
    return torch.where(total.abs() > 0, first_moment / total - (taps - 1) / 2, -2000)


def separable_conv_flow(vertical: Tensor, horizontal: Tensor) -> Tensor:
    taps = vertical.shape[1]
    index = torch.arange(taps, device=vertical.device).view(-1, 1, 1)
    along = [_centroid((k * index).sum(1), k.sum(1), taps) for k in (horizontal, vertical)]
    return torch.stack(along, 1)


def separable_conv_flow_by_matmul(vertical: Tensor, horizontal: Tensor) -> Tensor:
    batch, taps, *frame = vertical.shape
    index = torch.arange(taps, device=vertical.device, dtype=vertical.dtype)
    powers = torch.stack([index, torch.ones_like(index)]).expand(batch, 2, taps)
    moments = [powers.bmm(k.flatten(2)).unbind(1) for k in (horizontal, vertical)]
    return torch.stack([_centroid(first, total, taps) for first, total in moments], 1).unflatten(
        2, frame
    )
