"""Deterministic scatters of a frame that collapses to a point, so that all its terms meet there."""

import re
from collections.abc import Iterator

from torch import Tensor

from families.interpolation.problems import PROBLEMS
from harness.benchmark import Benchmark
from harness.draw import Draw
from harness.flows import between_pixels, pixel_grid
from harness.formats import FLOAT_NCHW, Shape
from harness.random_shapes import row_of
from harness.sizes import capped_shape
from harness.table import Table, wall_time_table

OPERATORS = "flow_warp", "softsplat", "filter_interpolation", "depth_flow_projection"
FRAME = 540, 960


class Collapsing(Draw):
    def __init__(self, seed: str, device: str) -> None:
        super().__init__(seed, device)
        self.form = FLOAT_NCHW

    def shape(self, cost: float = 1, channels: int | None = None) -> Shape:
        return capped_shape((1, channels or 3, *FRAME))

    def flow(self, shape: Shape) -> tuple[Tensor, str]:
        grid = pixel_grid(shape[0], *shape[2:], self.device)
        to_centre = grid.amax((2, 3), keepdim=True) / 2 - grid
        return between_pixels(to_centre).requires_grad_(), "collapsing flow"

    def deterministic(self) -> bool:
        return True


def tables(device: str) -> Iterator[Table]:
    if device == "cuda":
        rows = [row_of(PROBLEMS[name](Collapsing(name, device)), device) for name in OPERATORS]
        for name, row in zip(OPERATORS, rows, strict=True):
            # The label gives the full frame also where a test has shrunk it.
            described = re.sub(r"\d+×\d+,", "{}×{},".format(*FRAME), row.label, count=1)
            row.label = f"{name}, {described}"
        yield wall_time_table(
            "interpolation, extreme shapes", "Extreme shapes: eager wall time (ms)", rows
        )


BENCHMARK = Benchmark(tables)
