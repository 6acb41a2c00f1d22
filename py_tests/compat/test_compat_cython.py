"""The Cython modules of Detectron.pytorch and faster-rcnn.pytorch."""

import math

import numpy as np
import pytest


def area(box):
    return max(box[2] - box[0] + 1, 0) * max(box[3] - box[1] + 1, 0)


def shared_area(a, b):
    return area([*np.maximum(a[:2], b[:2]), *np.minimum(a[2:4], b[2:4])])


def iou(a, b):
    shared = shared_area(a, b)
    return shared / (area(a) + area(b) - shared)


def whole_pixels(seed, count=60):
    """Small boxes with few scores, so that overlaps meet the threshold and scores tie."""
    random = np.random.default_rng(seed)
    corners, sides = random.integers(0, 6, (2, count, 2))
    scores = random.integers(1, 9, (count, 1)) / 8
    return np.hstack([corners, corners + sides, scores]).astype(np.float32)


@pytest.mark.parametrize("threshold", [0.0, 0.25, 0.3, 0.5, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_nms_drops_at_the_threshold_and_ranks_as_numpy_does(old, seed, threshold):
    dets, kept = whole_pixels(seed), []
    for row in dets[:, 4].argsort()[::-1]:
        if all(iou(dets[row], dets[other]) < np.float32(threshold) for other in kept):
            kept.append(row)
    got = old("utils.cython_nms").nms(dets, threshold)
    assert (got.tolist(), got.dtype) == (sorted(kept), np.int64)


@pytest.mark.parametrize(
    ("method", "weight"),
    [
        (0, lambda overlap: float(overlap <= 0.31)),
        (1, lambda overlap: 1 - overlap if overlap > 0.31 else 1),
        (2, lambda overlap: math.exp(-(overlap**2) / 0.4)),
    ],
    ids=["hard", "linear", "gaussian"],
)
def test_soft_nms(old, method, weight):
    dets = whole_pixels(0)
    dets[:, 4] = np.random.default_rng(0).uniform(0.1, 1, len(dets))
    untouched, scores, expected = dets.copy(), dict(enumerate(dets[:, 4])), {}
    while scores:
        best = max(scores, key=scores.get)
        expected[best] = scores.pop(best)
        lowered = {row: score * weight(iou(dets[row], dets[best])) for row, score in scores.items()}
        scores = {row: score for row, score in lowered.items() if score >= 0.05}
    rows, kept = old("utils.cython_nms").soft_nms(dets, 0.4, 0.31, 0.05, np.uint8(method))
    assert kept.tolist() == list(expected)
    np.testing.assert_array_equal(rows[:, :4], dets[kept, :4])
    np.testing.assert_allclose(rows[:, 4], list(expected.values()), rtol=1e-5)
    np.testing.assert_array_equal(dets, untouched)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overlaps(old, dtype):
    module = old("utils.cython_bbox")
    boxes, queries = whole_pixels(0, 9).astype(dtype), whole_pixels(1, 7)[:, :4].astype(dtype)
    overlaps = module.bbox_overlaps(boxes, queries)
    assert overlaps.dtype == dtype
    np.testing.assert_allclose(overlaps, [[iou(a, b) for b in queries] for a in boxes], rtol=1e-6)
    covered = [[shared_area(a, b) / area(b) for b in queries] for a in boxes]
    np.testing.assert_allclose(module.bbox_intersections(boxes, queries), covered, rtol=1e-6)


def test_empty_and_bad_boxes(old):
    nms, bbox = old("utils.cython_nms"), old("utils.cython_bbox")
    dets, flat = whole_pixels(0), np.float32([[3, 3, 2, 2]])
    assert nms.nms(dets[:0], 0.5).shape == nms.soft_nms(dets[:0])[1].shape == (0,)
    assert bbox.bbox_overlaps(dets[:0], dets).shape == (0, 60)
    assert bbox.bbox_overlaps(flat, flat).tolist() == [[0]]
    with pytest.raises(RuntimeError, match=r"expected dets to be of shape \[\*, 5\], got \[1, 4\]"):
        nms.nms(flat, 0.5)
    with pytest.raises(ValueError, match=r"expected query_boxes to be .*, got int64 of shape"):
        bbox.bbox_overlaps(dets, dets.astype(np.int64))
