"""``model._C``, the extension of faster-rcnn.pytorch's branch for torch 1.0."""

import torch
from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters import encoding_native
from encoding_ops.compat._adapters.checks import check_shape


def nms(dets: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The rows that are kept, ascending."""
    if dets.numel() == 0:
        return torch.empty(0, dtype=torch.long)
    return functional.nms(dets, scores, float(threshold), offset=1.0).sort().values


def roi_align_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, sampling_ratio: int
) -> Tensor:
    return encoding_native.roi_align_forward(
        input, rois, height, width, spatial_scale, sampling_ratio
    )


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    return encoding_native.roi_align_backward(
        rois, grad, batch_size, channels, height, width, pooled_height, pooled_width,
        spatial_scale, sampling_ratio,
    )  # fmt: skip


def roi_pool_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int
) -> tuple[Tensor, Tensor]:
    output, argmax = torch.ops.encoding.roi_pool(
        input, rois, float(spatial_scale), int(height), int(width)
    )
    return output.contiguous(), argmax.contiguous()


def roi_pool_backward(
    grad: Tensor,
    input: Tensor,
    rois: Tensor,
    argmax: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
) -> Tensor:
    expected = [len(rois), int(channels), int(pooled_height), int(pooled_width)]
    check_shape("roi_pool_backward", "grad", grad, expected)
    gradient: Tensor = torch.ops.encoding._roi_pool_backward(
        grad,
        rois,
        argmax,
        input_size=[int(batch_size), int(height), int(width)],
        channels_last=False,
        spatial_scale=float(spatial_scale),
    )
    return gradient
