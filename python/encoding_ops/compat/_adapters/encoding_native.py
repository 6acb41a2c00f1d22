"""The detection functions of ``encoding.cpu`` and ``encoding.gpu``."""

import torch
from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import check_shape
from encoding_ops.compat._adapters.roi_align_gradient import roi_align_gradient


def non_max_suppression(boxes: Tensor, scores: Tensor, threshold: float) -> list[Tensor]:
    """Of boxes (B, N, 4) as (left, top, width, height): which ranks are kept, and their boxes."""
    mask, order = functional.nms_mask(boxes, scores, float(threshold), xywh=True)
    return [mask.to(torch.uint8), order]


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    size = int(pooled_height), int(pooled_width)
    return functional.roi_align(
        input, rois, size, float(spatial_scale), int(sampling_ratio)
    ).contiguous()


def roi_align_backward(
    rois: Tensor,
    grad_output: Tensor,
    b_size: int,
    channels: int,
    height: int,
    width: int,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    expected = [len(rois), int(channels), int(pooled_height), int(pooled_width)]
    check_shape("roi_align_backward", "grad_output", grad_output, expected)
    shape = int(b_size), int(channels), int(height), int(width)
    return roi_align_gradient(
        grad_output, rois, shape, float(spatial_scale), int(sampling_ratio), aligned=False
    )


def box_encoder(
    N_img: int,
    bbox_input: Tensor,
    bbox_offsets: Tensor,
    labels_input: Tensor,
    dbox: Tensor,
    criteria: float,
) -> list[Tensor]:
    check_shape("box_encoder", "bbox_offsets", bbox_offsets, [int(N_img) + 1])
    targets = functional.match_anchors(
        bbox_input, labels_input, bbox_offsets, dbox, float(criteria)
    )
    return [target.flatten(0, 1) for target in targets]


def random_horiz_flip(
    img: Tensor, bboxes: Tensor, bbox_offsets: Tensor, p: float, nhwc: bool
) -> list[Tensor]:
    """Mirrors each image with probability **1 − p**, and its boxes in place."""
    check_shape("random_horiz_flip", "img", img, [-1, -1, -1, -1])
    check_shape("random_horiz_flip", "bboxes", bboxes, [-1, 4])
    check_shape("random_horiz_flip", "bbox_offsets", bbox_offsets, [len(img) + 1])

    flips = torch.rand(len(img), device=img.device) >= p
    images = torch.where(flips[:, None, None, None], img.flip(2 if nhwc else 3), img)

    rows = torch.arange(len(bboxes), device=bboxes.device)[:, None]
    owners = (bbox_offsets[:-1] <= rows) & (rows < bbox_offsets[1:])
    flipped_rows = (owners & flips).any(1, keepdim=True)
    xs = bboxes[:, ::2]
    xs.copy_(torch.where(flipped_rows, 1 - xs.flip(1), xs))
    return [images.contiguous(), bboxes]
