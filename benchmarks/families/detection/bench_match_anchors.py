"""match_anchors."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from encoding_ops.functional import match_anchors
from families.detection import ENCODING
from families.detection.boxes import CLASSES, HEIGHT, WIDTH, clipped, random_boxes, ssd300_anchors
from families.detection.stock import match_batch
from harness import timing
from harness.benchmark import Benchmark
from harness.rows import synchronised_row
from harness.scaling import Call, Case, Growth, forward_only
from harness.sizes import capped
from harness.table import OURS, Row, Table, wall_time_table

STOCK = "torch"
THRESHOLD = 0.5
# By images and boxes per image: the original kernel on an H100, in ms. Not run here.
RECORDED = {(32, 8): 0.288, (128, 8): 0.301, (32, 60): 1.49}


def ground_truth(images: int, per_image: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, labels and offsets."""
    images = capped(images, 2)
    count = images * per_image
    boxes = clipped(random_boxes(count, (32, 640), device))
    boxes /= boxes.new_tensor([WIDTH, HEIGHT] * 2)
    labels = 1 + torch.randint(CLASSES, (count,), device=device)
    return boxes, labels, per_image * torch.arange(images + 1, device=device)


def match_anchors_row(images: int, per_image: int, device: str) -> Row:
    boxes, labels, offsets = ground_truth(images, per_image, device)
    anchors = ssd300_anchors(device)
    batch = boxes.view(-1, per_image, 4), labels.view(-1, per_image)
    calls = {
        OURS: partial(match_anchors, boxes, labels, offsets, anchors, THRESHOLD),
        STOCK: partial(match_batch, *batch, anchors, THRESHOLD),
    }
    targets = calls[OURS]()
    torch.testing.assert_close(tuple(targets), calls[STOCK]())

    row = synchronised_row(f"{images} images × {per_image} boxes", calls, device, rounds=31)
    if device == "cuda":
        written = sum(tensor.nbytes for tensor in targets)
        row.context = {
            "floor": written / timing.H100_BYTES_PER_MICROSECOND / 1000,
            ENCODING: RECORDED[images, per_image],
        }
    return row.mark_references(STOCK)


def tables(device: str) -> Iterator[Table]:
    sizes = list(RECORDED) if device == "cuda" else [min(RECORDED)]
    rows = [match_anchors_row(*size, device) for size in sizes]
    yield wall_time_table("`match_anchors`", "match_anchors, SSD300: wall time (ms)", rows)


def scaling_cases() -> Iterator[Case]:
    def call(images: int, boxes: int, grown: str, growth: Growth, device: str) -> Call:
        factors = {"boxes": 1, "anchors": 1, grown: growth.factor}
        truth = ground_truth(images, factors["boxes"] * boxes, device)
        anchors = ssd300_anchors(device).repeat(factors["anchors"], 1)
        return partial(match_anchors, iou_threshold=THRESHOLD), forward_only(*truth, anchors)

    for (images, boxes), grown in product(RECORDED, ("boxes", "anchors")):
        name = f"{images} images × {boxes} boxes"
        yield Case("match_anchors", name, grown, partial(call, images, boxes, grown))


BENCHMARK = Benchmark(tables, scaling_cases)
