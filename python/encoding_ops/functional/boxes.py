"""Non-maximum suppression and anchor matching. Nothing here is differentiable."""

import torch
from torch import Tensor

from encoding_ops._torch_compat import is_exporting


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    offset: float = 0.0,
) -> Tensor:
    """Non-maximum suppression, as in ``torchvision.ops.nms``.

    On CUDA it waits for the GPU, to learn the size of its result. :func:`nms_mask` does not. See
    docs/detection.md#nms.

    Args:
        boxes: (N, 4), as corners (x1, y1, x2, y2).
        scores: (N). NaN ranks first, and equal scores rank by index.
        iou_threshold: A box is dropped if its IoU with a kept box of a higher rank is above this.
        labels: (N), int32 or int64. Boxes of different labels do not suppress each other.
        offset: Added to each width and height. 1 is the convention of inclusive pixels.

    Returns:
        The indices of the kept boxes, int64, by descending score.
    """
    kept: Tensor = torch.ops.encoding.nms(boxes, scores, iou_threshold, labels, offset)
    return kept


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """:func:`nms` within each class, as in ``torchvision.ops.batched_nms``.

    Args:
        boxes: (N, 4), as corners (x1, y1, x2, y2). An empty tensor of any shape gives an empty
            result.
        scores: (N).
        idxs: (N), the class of each box, in any dtype.
        iou_threshold: A box is dropped if its IoU with a better, kept box of its class is above
            this.

    Returns:
        The indices of the kept boxes of all classes, int64, by descending score.
    """
    return _batched_nms(boxes, scores, idxs, iou_threshold)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    # A graph must not depend on the number of boxes, and the operator takes (0, 4) itself.
    in_graph = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not (in_graph and boxes.dim() == 2) and boxes.numel() == 0:
        return torch.empty(0, dtype=torch.int64, device=boxes.device)
    labels = idxs.to(boxes.device)
    if labels.is_floating_point():
        labels = _as_integers(labels)
    elif labels.dtype != torch.int32:
        labels = labels.long()
    return nms(boxes, scores, iou_threshold, labels)


torch.fx.wrap("_batched_nms")


def _as_integers(labels: Tensor) -> Tensor:
    """Equal ones stay equal."""
    ascending, order = labels.sort()
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
        if is_exporting():  # ONNX has no search
            before = (torch.arange(order.size(0), device=order.device) - 1).clamp(min=0)
            changes = (ascending != ascending[before]) & ~ascending[before].isnan()
            return order.scatter(0, order, changes.long().cumsum(0))
    return torch.searchsorted(ascending, labels.contiguous())


def nms_mask(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    offset: float = 0.0,
    xywh: bool = False,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`nms` of each image of a batch, with results of a fixed shape.

    It never waits for the GPU, so a CUDA graph can capture it. See docs/detection.md#nms_mask.

    Args:
        boxes: (B, N, 4), as corners (x1, y1, x2, y2) unless ``xywh`` is set.
        scores: (B, N).
        iou_threshold: A box is dropped if its IoU with a kept box of a higher rank is above this.
        labels: (B, N), int32 or int64. Boxes of different labels do not suppress each other.
        offset: Added to each width and height. 1 is the convention of inclusive pixels.
        xywh: The rows of ``boxes`` are (left, top, width, height).
        score_threshold: A box whose score is not above it is not kept, and suppresses nothing. Use
            it to pad images that have fewer boxes.

    Returns:
        ``mask``, bool, and ``order``, int64. Both are (B, N) and indexed by rank, so image b keeps
        the boxes ``order[b][mask[b]]``.
    """
    mask, order = torch.ops.encoding.nms_mask(
        boxes, scores, iou_threshold, labels, offset, xywh, score_threshold
    )
    return mask, order


def match_anchors(
    boxes: Tensor, labels: Tensor, offsets: Tensor, anchors: Tensor, iou_threshold: float = 0.5
) -> tuple[Tensor, Tensor]:
    """SSD's training targets for each anchor of each image.

    An anchor takes the box that it overlaps most. Each box then claims the anchor that it overlaps
    most, however little. See docs/detection.md#match_anchors.

    Args:
        boxes: (G, 4), the ground truth of all images, concatenated, as corners (x1, y1, x2, y2).
        labels: (G), int32 or int64.
        offsets: (B + 1), int32 or int64. Image b owns the rows ``offsets[b]:offsets[b + 1]``.
        anchors: (M, 4), as corners in the unit of ``boxes``.
        iou_threshold: An anchor takes a box only if their IoU is above this.

    Returns:
        The matched boxes (B, M, 4) as (centre x, centre y, width, height), in the dtype of
        ``anchors``, and their labels (B, M), int64. An anchor without a match gets its own box, and
        label 0.
    """
    target_boxes, target_labels = torch.ops.encoding.match_anchors(
        boxes, labels, offsets, anchors, iou_threshold
    )
    return target_boxes, target_labels
