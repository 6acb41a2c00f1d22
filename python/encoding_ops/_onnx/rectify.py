"""Rectification, as a product with one factor for each position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from encoding_ops._onnx.primitives import indices, pair, widened


def rectify(
    output: Tensor,
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    average: bool = False,
) -> Tensor:
    settings = map(pair, (input_size, kernel_size, stride, padding, dilation))
    positions = [indices(count, output) for count in output.shape[-2:]]
    (whole_rows, rows), (whole_columns, columns) = map(_taps, positions, *settings)
    x = widened(output)
    counted = (rows[:, None] * columns).to(x.dtype)
    return x * (x.new_full((), 1 if average else whole_rows * whole_columns) / counted)


def rectify_in_place(output: Tensor, *convolution: Any) -> None:  # noqa: ANN401
    output.copy_(torch.ops.encoding.rectify(output, *convolution))


def _taps(
    positions: Tensor, size: int, kernel: int, stride: int, padding: int, dilation: int
) -> tuple[int, Tensor]:
    """Along one axis: the taps of a whole window, and those counted at each position."""
    extent = kernel + 2 * (dilation - 1)
    starts = positions * stride - padding
    overhang = (starts + extent - size).clamp(min=0) + (-starts).clamp(min=0)
    inside = (extent - overhang).clamp(min=1)
    counted = torch.div(inside + (dilation - 1), dilation, rounding_mode="floor")
    return (extent + dilation - 1) // dilation, counted
