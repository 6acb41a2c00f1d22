"""Tiny maps of very many channels, whose pixels alone are too few to fill a GPU."""

from collections.abc import Iterator

from families.correlation.problems import PROBLEMS
from harness.benchmark import Benchmark
from harness.draw import Draw
from harness.formats import FLOAT_NCHW, Shape
from harness.random_shapes import row_of
from harness.sizes import capped
from harness.table import Row, Table, wall_time_table

SHAPES = {"resample2d": (1, 1024, 17, 23), "channelnorm": (1, 65536, 2, 2)}


class GivenShape(Draw):
    def __init__(self, seed: str, device: str, shape: Shape) -> None:
        super().__init__(seed, device)
        self.form, self.given = FLOAT_NCHW, shape

    def shape(self, cost: float = 1, channels: int | None = None) -> Shape:
        return self.given[0], capped(self.given[1], 64), *self.given[2:]

    def describe(self, shape: Shape, *details: str) -> str:
        return super().describe(self.given, *details)  # also where a test has shrunk it

    def deterministic(self) -> bool:
        return False


def extreme_row(operator: str, device: str) -> Row:
    row = row_of(PROBLEMS[operator](GivenShape(operator, device, SHAPES[operator])), device)
    row.label = f"{operator}, {row.label}"
    return row


def tables(device: str) -> Iterator[Table]:
    if device == "cuda":
        rows = [extreme_row(operator, device) for operator in SHAPES]
        yield wall_time_table(
            "correlation, extreme shapes", "Extreme shapes: eager wall time (ms)", rows
        )


BENCHMARK = Benchmark(tables)
