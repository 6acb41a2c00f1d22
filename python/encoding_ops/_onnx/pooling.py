"""The poolers of regions.

A runtime refuses a roi whose image does not exist. So a void roi is pooled as a point of the first
image, and its result is replaced.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from encoding_ops._onnx.primitives import FURTHEST, descending, indices, node, take, widened


class _Regions(NamedTuple):
    images: Tensor  # (R), int64
    corners: Tensor  # (R, 4), in pixels of the map
    real: Tensor  # (R), whether each is not void

    def masked(self, pooled: Tensor, void: int = 0) -> Tensor:
        return pooled.where(self.real[:, None, None, None], void)


def _regions(input: Tensor, rois: Tensor, scale: float, needs_area: bool = False) -> _Regions:
    images, corners = rois[:, 0], rois[:, 1:] * scale
    x1, y1, x2, y2 = corners.unbind(1)
    real = (images >= 0) & (images < input.size(0))
    for coordinate in (x1, y1, x2, y2):
        real = real & (coordinate.abs() <= FURTHEST)
    if needs_area:
        real = real & (x2 > x1) & (y2 > y1)
    return _Regions(images.where(real, 0).long(), corners.where(real[:, None], 0), real)


def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    input = widened(input)
    # An inverted roi would have a negative number of samples.
    needs_area = aligned and sampling_ratio <= 0
    regions = _regions(input, rois.to(input.dtype), spatial_scale, needs_area)
    pooled = node(
        "RoiAlign",
        [input, regions.corners, regions.images],
        input.dtype,
        (rois.size(0), input.size(1), pooled_height, pooled_width),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=int(pooled_height),
        output_width=int(pooled_width),
        sampling_ratio=max(sampling_ratio, 0),
    )
    return regions.masked(pooled)


def multiscale_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    spatial_scales: Sequence[float],
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:
    """Each level pools only its own rois. One Gather then puts all of them back in order."""
    settings = (pooled_height, pooled_width, sampling_ratio, aligned)
    if len(features) == 1:
        return roi_align(features[0], rois, spatial_scales[0], *settings)
    finest = widened(features[0])
    rois = rois.to(finest.dtype)
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    # Each doubling of a roi's side moves it on by one map, whatever that map's scale.
    first, last = (-round(math.log2(spatial_scales[end])) for end in (0, -1))
    octaves = range(first + 1, min(last + 1, first + len(features)))
    sides = [canonical_scale * 2 ** (octave - canonical_level - 1e-6) for octave in octaves]
    # An area that is negative or NaN reaches no level, and reads the row of zeros.
    reaches = [area >= least * least for least in (0.0, *sides)]
    pieces = [finest.new_zeros(1, finest.size(1), pooled_height, pooled_width)]
    rows, taken = torch.zeros_like(area, dtype=torch.int64), 0
    for level, reached in enumerate(reaches):
        own = reached & ~reaches[level + 1] if level < len(sides) else reached
        chosen = take(rois, 0, own.nonzero()[:, 0])
        pieces.append(roi_align(features[level], chosen, spatial_scales[level], *settings))
        rows = torch.where(own, own.long().cumsum(0) + taken, rows)
        taken = taken + chosen.size(0)
    return take(torch.cat(pieces), 0, rows)


def roi_sample(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> Tensor:
    """It extrapolates past the last pixel, which neither RoiAlign nor GridSample does."""
    input = widened(input)
    height, width = input.shape[2:]
    regions = _regions(input, rois.to(input.dtype), spatial_scale)
    x1, y1, x2, y2 = regions.corners[:, :, None, None, None].unbind(1)
    top, down, in_rows = _lattice(y1, y2, indices(pooled_height, rois)[:, None, None], height)
    left, across, in_columns = _lattice(x1, x2, indices(pooled_width, rois)[:, None], width)
    pixels = input.permute(0, 2, 3, 1).flatten(0, 2)
    first = ((regions.images[:, None, None, None] * height + top) * width + left).squeeze(3)
    upper, lower = (
        take(pixels, 0, row) * (1 - across) + take(pixels, 0, row + 1) * across
        for row in (first, first + width)
    )
    counts = in_rows & in_columns & regions.real[:, None, None, None]
    return (upper * (1 - down) + lower * down).where(counts, 0).permute(0, 3, 1, 2)


def _lattice(start: Tensor, end: Tensor, steps: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: each point's first pixel, the weight of the next, and whether it counts."""
    position = start + steps * ((end - start + 1).clamp(min=0) / (steps.size(0) - 1))
    pixel = position.floor().long().clamp(min=0).clamp(max=size - 2)
    return pixel, position - pixel, (position >= 0) & (position < size)


def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    """MaxRoiPool has no argmax, so that comes from pooling the ranks of each plane's pixels.

    The sort is dead code in a model that does not use the argmax.
    """
    lowest = _lowest(input)
    input = widened(input)
    batch, channels, height, width = input.shape
    regions = _regions(input, rois.float(), spatial_scale)
    boxes = torch.cat([regions.images[:, None].float(), regions.corners], 1)

    def pooled(values: Tensor) -> Tensor:
        shape = (rois.size(0), channels, pooled_height, pooled_width)
        bins = [int(pooled_height), int(pooled_width)]
        return node("MaxRoiPool", [values, boxes], torch.float32, shape, pooled_shape=bins)

    values = input.where(input > lowest, lowest)  # a NaN never wins
    order = descending(values.flatten(2))
    pixels = height * width
    merits = (pixels - indices(pixels, input)).float().expand(batch, channels, pixels)
    best = pooled(torch.zeros_like(merits).scatter(2, order, merits).view(input.shape)).long()
    planes = (regions.images[:, None] * channels + indices(channels, input))[
        ..., None, None
    ] * pixels
    filled = best > 0
    winners = take(order.flatten(), 0, planes + (pixels - best).where(filled, 0))
    maxima = take(values.flatten(), 0, planes + winners).where(filled, 0)
    argmax = regions.masked(winners.where(filled & (maxima > lowest), -1), -1)
    # The geometry is float32, and MaxRoiPool would have it in the dtype of the values.
    return regions.masked(maxima if input.dtype == torch.float64 else pooled(values)), argmax


def _lowest(like: Tensor) -> Tensor:
    info = torch.finfo(like.dtype)
    if like.dtype != torch.float64:
        return like.new_full((), info.min, dtype=torch.float32)
    two = like.new_full((), 2)  # the exporter writes each number in float32
    return (info.eps - two) * two**1023
