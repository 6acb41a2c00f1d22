"""Bilinear sampling, as GridSample.

ONNX leaves it open what a position that is huge or not finite reads, so it is never given one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops._onnx.primitives import FURTHEST, indices, widened


def resample2d(input: Tensor, flow: Tensor, kernel_size: int = 1, bilinear: bool = True) -> Tensor:
    if kernel_size != 1 or not bilinear:  # GridSample rounds halves to even
        output: Tensor = torch.ops.encoding_aten.resample2d(input, flow, kernel_size, bilinear)
        return output
    image = widened(input)
    x, y = _landing(flow.to(image.dtype))
    finite = (x.abs() < torch.inf) & (y.abs() < torch.inf)
    return _within_frame(image, x, y, finite).where(finite[:, None], torch.nan)


def flow_warp(input: Tensor, flow: Tensor) -> Tensor:
    x, y = _landing(widened(flow))
    inside = (x >= 0) & (x < input.size(3)) & (y >= 0) & (y < input.size(2))
    return _within_frame(widened(input), x, y, inside).where(inside[:, None], 0)


def roi_crop(input: Tensor, grid: Tensor) -> Tensor:
    image = widened(input)
    batch, channels, height, width = image.shape
    count, rows, columns, _ = grid.shape
    y, x = grid.to(image.dtype).unbind(3)
    near = ((y + 1) * (height - 1)).abs() <= 2 * FURTHEST
    near = near & (((x + 1) * (width - 1)).abs() <= 2 * FURTHEST)
    points = torch.stack([x, y], 3).where(near[..., None], 0)
    # Each image's grids become the rows of one.
    points = points.reshape(batch, -1, rows * columns, 2)
    crops = F.grid_sample(image, points, padding_mode="zeros", align_corners=True)
    return crops.transpose(1, 2).reshape(count, channels, rows, columns).where(near[:, None], 0)


def _landing(flow: Tensor) -> tuple[Tensor, Tensor]:
    height, width = flow.shape[2:]
    return flow[:, 0] + indices(width, flow), flow[:, 1] + indices(height, flow)[:, None]


def _within_frame(image: Tensor, x: Tensor, y: Tensor, usable: Tensor) -> Tensor:
    """Samples at the positions, in pixels, clamped to the frame."""

    def normalized(position: Tensor, size: int) -> Tensor:
        last = position.new_full((), size - 1).clamp(min=1)
        return (position.where(usable, 0) / last * 2 - 1).clamp(-1, 1)

    points = torch.stack([normalized(x, image.size(3)), normalized(y, image.size(2))], 3)
    return F.grid_sample(image, points, padding_mode="border", align_corners=True)
