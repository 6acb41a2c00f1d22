"""Pixel positions and optical flow, as (B, 2, H, W) with x in channel 0."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pixel_grid(batch: int, height: int, width: int, device: torch.device | str) -> Tensor:
    rows, columns = (torch.arange(size, device=device).float() for size in (height, width))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy")).repeat(batch, 1, 1, 1)


def smooth_flow(grid: Tensor, deviation: float, spacing: int) -> Tensor:
    """Normal values, drawn every `spacing` pixels and interpolated."""
    batch, _, height, width = grid.shape
    knots = torch.randn(batch, 2, height // spacing + 1, width // spacing + 1, device=grid.device)
    return F.interpolate(deviation * knots, (height, width), mode="bilinear", align_corners=True)


def between_pixels(flow: Tensor) -> Tensor:
    """Gradients jump at whole pixels, where rounding would decide a check."""
    return ((64 * flow).floor() + 0.5) / 64
