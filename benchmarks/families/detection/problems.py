"""Random problems for the detection family."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torchvision.ops
from torch import Tensor

from encoding_ops import functional
from families.detection import bench_nms
from families.detection.bench_match_anchors import ground_truth
from families.detection.boxes import Frame, clipped, distinct_scores, jittered, random_boxes
from families.detection.poolers import (
    IMAGES,
    Align,
    CornerSample,
    Crop,
    MaxPool,
    MultiScaleAlign,
    Pooling,
)
from families.detection.stock import match_batch
from harness.draw import Draw
from harness.random_shapes import REFERENCE, Maker, Problem, in_float32
from harness.sizes import capped

ROIS = "spread", "spread", "large", "crowded", "on one spot", "half of them padding"
BOXES = "clustered", "clustered", "scattered", "on one object", "in a chain"


def arranged_rois(kind: str, count: int, frame: Frame, device: str) -> Tensor:
    side = min(frame)
    if kind in ("crowded", "on one spot"):
        sides = (side / 16, side / 4) if kind == "crowded" else (2, 2)
        boxes = jittered(random_boxes(1, sides, device, frame).repeat(count, 1))
    else:
        boxes = random_boxes(count, (side / (2 if kind == "large" else 32), side), device, frame)
    if kind == "half of them padding":
        boxes.view(IMAGES, -1, 4)[:, count // IMAGES // 2 :] = 0
    return boxes


def pooling(pooler: type[Pooling], draw: Draw) -> Problem:
    strides = (4, 8, 16, 32) if pooler is MultiScaleAlign else (1,)
    _, channels, height, width = draw.shape(cost=IMAGES)
    if pooler is MultiScaleAlign:
        height, width = (8 * math.ceil(side / 8 + 1) for side in (height, width))
    size, kind = draw.choice([2, 7, 7, 7, 14, 14, 28, 112]), draw.choice(ROIS)
    ratio = draw.choice([-1, 2]) if pooler in (Align, MultiScaleAlign) else -1
    reads_all = pooler is MaxPool or (pooler is Align and ratio < 0)
    work = channels * max(size * size, reads_all * height * width / 16)
    count = IMAGES * draw.size(1, min(draw.budget / work, 50_000) / IMAGES)
    frame = width * strides[0], height * strides[0]
    workload = pooler(
        "", channels, strides, count, (1, 1), size, None, {}, ratio, None, *frame[::-1]
    )
    sample = workload.sample(
        draw.form, workload.coordinates_of(arranged_rois(kind, count, frame, draw.device))
    )
    details = [f"{count:,} rois, {kind}", f"to {size}×{size}", *[f"ratio {ratio}"] * (ratio > 0)]
    label = draw.describe((IMAGES, channels, height, width), *details)
    return pooling_problem(label, workload, sample.inputs)


def pooling_problem(label: str, workload: Pooling, inputs: Sequence[Tensor]) -> Problem:
    def rounding_alike(*inputs: Tensor) -> Tensor:
        """Where a bin's edge or a sample meets a pixel's, float32 decides on which side it is."""
        return workload.peer(*(x.float() for x in inputs)).double()

    return Problem(
        label,
        inputs,
        workload.ours,
        workload.peer_name,
        in_float32(workload.peer),
        exact=rounding_alike if isinstance(workload, MaxPool | CornerSample) else None,
    )


def arranged_boxes(kind: str, count: int, device: str) -> tuple[Tensor, Tensor]:
    """Boxes and scores."""
    if kind == "scattered":
        return bench_nms.scattered(count, device)
    if kind == "in a chain":  # each suppresses the next, which then spares the one after
        starts = 3.0 * torch.arange(count, device=device)
        return torch.stack([starts, 0 * starts, starts + 12, 0 * starts + 12], 1), -starts
    objects = random_boxes(1 + (kind == "clustered") * count // 50, (16, 400), device)
    chosen = torch.randint(len(objects), (count,), device=device)
    return jittered(objects[chosen]), distinct_scores(count, device)


def nms(draw: Draw) -> Problem:
    count, kind = draw.size(10, capped(30_000, 200)), draw.choice(BOXES)
    classes = draw.choice([1, 1, 5, 80])
    boxes, scores = arranged_boxes(kind, count, draw.device)
    labels = torch.randint(classes, (count,), device=draw.device)
    label = f"{count:,} boxes, {kind}" + f", {classes} classes" * (classes > 1)
    return nms_problem(label, boxes, scores, *[labels] * (classes > 1))


def nms_problem(label: str, boxes: Tensor, scores: Tensor, labels: Tensor | None = None) -> Problem:
    classes = torch.zeros_like(scores) if labels is None else labels
    check = partial(bench_nms.check_kept, expected=bench_nms.class_by_class(boxes, scores, classes))
    inputs = [boxes, scores] if labels is None else [boxes, scores, labels]
    ours, theirs = (
        partial(
            module.nms if labels is None else module.batched_nms, iou_threshold=bench_nms.THRESHOLD
        )
        for module in (functional, torchvision.ops)
    )
    return Problem(label, inputs, ours, bench_nms.TORCHVISION, theirs, check=check)


def nms_mask(draw: Draw) -> Problem:
    images, kind = draw.size(1, capped(256, 4)), draw.choice(BOXES)
    count = draw.size(10, capped(30_000, 200) / images**0.5)
    batch = [arranged_boxes(kind, count, draw.device) for _ in range(images)]
    boxes, scores = map(torch.stack, zip(*batch, strict=True))
    return Problem(
        f"{images} images × {count:,} boxes, {kind}",
        [boxes, scores],
        partial(functional.nms_mask, iou_threshold=bench_nms.PROPOSAL_THRESHOLD),
        REFERENCE,
        bench_nms.image_by_image,
        check=partial(bench_nms.check_mask, boxes=boxes, scores=scores),
    )


def match_anchors(draw: Draw) -> Problem:
    anchors = clipped(
        random_boxes(draw.size(100, capped(200_000, 500)), (0.02, 1), draw.device, (1, 1)), (1, 1)
    )
    per_image = draw.size(1, min(300, draw.budget / 4 / len(anchors)))
    images = draw.size(1, min(128, draw.budget / 4 / len(anchors) / per_image))
    boxes, labels, offsets = ground_truth(images, per_image, draw.device)
    batch = [boxes.view(-1, per_image, 4), labels.view(-1, per_image), anchors]
    stock = partial(match_batch, threshold=0.5)
    return Problem(
        f"{images} images × {per_image} boxes, {len(anchors):,} anchors",
        [boxes, labels, offsets, anchors],
        partial(functional.match_anchors, iou_threshold=0.5),
        REFERENCE,
        stock,
        baseline_inputs=batch,
        check=lambda targets: torch.testing.assert_close(tuple(targets), stock(*batch)),
    )


PROBLEMS: dict[str, Maker] = {
    "roi_align": partial(pooling, Align),
    "multiscale_roi_align": partial(pooling, MultiScaleAlign),
    "roi_pool": partial(pooling, MaxPool),
    "roi_sample": partial(pooling, CornerSample),
    "roi_crop": partial(pooling, Crop),
    "nms": nms,
    "nms_mask": nms_mask,
    "match_anchors": match_anchors,
}
