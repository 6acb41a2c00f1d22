"""Cost volumes between two feature maps. docs/correlation.md defines the arithmetic.

The maps are (B, C, H, W), share a dtype and may have any strides. They count as zero outside their
frames. Results are contiguous.
"""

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

    Each setting is one integer, or (height, width).

    Args:
        kernel_size, stride, padding, dilation: The windows over which the products are summed, as
            in a convolution.
        patch_size: The number of displacements, which are centred on zero.
        dilation_patch: The step between displacements.

    Returns:
        (B, patch height, patch width, Ho, Wo), not normalized.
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

    Args:
        pad_size: Equal to ``max_displacement``, it keeps the size of the maps for a kernel of 1.
        kernel_size: The side of the windows over which the products are summed.
        max_displacement: The furthest displacement along each axis.
        stride1: The step between windows.
        stride2: The step between displacements.

    Returns:
        (B, D², Ho, Wo), where D is ``2 * (max_displacement // stride2) + 1``. The vertical
        displacement is the slow index.
    """
    volume: Tensor = torch.ops.encoding.flownet_correlation(
        input1, input2, pad_size, kernel_size, max_displacement, stride1, stride2
    )
    return volume


def local_correlation(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> Tensor:
    """Dot products of each pixel of ``fmap1`` with ``fmap2``, sampled around its own position.

    Args:
        fmap1: (B, C, H, W).
        fmap2: (B, C, H2, W2), which is interpolated bilinearly.
        coords: (B, 2, H, W) of any floating dtype: x and y in the pixels of ``fmap2``.
        radius: The furthest offset from that position along each axis.

    Returns:
        (B, D², H, W), not normalized, where D is ``2 * radius + 1``. The horizontal offset is the
        slow index, as in RAFT.
    """
    windows: Tensor = torch.ops.encoding.local_correlation(fmap1, fmap2, coords, radius)
    return windows
