"""Rectified convolution."""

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

    See docs/encoding.md#rectify.

    Args:
        output: The convolution's result, bias included, as (N, C, Ho, Wo) or (C, Ho, Wo).
        input_size: The height and width of the convolution's input.
        kernel_size: The convolution's, as (height, width).
        stride: Likewise.
        padding: Likewise.
        dilation: Likewise.
        average: Also divide by the number of taps in a whole window.

    Returns:
        A new tensor with the shape, dtype and memory format of ``output``.
    """
    if not torch.jit.is_scripting() and torch.jit.is_tracing():
        # A traced size is a tensor, which the tracer cannot pass to an operator inside a list.
        sizes = torch.stack([n if isinstance(n, Tensor) else torch.tensor(n) for n in input_size])
        convolution = [list(pair) for pair in (kernel_size, stride, padding, dilation)]
        traced: Tensor = _rectify_by_traced_size(output, sizes, *convolution, average)
        return traced
    rectified: Tensor = torch.ops.encoding.rectify(
        output, input_size, kernel_size, stride, padding, dilation, average
    )
    return rectified


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _rectify_by_traced_size(
    output: Tensor,
    sizes: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    average: bool,
) -> Tensor:
    input_size: list[int] = sizes.tolist()
    return rectify(output, input_size, kernel_size, stride, padding, dilation, average)
