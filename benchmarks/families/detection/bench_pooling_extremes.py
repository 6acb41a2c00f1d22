"""Shapes at which a GPU kernel could leave most of its lanes or multiprocessors idle."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from families.detection.boxes import Sides, clipped, random_boxes
from families.detection.poolers import Align, MaxPool, Pooling
from families.detection.problems import arranged_boxes, nms_problem, pooling_problem
from harness.benchmark import Benchmark
from harness.formats import FLOAT_NCHW, HALF_LAST, Format, Shape, label
from harness.random_shapes import Problem, row_of
from harness.sizes import capped, capped_shape
from harness.table import Table, wall_time_table

OPERATORS = {Align: "roi_align", MaxPool: "roi_pool"}
P2, RGB = (1, 256, 200, 336), (1, 3, 512, 512)
CHAINED_BOXES = 2_000


@dataclass(frozen=True)
class Extreme:
    pooler: type[Pooling]
    name: str
    shape: Shape
    count: int
    sides: Sides | None  # None makes all-zero boxes
    size: int = 7
    sampling_ratio: int = 2
    on_one_spot: bool = False
    form: Format = FLOAT_NCHW

    def problem(self, device: str) -> Problem:
        images, channels, height, width = shape = capped_shape(self.shape)
        count, size = capped(self.count, 8), capped(self.size, 7)
        boxes = torch.zeros(count, 4, device=device)
        if self.sides:
            boxes = random_boxes(count, self.sides, device, (width, height))
        if self.on_one_spot:  # the centres move to within a pixel of the map's
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            boxes += (boxes.new_tensor([width, height]) / 2 + centres % 1 - centres).repeat(1, 2)
        image = torch.randint(images, (count, 1), device=device)
        rois = torch.cat([image, clipped(boxes, (width, height))], 1)
        return pooling_problem(
            f"{OPERATORS[self.pooler]}, {self.count:,} {self.name} of {label(self.shape)}, "
            f"{self.form.name}, to {self.size}×{self.size}",
            self.pooler("", channels, (1,), count, (1, 1), size, None, {}, self.sampling_ratio),
            [self.form.random(shape, device).requires_grad_(), rois],
        )


EXTREMES = [
    Extreme(Align, "rois on one object", P2, 2_000, (12, 16), on_one_spot=True),
    Extreme(MaxPool, "rois on one object", P2, 2_000, (12, 16), on_one_spot=True),
    Extreme(Align, "all-zero rois", P2, 512, None, size=14),
    Extreme(Align, "rois on one spot", P2, 8_000, (2, 2), on_one_spot=True, form=HALF_LAST),
    Extreme(Align, "rois", (1, 256, 7, 7), 1_000, (2, 7)),
    Extreme(Align, "mask targets", (32, 1, 800, 1344), 256, (32, 640), 28, sampling_ratio=-1),
    Extreme(Align, "crops", (1, 3, 2160, 3840), 64, (224, 1120), 224, sampling_ratio=-1),
    Extreme(Align, "rois", RGB, 50_000, (8, 64)),
    Extreme(MaxPool, "rois", RGB, 50_000, (8, 64)),
]


def problems(device: str) -> Iterator[Problem]:
    for extreme in EXTREMES:
        yield extreme.problem(device)
    boxes, scores = arranged_boxes("in a chain", capped(CHAINED_BOXES, 100), device)
    yield nms_problem(f"nms, {CHAINED_BOXES:,} boxes in a chain", boxes, scores)


def tables(device: str) -> Iterator[Table]:
    if device == "cuda":
        rows = [row_of(problem, device) for problem in problems(device)]
        yield wall_time_table(
            "detection, extreme shapes", "Extreme shapes: eager wall time (ms)", rows
        )


BENCHMARK = Benchmark(tables)
