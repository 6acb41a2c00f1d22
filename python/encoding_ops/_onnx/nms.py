"""Non-maximum suppression, as NonMaxSuppression.

That operator leaves ties and NaN open, and turns an inverted box round. So it is given the boxes in
our order, with their ranks as scores, and an empty box for each one that overlaps nothing.
"""

import torch
from torch import Tensor

from encoding_ops._onnx.primitives import descending, indices, rows_node, take, widened

_NO_LIMIT = 2**31 - 1  # on the boxes kept


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    offset: float = 0.0,
) -> Tensor:
    labels = None if labels is None else labels[None]
    mask, order = torch.ops.encoding.nms_mask(
        boxes[None], scores[None], iou_threshold, labels, offset
    )
    ranked: Tensor = order[0]
    if isinstance(count := boxes.size(0), int) and count == 1:
        return ranked  # nonzero() would promise less than the operator did: up to two
    return take(ranked, 0, mask[0].nonzero()[:, 0])


def nms_mask(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    offset: float = 0.0,
    xywh: bool = False,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    batch, count = scores.shape
    scores = widened(scores)
    order = _order(scores)
    corners = _corners(widened(boxes), offset, xywh)
    corners = corners.gather(1, order[..., None].expand(batch, count, 4))

    # (B, classes, N). A merit of 0 keeps a box out of a class.
    merits = (count - indices(count, scores)).float().expand(batch, 1, count)
    if score_threshold is not None:
        merits = merits.where((scores.gather(1, order) > score_threshold)[:, None], 0)
    if labels is not None:
        labels = labels.long().gather(1, order)
        classes = rows_node("Unique", [labels])
        merits = merits.where(labels[:, None] == classes[:, None], 0)

    settings = [
        order.new_full([1], _NO_LIMIT),
        merits.new_full([1], min(iou_threshold, 1.0)),
        merits.new_zeros([1]),
    ]
    kept = rows_node("NonMaxSuppression", [corners, merits, *settings], [3])  # image, class, rank
    places = kept[:, 0] * count + kept[:, 2]
    marks = order.new_zeros(batch * count).scatter(0, places, torch.ones_like(places))
    return marks.view(batch, count) > 0, order


def _order(scores: Tensor) -> Tensor:
    """The second sort moves NaN ahead of Inf, and keeps the order otherwise."""
    is_nan = scores.isnan()
    order = descending(scores.where(~is_nan, torch.inf))
    return order.gather(1, descending(is_nan.float().gather(1, order)))


def _corners(boxes: Tensor, offset: float, xywh: bool) -> Tensor:
    """In float32, which is all that the operator takes."""
    start, end = boxes[..., :2], boxes[..., 2:]
    start, end = start.float(), ((start + end if xywh else end) + offset).float()
    sides = end - start
    has_length = (sides > 0) & (sides < torch.inf)
    return torch.cat([start, end], 2).where(has_length[..., :1] & has_length[..., 1:], 0)
