"""``local_correlation``, which RAFT calls 48 times.

GridSample would interpolate every channel at every offset. Gathering whole pixels and interpolating
their dot products is several times as fast, and needs the memory of one column of each window.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops._onnx.primitives import FURTHEST, indices, node, take, widened


def local_correlation(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> Tensor:
    batch, channels, height, width = fmap1.shape
    side = 2 * radius + 2
    queries = widened(fmap1).permute(0, 2, 3, 1).reshape(-1, channels, 1)
    # Every pixel outside the frame reads this border of zeros.
    keys = F.pad(widened(fmap2).permute(0, 2, 3, 1), [0, 0, 1, 1, 1, 1])
    _, padded_height, padded_width, _ = keys.shape
    keys = keys.reshape(-1, channels)

    positions = coords.to(queries.dtype).permute(0, 2, 3, 1).reshape(-1, 2).T[:, :, None]
    whole = positions.floor()
    first = whole.where(whole.abs() <= FURTHEST, -FURTHEST).long()
    x, y = (first + (indices(side, coords) + (1 - radius))).clamp(min=0).unbind()
    images = indices(batch, coords)[:, None].expand(batch, height * width).reshape(-1, 1)
    rows = (images * padded_height + y.clamp(max=padded_height - 1)) * padded_width
    pixels = x.clamp(max=padded_width - 1).T[:, :, None] + rows

    shape = (queries.size(0), side, 1)
    columns = [node("MatMul", [take(keys, 0, i), queries], keys.dtype, shape) for i in pixels]
    dots = torch.cat(columns, 2)  # (pixels, row, column)
    across, down = (positions - whole)[..., None].unbind()
    dots = dots[:, :, :-1] * (1 - across) + dots[:, :, 1:] * across
    dots = dots[:, :-1] * (1 - down) + dots[:, 1:] * down
    windows = dots.transpose(1, 2).reshape(batch, height, width, (side - 1) ** 2)
    return windows.permute(0, 3, 1, 2)
