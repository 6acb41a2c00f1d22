"""Attention and convolution that sample their input at learned positions."""

import torch
from torch import Tensor

from encoding_ops.functional._pairs import Pair, as_list


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Multi-scale deformable attention: a weighted sum of bilinear samples of several maps.

    See docs/deformable.md#ms_deform_attn.

    Args:
        value: (B, S, M, D), for M heads of D channels. S runs over the pixels of all levels, each
            row by row.
        spatial_shapes: (L, 2) integers on the device of ``value``: each level's height and width.
        level_start_index: (L) integers on that device: each level's first pixel in S.
        sampling_locations: (B, Q, M, L, P, 2), x and y, with 0 and 1 at a level's outer edges. It
            may be float32 while ``value`` is 16-bit.
        attention_weights: (B, Q, M, L, P), used as given.

    Returns:
        (B, Q, M * D), in the dtype of ``value``.
    """
    output: Tensor = torch.ops.encoding.ms_deform_attn(
        value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    )
    return output


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Deformable convolution, in place of ``torchvision.ops.deform_conv2d``.

    See docs/deformable.md#deform_conv2d.

    Args:
        input: (B, C, H, W).
        offset: (B, G * kH * kW * 2, Ho, Wo), y and x in pixels for each point of the window. The G
            offset groups divide the channels. It may be float32 while ``input`` is 16-bit.
        weight: (O, C / groups, kH, kW).
        bias: (O).
        stride: One integer, or (height, width).
        padding: Likewise.
        dilation: Likewise.
        mask: (B, G * kH * kW, Ho, Wo), a factor for each sample, as in DCNv2.

    Returns:
        (B, O, Ho, Wo), with the dtype and memory format of ``input``.
    """
    output: Tensor = torch.ops.encoding.deform_conv2d(
        input, offset, weight, bias, as_list(stride), as_list(padding), as_list(dilation), mask
    )
    return output
