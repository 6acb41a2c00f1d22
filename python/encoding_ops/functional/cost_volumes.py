"""Cost volumes between two feature maps."""

import torch
from torch import Tensor

from encoding_ops.functional._pairs import Pair, as_list


def correlation(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Pair = 1,
    patch_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    dilation_patch: Pair = 1,
) -> Tensor:
    """Dot products over the channels, between ``input1`` and displaced copies of ``input2``.

    Each setting is one integer, or (height, width). The maps count as zero outside their frames.
    See docs/correlation.md#correlation.

    Args:
        input1: (B, C, H, W).
        input2: The same shape and dtype.
        kernel_size: The window over which the products are summed.
        patch_size: The number of displacements, which are centred on zero.
        stride: The step between windows.
        padding: The zeros added on each side, as in a convolution.
        dilation: The step between the taps of a window.
        dilation_patch: The step between displacements.

    Returns:
        (B, patch height, patch width, Ho, Wo), contiguous and not normalized.
    """
    volume: Tensor = torch.ops.encoding.correlation(
        input1,
        input2,
        as_list(kernel_size),
        as_list(patch_size),
        as_list(stride),
        as_list(padding),
        as_list(dilation),
        as_list(dilation_patch),
    )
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
    """:func:`correlation` in the terms of FlowNet and PWC-Net, divided by ``kernel_size² * C``.

    See docs/correlation.md#flownet_correlation.

    Args:
        input1: (B, C, H, W).
        input2: The same shape and dtype.
        pad_size: The zeros added on each side. With a kernel of 1, a padding of
            ``max_displacement`` keeps the size of the maps.
        kernel_size: The side of the window over which the products are summed.
        max_displacement: The furthest displacement along each axis.
        stride1: The step between windows.
        stride2: The step between displacements.

    Returns:
        (B, D², Ho, Wo), contiguous, where D is ``2 * (max_displacement // stride2) + 1``. The
        vertical displacement is the slow index.
    """
    volume: Tensor = torch.ops.encoding.flownet_correlation(
        input1, input2, pad_size, kernel_size, max_displacement, stride1, stride2
    )
    return volume


def local_correlation(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> Tensor:
    """RAFT's lookup: dot products of each pixel of ``fmap1`` with a window of ``fmap2``.

    See docs/correlation.md#local_correlation.

    Args:
        fmap1: (B, C, H, W).
        fmap2: (B, C, H2, W2), in the same dtype. It is interpolated bilinearly, and counts as zero
            outside its frame.
        coords: (B, 2, H, W) of any floating dtype. It holds the centre of each pixel's window, as x
            and y in the pixels of ``fmap2``.
        radius: The furthest offset from that centre along each axis.

    Returns:
        (B, D², H, W), contiguous and not normalized, where D is ``2 * radius + 1``. The horizontal
        offset is the slow index, as in RAFT.
    """
    windows: Tensor = torch.ops.encoding.local_correlation(fmap1, fmap2, coords, radius)
    return windows
