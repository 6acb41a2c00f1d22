"""match_anchors."""

from functools import partial

import torch
from torch import Tensor

import timing
from boxes import CLASSES, HEIGHT, WIDTH, clipped, random_boxes, ssd300_anchors
from encoding_ops.functional import match_anchors
from poolers import ENCODING
from rows import synchronised_row
from stock_detection import match_batch
from table import OURS, Row, Table

STOCK = "torch"
THRESHOLD = 0.5
# By images and boxes per image: the original kernel on an H100, in ms. Not run here.
RECORDED = {(32, 8): 0.288, (128, 8): 0.301, (32, 60): 1.49}
TARGET_SPEEDUP = 3  # over that kernel


def ground_truth(images: int, per_image: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, labels and offsets."""
    count = images * per_image
    boxes = clipped(random_boxes(count, (32, 640), device))
    boxes /= boxes.new_tensor([WIDTH, HEIGHT] * 2)
    labels = 1 + torch.randint(CLASSES, (count,), device=device)
    return boxes, labels, per_image * torch.arange(images + 1, device=device)


def match_anchors_row(images: int, per_image: int, device: str) -> Row:
    boxes, labels, offsets = ground_truth(images, per_image, device)
    anchors = ssd300_anchors(device)
    batch = boxes.view(images, -1, 4), labels.view(images, -1)
    calls = {
        OURS: partial(match_anchors, boxes, labels, offsets, anchors, THRESHOLD),
        STOCK: partial(match_batch, *batch, anchors, THRESHOLD),
    }
    targets = calls[OURS]()
    torch.testing.assert_close(tuple(targets), calls[STOCK]())

    row = synchronised_row(f"{images} images × {per_image} boxes", calls, device, rounds=31)
    if device == "cuda":
        written = sum(tensor.nbytes for tensor in targets)
        recorded = RECORDED[images, per_image]
        row.context = {
            "floor": written / timing.H100_BYTES_PER_MICROSECOND / 1000,
            "target": recorded / TARGET_SPEEDUP,
            ENCODING: recorded,
        }
    return row


def match_anchors_table(device: str = "cuda") -> Table:
    sizes = list(RECORDED) if device == "cuda" else [min(RECORDED)]
    rows = [match_anchors_row(*size, device) for size in sizes]
    return Table("match_anchors, SSD300: wall time (ms)", rows)
