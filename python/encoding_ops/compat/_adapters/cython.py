"""The Cython modules of Detectron.pytorch and faster-rcnn.pytorch.

They take and return NumPy arrays. A box is (x1, y1, x2, y2) in inclusive pixels.
"""

# ruff: noqa: ANN401 (NumPy is imported only by those who call these)

from typing import Any

import torch

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import check_shape

_LINEAR, _GAUSSIAN = 1, 2  # any other method drops a box outright
_BLOCK = 1 << 16  # pairs of boxes


def nms(dets: Any, thresh: float) -> Any:
    """The rows that are kept, ascending. A box goes at an IoU of ``thresh`` or above."""
    rows = torch.from_numpy(dets.astype("float32"))
    check_shape("cython_nms.nms", "dets", rows, [-1, 5])
    # NumPy's order among equal scores decides which of them is kept.
    order = torch.from_numpy(dets[:, 4].argsort()[::-1].copy())
    if thresh <= 0:  # even boxes that do not meet
        return order[:1].numpy()
    just_below = torch.tensor(float(thresh)).nextafter(torch.tensor(-torch.inf)).item()
    kept = functional.nms(rows[order, :4], rows.new_zeros(len(rows)), just_below, offset=1.0)
    return order[kept].sort().values.numpy()


def soft_nms(
    boxes_in: Any, sigma: float = 0.5, Nt: float = 0.3, threshold: float = 0.001, method: int = 0
) -> tuple[Any, Any]:
    """The rows that are kept, with their lowered scores and best first, and their indices."""
    import numpy as np

    check_shape("cython_nms.soft_nms", "boxes_in", boxes_in, [-1, 5])
    rows, indices = boxes_in.astype("float32"), np.arange(len(boxes_in))
    done, end = 0, len(rows)
    while done < end:
        swap = [done, done + rows[done:end, 4].argmax()]
        rows[swap], indices[swap] = rows[swap[::-1]], indices[swap[::-1]]
        done += 1
        overlaps = bbox_overlaps(rows[done:end], rows[done - 1 : done])[:, 0]
        if method == _GAUSSIAN:
            weights = np.exp(-overlaps * overlaps / sigma)
        else:
            weights = np.where(overlaps > Nt, 1 - overlaps if method == _LINEAR else 0, 1)
        rows[done:end, 4] *= weights
        stays = (overlaps == 0) | (rows[done:end, 4] >= threshold)
        # The last rows fill the gaps, which settles the order among equal scores.
        count = stays.sum()
        gaps = done + np.flatnonzero(~stays[:count])
        fillers = done + count + np.flatnonzero(stays[count:])[::-1]
        rows[gaps], indices[gaps] = rows[fillers], indices[fillers]
        end = done + count
    return rows[:end], indices[:end]


def bbox_overlaps(boxes: Any, query_boxes: Any) -> Any:
    """The IoU of each of N boxes with each of K query boxes, (N, K)."""
    return _shares("bbox_overlaps", boxes, query_boxes, of_union=True)


def bbox_intersections(boxes: Any, query_boxes: Any) -> Any:
    """The share of each of K query boxes that each of N boxes covers, (N, K)."""
    return _shares("bbox_intersections", boxes, query_boxes, of_union=False)


def _shares(caller: str, boxes: Any, query_boxes: Any, of_union: bool) -> Any:
    import numpy as np

    for name, array in (("boxes", boxes), ("query_boxes", query_boxes)):
        if array.ndim != 2 or array.shape[1] < 4 or array.dtype.kind != "f":
            raise ValueError(
                f"{caller}: expected {name} to be a floating array of 4 or more columns, got "
                f"{array.dtype} of shape {array.shape}"
            )
    shares = np.empty((len(boxes), len(query_boxes)), np.result_type(boxes, query_boxes))
    queries = query_boxes.T[:4, :, None]
    # Blocks that fit in the cache, with the boxes innermost: anchors far outnumber the objects.
    step = max(_BLOCK // max(len(query_boxes), 1), 1)
    for start in range(0, len(boxes), step):
        block = np.ascontiguousarray(boxes[start : start + step, :4].T)
        sides = np.minimum(block[2:, None], queries[2:])
        sides -= np.maximum(block[:2, None], queries[:2])
        sides += 1
        np.maximum(sides, 0, out=sides)
        shared = sides[0] * sides[1]
        whole = _areas(block) + _areas(queries) - shared if of_union else _areas(queries)
        # Boxes that do not meet give 0, even if they are empty.
        shared /= np.maximum(whole, np.finfo(shares.dtype).tiny)
        shares[start : start + step] = shared.T
    return shares


def _areas(corners: Any) -> Any:
    return (corners[2] - corners[0] + 1) * (corners[3] - corners[1] + 1)
