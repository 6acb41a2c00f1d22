"""nms and nms_mask."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
import torchvision.ops
from torch import Tensor

from encoding_ops.functional import nms, nms_mask
from families.detection import DETECTRON, ENCODING
from families.detection.boxes import detections, distinct_scores, random_boxes
from harness import timing
from harness.benchmark import Benchmark
from harness.rows import synchronised_row
from harness.scaling import Call, Case, Growth, forward_only
from harness.sizes import capped
from harness.table import OURS, Row, Table, wall_time_table
from harness.timing import Function

TORCHVISION, LOOP, SORT = "torchvision", "torchvision, image by image", "torch.sort alone"
THRESHOLD, PROPOSAL_THRESHOLD = 0.5, 0.7
# The original kernels on an H100, without labels, in ms. Not run here.
RECORDED: dict[int, dict[str, float]] = {
    1_000: {DETECTRON: 0.314, ENCODING: 0.194},
    10_000: {DETECTRON: 3.91, ENCODING: 4.79},
    100_000: {DETECTRON: 794, ENCODING: 464},
}
LARGEST = max(RECORDED)  # torchvision's mask takes 1.25 GB here, and grows with the square
SCATTERED_COUNTS = (10_000, 100_000, 1_000_000)
SCATTERED_SIDES, SCATTERED_SPACING = (8, 32), 16


@dataclass(frozen=True)
class Proposals:
    name: str
    images: int
    count: int
    recorded: dict[str, float]  # on an H100, in ms

    def boxes_and_scores(self, device: str) -> tuple[Tensor, Tensor]:
        images = [detections(self.count, device) for _ in range(self.images)]
        boxes, scores, _ = map(torch.stack, zip(*images, strict=True))
        return boxes, scores


PROPOSALS = [
    Proposals("FPN", 16, 2_000, {DETECTRON: 7.97, ENCODING: 0.963}),
    Proposals("C4", 2, 12_000, {DETECTRON: 11.5, ENCODING: 30.1}),
]


def check_kept(kept: Tensor, expected: Tensor) -> None:
    """torchvision rounds otherwise, so a rare overlap at the threshold may go the other way."""
    _, votes = torch.cat([kept, expected]).unique(return_counts=True)
    disputed = int((votes != 2).sum())
    if disputed > len(expected) // 500:
        raise AssertionError(f"{OURS} is wrong: {disputed} boxes differ, of {len(expected)} kept")


def check_descending(scores: Tensor) -> None:
    if not (scores.diff() < 0).all():
        raise AssertionError(f"{OURS} is wrong: the scores do not descend")


def class_by_class(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """batched_nms is no reference: it shifts the coordinates, and so rounds them."""
    classes = [(labels == label).nonzero().squeeze(1) for label in labels.unique().tolist()]
    return torch.cat(
        [rows[torchvision.ops.nms(boxes[rows], scores[rows], THRESHOLD)] for rows in classes]
    )


def checked_calls(count: int, with_labels: bool, device: str) -> dict[str, Function]:
    boxes, scores, labels = detections(count, device)
    ours = partial(nms, boxes, scores, THRESHOLD, labels if with_labels else None)
    if with_labels:
        peer = partial(torchvision.ops.batched_nms, boxes, scores, labels, THRESHOLD)
    else:
        peer = partial(torchvision.ops.nms, boxes, scores, THRESHOLD)
    kept = ours()
    check_kept(kept, class_by_class(boxes, scores, labels) if with_labels else peer())
    check_descending(scores[kept])
    return {OURS: ours, TORCHVISION: peer, SORT: partial(scores.sort, descending=True)}


def nms_label(count: int, with_labels: bool) -> str:
    return f"{count:,} boxes{', with labels' if with_labels else ''}"


def nms_row(count: int, with_labels: bool, device: str) -> Row:
    calls = checked_calls(count, with_labels, device)
    rounds = 51 if count < LARGEST else 7 if device == "cuda" else 3
    row = synchronised_row(nms_label(count, with_labels), calls, device, rounds)
    row.context = {"kept": len(calls[OURS]()), SORT: row.measured.pop(SORT)}
    if device == "cuda" and not with_labels:
        row.context |= RECORDED[count]
    return row


def nms_table(device: str) -> Table:
    rows = [nms_row(count, labels, device) for labels in (False, True) for count in RECORDED]
    return wall_time_table("`nms`", "nms: wall time (ms)", rows)


def nms_memory_table() -> Table:
    rows = []
    for with_labels in (False, True):
        calls = checked_calls(LARGEST, with_labels, "cuda")
        peaks = {name: timing.peak_extra_bytes(calls[name]) / 1e6 for name in (OURS, TORCHVISION)}
        rows.append(Row(nms_label(LARGEST, with_labels), peaks))
    return Table("nms: peak extra memory (MB)", rows, quantity="memory")


def check_a_corner(kept: Tensor, boxes: Tensor, scores: Tensor) -> None:
    """For more boxes than torchvision can take. No chain of suppressions crosses the margin."""
    side, margin = 100 * SCATTERED_SPACING, 8 * SCATTERED_SIDES[1]
    reach = boxes.amax(1)
    corner = (reach < side + margin).nonzero().squeeze(1)
    expected = corner[torchvision.ops.nms(boxes[corner], scores[corner], THRESHOLD)]
    check_kept(kept[reach[kept] < side], expected[reach[expected] < side])


def scattered(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Boxes and scores. The frame grows with the count."""
    count = capped(count, 500)
    side = SCATTERED_SPACING * math.sqrt(count)
    boxes = random_boxes(count, SCATTERED_SIDES, device, frame=(side, side))
    return boxes, distinct_scores(count, device)


def scattered_row(count: int, device: str) -> Row:
    boxes, scores = scattered(count, device)
    calls = {OURS: partial(nms, boxes, scores, THRESHOLD)}
    kept = calls[OURS]()
    check_descending(scores[kept])
    if count <= LARGEST:
        calls[TORCHVISION] = partial(torchvision.ops.nms, boxes, scores, THRESHOLD)
        check_kept(kept, calls[TORCHVISION]())
    else:
        check_a_corner(kept, boxes, scores)
    row = synchronised_row(f"{count:,} boxes", calls, device, rounds=3)
    row.context = {"kept": len(kept), "ours per box (ns)": 1e6 * row.measured[OURS] / count}
    return row


def scattered_nms_table() -> Table:
    rows = [scattered_row(count, "cuda") for count in SCATTERED_COUNTS]
    return wall_time_table(
        "`nms`, scattered boxes", "nms of small scattered boxes: wall time (ms)", rows
    )


def image_by_image(boxes: Tensor, scores: Tensor) -> list[Tensor]:
    images = zip(boxes, scores, strict=True)
    return [torchvision.ops.nms(*image, PROPOSAL_THRESHOLD) for image in images]


def check_mask(result: tuple[Tensor, Tensor], boxes: Tensor, scores: Tensor) -> None:
    mask, order = result
    starts = scores.shape[1] * torch.arange(len(boxes), device=boxes.device).unsqueeze(1)
    expected = zip(starts, image_by_image(boxes, scores), strict=True)
    check_kept((starts + order)[mask], torch.cat([start + kept for start, kept in expected]))
    check_descending(scores.gather(1, order))


def nms_mask_row(workload: Proposals, device: str) -> Row:
    boxes, scores = workload.boxes_and_scores(device)
    calls: dict[str, Function] = {
        OURS: partial(nms_mask, boxes, scores, PROPOSAL_THRESHOLD),
        LOOP: partial(image_by_image, boxes, scores),
    }
    mask, order = calls[OURS]()
    check_mask((mask, order), boxes, scores)

    label = f"{workload.name} proposals, {workload.images}×{workload.count:,}"
    row = synchronised_row(label, calls, device, rounds=31 if device == "cuda" else 5)
    row.context["kept per image"] = int(mask.sum()) / workload.images
    if device == "cuda":
        row.context |= workload.recorded
    return row.mark_references(LOOP)


def nms_mask_table(device: str) -> Table:
    workloads = PROPOSALS if device == "cuda" else PROPOSALS[:1]
    rows = [nms_mask_row(workload, device) for workload in workloads]
    return wall_time_table("`nms_mask`", "nms_mask: wall time (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    yield nms_table(device)
    if device == "cuda":
        yield nms_memory_table()
        yield scattered_nms_table()
    yield nms_mask_table(device)


def scaling_cases() -> Iterator[Case]:
    def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None = None) -> Tensor:
        return nms(boxes, scores, THRESHOLD, labels)

    def in_one_frame(count: int, with_labels: bool, growth: Growth, device: str) -> Call:
        boxes, scores, labels = detections(growth.factor * count, device)
        return suppress, forward_only(boxes, scores, *[labels] * with_labels)

    def in_a_larger_frame(count: int, growth: Growth, device: str) -> Call:
        return suppress, forward_only(*scattered(growth.factor * count, device))

    def proposals(workload: Proposals, growth: Growth, device: str) -> Call:
        inputs = replace(workload, count=growth.factor * workload.count).boxes_and_scores(device)
        return partial(nms_mask, iou_threshold=PROPOSAL_THRESHOLD), forward_only(*inputs)

    for with_labels, count in product((False, True), reversed(RECORDED)):
        name = nms_label(count, with_labels)
        yield Case("nms", name, "boxes", partial(in_one_frame, count, with_labels))
    for count in reversed(SCATTERED_COUNTS[:-1]):  # each is ten times the one before
        yield Case(
            "nms", f"{count:,} scattered", "boxes and area", partial(in_a_larger_frame, count)
        )
    for workload in PROPOSALS:
        yield Case("nms_mask", f"{workload.name} proposals", "boxes", partial(proposals, workload))


BENCHMARK = Benchmark(tables, scaling_cases)
