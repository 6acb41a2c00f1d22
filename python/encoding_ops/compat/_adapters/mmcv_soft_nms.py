"""The Soft-NMS of ``mmcv._ext``, from stock operators."""

import torch
from torch import Tensor

from encoding_ops.compat._adapters.checks import check_shape

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


@torch.no_grad()
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The indices that are kept, best first. ``dets`` gets their boxes and lowered scores.

    Each step depends on the last and waits for the device. mmcv passes CPU tensors.
    """
    check_shape("softnms", "boxes", boxes, [-1, 4])
    check_shape("softnms", "scores", scores, [len(boxes)])
    check_shape("softnms", "dets", dets, [len(boxes), 5])
    if method not in (_NAIVE, _LINEAR, _GAUSSIAN):
        raise ValueError(f"softnms: expected method to be 0, 1 or 2, got {method}")
    if method == _GAUSSIAN and not sigma > 0:
        raise ValueError(f"softnms: expected sigma to be positive, got {sigma}")
    wide = torch.promote_types(boxes.dtype, torch.float32)
    corners, left = boxes.to(wide).T.contiguous(), scores.to(wide, copy=True)
    areas = (corners[2:] - corners[:2] + offset).prod(0)
    indices = torch.arange(len(boxes), device=boxes.device)
    kept, kept_scores = torch.empty_like(indices), torch.empty_like(left)
    count = 0
    while len(indices):
        best = int(left.argmax())
        kept[count], kept_scores[count] = indices[best], left[best]
        count += 1
        box = corners[:, best, None]
        sides = corners[2:].minimum(box[2:]) - corners[:2].maximum(box[:2]) + offset
        shared = sides.clamp_(min=0).prod(0)
        # Two empty boxes do not overlap.
        overlaps = (shared / (areas[best] + areas - shared)).nan_to_num_(0)
        if method == _GAUSSIAN:
            left *= torch.exp(overlaps.square() / -sigma)
        else:
            left *= torch.where(overlaps < iou_threshold, 1, (1 - overlaps) * (method == _LINEAR))
        stays = left >= min_score
        stays[best] = False
        rest = stays.nonzero()[:, 0]
        corners = corners.index_select(1, rest)
        areas, left, indices = (tensor.index_select(0, rest) for tensor in (areas, left, indices))
    dets[:count, :4], dets[:count, 4] = boxes[kept[:count]], kept_scores[:count]
    return kept[:count]
