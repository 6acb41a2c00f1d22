"""FlowNet2's warp, and the norm of its error."""

import torch
from torch import Tensor


def resample2d(input: Tensor, flow: Tensor, kernel_size: int = 1, bilinear: bool = True) -> Tensor:
    """Warps backwards: reads ``input`` at each pixel's position plus its flow.

    The border is replicated. See docs/correlation.md#resample2d.

    Args:
        input: (B, C, H, W).
        flow: (B, 2, H, W) of any floating dtype, x and y in pixels.
        kernel_size: Each bilinear tap sums a box of this side, which extends right and down.
        bilinear: If false, take the nearest pixel. Halves round up.

    Returns:
        The warped image, with the shape, dtype and memory format of ``input``.
    """
    warped: Tensor = torch.ops.encoding.resample2d(input, flow, kernel_size, bilinear)
    return warped


def channelnorm(input: Tensor, norm_deg: int = 2) -> Tensor:
    """The norm over each pixel's channels.

    See docs/correlation.md#channelnorm.

    Args:
        input: (B, C, H, W).
        norm_deg: The p of the p-norm, at least 1.

    Returns:
        (B, 1, H, W). Where the norm is zero, so is its gradient.
    """
    norms: Tensor = torch.ops.encoding.channelnorm(input, norm_deg)
    return norms
