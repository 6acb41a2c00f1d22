"""The RoIAlign of ``mmcv._ext``, which takes the mean or the maximum of each bin's samples."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import check_shape, fill
from encoding_ops.compat._adapters.roi_align_gradient import roi_align_gradient

_MAX, _AVERAGE = 0, 1
# mmcv keeps the argmax in the input's dtype, and bfloat16 counts exactly up to here.
_MAX_SAMPLES = 256


@torch.no_grad()
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """The argmax is a sample's row and column within its bin. Only backward reads it."""
    caller, size = "roi_align_forward", (int(aligned_height), int(aligned_width))
    options = float(spatial_scale), int(sampling_ratio), bool(aligned)
    if _is_average(caller, pool_mode):
        fill(caller, output=(output, functional.roi_align(input, rois, size, *options)))
        return
    check_shape(caller, "input", input, [-1, -1, -1, -1])
    best = input.new_zeros(len(rois), input.size(1), *size)
    rows, columns = torch.full_like(best, -1), torch.full_like(best, -1)
    for row, column, shifted in _samples(caller, rois, input.dtype, size, *options):
        values = functional.roi_align(input, shifted, size, 1.0, 1, True).to(best.dtype)
        wins = ((values > best) | (rows < 0)) & (shifted[:, 0] >= 0).view(-1, 1, 1, 1)
        best = torch.where(wins, values, best)
        rows.masked_fill_(wins, row)
        columns.masked_fill_(wins, column)
    fill(caller, output=(output, best), argmax_y=(argmax_y, rows), argmax_x=(argmax_x, columns))


@torch.no_grad()
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    caller, size = "roi_align_backward", (int(aligned_height), int(aligned_width))
    options = float(spatial_scale), int(sampling_ratio), bool(aligned)
    check_shape(caller, "grad_input", grad_input, [-1, -1, -1, -1])
    check_shape(caller, "grad_output", grad_output, [len(rois), grad_input.size(1), *size])
    if _is_average(caller, pool_mode):
        grad_input.copy_(roi_align_gradient(grad_output, rois, grad_input.shape, *options))
        return
    check_shape(caller, "argmax_y", argmax_y, list(grad_output.shape))
    check_shape(caller, "argmax_x", argmax_x, list(grad_output.shape))
    wide = grad_output.to(torch.promote_types(grad_output.dtype, torch.float32))
    total = wide.new_zeros(grad_input.shape)
    for row, column, shifted in _samples(caller, rois, wide.dtype, size, *options):
        share = wide.where((argmax_y == row) & (argmax_x == column), 0)
        total += roi_align_gradient(share, shifted, total.shape, 1.0, 1, True)
    grad_input.copy_(total)


def _is_average(caller: str, pool_mode: int) -> bool:
    if pool_mode not in (_MAX, _AVERAGE):
        raise ValueError(f"{caller}: expected pool_mode to be 0 (max) or 1 (avg), got {pool_mode}")
    return pool_mode == _AVERAGE


def _samples(
    caller: str,
    rois: Tensor,
    dtype: torch.dtype,
    size: tuple[int, int],
    scale: float,
    ratio: int,
    aligned: bool,
) -> Iterator[tuple[int, int, Tensor]]:
    """Each sample's row and column in a bin, and aligned rois whose bins are centred on it.

    A roi with fewer samples gets the image -1, which our operator skips.
    """
    check_shape(caller, "rois", rois, [-1, 5])
    if not 0 < scale < torch.inf:
        raise RuntimeError(f"{caller}: expected a positive, finite spatial_scale, got {scale}")
    if len(rois) == 0:
        return
    rois = rois.to(torch.promote_types(dtype, torch.float32))
    images, starts = rois[:, :1], rois[:, 1:3] * scale
    extents = rois[:, 3:] * scale - starts
    if not aligned:
        starts, extents = starts + 0.5, extents.clamp(min=1)
    bins = extents / _pair_like(rois, size[1], size[0])
    if ratio > 0:
        counts, columns, rows = torch.full_like(bins, ratio), ratio, ratio
    else:
        counts = bins.ceil().nan_to_num(0, 0, 0)
        columns, rows = map(int, counts.amax(0).tolist())  # the one wait for the device
    if max(rows, columns) > _MAX_SAMPLES:
        raise RuntimeError(
            f"{caller}: expected at most {_MAX_SAMPLES} samples along a bin with pool_mode='max', "
            f"got {max(rows, columns)}. Set a smaller, positive sampling_ratio."
        )
    for row, column in itertools.product(range(rows), range(columns)):
        index = _pair_like(rois, column, row)
        corners = starts + ((index + 0.5) / counts - 0.5) * bins
        has_it = (index < counts).all(1, keepdim=True)
        yield row, column, torch.cat([images.where(has_it, -1), corners, corners + extents], 1)


def _pair_like(like: Tensor, x: int, y: int) -> Tensor:
    """Made on the device, since a copy from the host would wait for it."""
    return torch.stack([like.new_full((), x), like.new_full((), y)])
