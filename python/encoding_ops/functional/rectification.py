"""Rectified convolution. docs/encoding.md defines the arithmetic."""

import torch
from torch import Tensor


def rectify(
    output: Tensor,
    input_size: list[int],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    average: bool = False,
) -> Tensor:
    """Scales up a 2-D convolution's result where some of its taps fell on zero padding.

    Args:
        output: The convolution's result, (N, C, Ho, Wo) or (C, Ho, Wo). It is not changed.
        input_size: The height and width of the convolution's input.
        kernel_size, stride, padding, dilation: The convolution's own, as (height, width).
        average: Also divide by the number of taps in a whole window.
    """
    rectified: Tensor = torch.ops.encoding.rectify(
        output, input_size, kernel_size, stride, padding, dilation, average
    )
    return rectified
