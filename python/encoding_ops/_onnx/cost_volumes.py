"""Cost volumes, with one matrix product for each vertical displacement."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops._onnx.bands import Band
from encoding_ops._onnx.primitives import indices, pair, take, widened


def correlation(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Sequence[int] = (1, 1),
    patch_size: Sequence[int] = (1, 1),
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    dilation_patch: Sequence[int] = (1, 1),
) -> Tensor:
    volume = _dot_products(input1, input2, pair(patch_size), pair(dilation_patch))
    settings = map(pair, (kernel_size, stride, padding, dilation))
    for dim, kernel, step, margin, spacing in zip((3, 4), *settings, strict=True):
        if (kernel, step, margin) != (1, 1, 0):
            count = (volume.size(dim) + 2 * margin - spacing * (kernel - 1) - 1) // step + 1
            volume = _window_sums(volume, dim, count, kernel, step, margin, spacing)
    return volume


def flownet_correlation(
    input1: Tensor,
    input2: Tensor,
    pad_size: int,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
) -> Tensor:
    radius, patch = (kernel_size - 1) // 2, 2 * (max_displacement // stride2) + 1
    volume = _dot_products(input1, input2, (patch, patch), (stride2, stride2))
    excess = pad_size - max_displacement
    if (radius, stride1, excess) != (0, 1, 0):
        for dim in (3, 4):
            count = (volume.size(dim) + 2 * (excess - radius) + stride1 - 1) // stride1
            volume = _window_sums(volume, dim, count, 2 * radius + 1, stride1, excess + radius, 1)
    return volume.flatten(1, 2) / (kernel_size**2 * input1.size(1))


def _dot_products(
    first: Tensor, second: Tensor, patch: tuple[int, int], steps: tuple[int, int]
) -> Tensor:
    """The volume (B, patch height, patch width, H, W) of single pixels."""
    height, width = first.shape[2:]
    band = Band(width, patch[1], steps[1])
    margins = [
        side for n in (band.reach, (patch[0] - 1) * steps[0]) for side in (n // 2, n - n // 2)
    ]
    # (B, H, tiles, tile, C) and (B, padded H, tiles, C, tile + reach)
    queries = band.queries(widened(first).permute(0, 2, 3, 1), 2)
    keys = band.keys(F.pad(widened(second), margins).permute(0, 2, 3, 1), 2).transpose(3, 4)
    rows = indices(height, first)
    products = [band.products(queries, take(keys, 1, rows + u * steps[0])) for u in range(patch[0])]
    return band.joined(torch.stack(products, 1).permute(0, 1, 5, 2, 3, 4))


def _window_sums(
    volume: Tensor, dim: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> Tensor:
    """``count`` of them along one axis. The padding may be negative."""
    margin = max(padding, 0)
    padded = F.pad(volume, [0, 0] * (4 - dim) + [margin, margin])
    starts = indices(count, volume) * stride + (margin - padding)
    first, *others = (take(padded, dim, starts + tap * dilation) for tap in range(kernel))
    return sum(others, first)
