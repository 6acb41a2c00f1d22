"""softsplat, in its soft mode."""

from collections.abc import Iterator
from functools import partial

from encoding_ops import functional
from families.interpolation import stock
from families.interpolation.workloads import (
    IMAGES,
    larger_frames,
    moving_image,
    operator_table,
    smooth_field,
)
from harness.benchmark import Benchmark
from harness.scaling import Case
from harness.table import Table

splatting = partial(
    moving_image,
    partial(functional.softsplat, mode="soft"),
    stock.softsplat,
    lambda frames: [smooth_field(frames, 1, bound=1)],
)


def tables(device: str) -> Iterator[Table]:
    workloads = [splatting(*case) for case in IMAGES]
    rows = [each.cpu_row() if device == "cpu" else each.gpu_row(compile=True) for each in workloads]
    yield operator_table("softsplat", device, rows)


def scaling_cases() -> Iterator[Case]:
    for frames, channels in IMAGES:
        yield from larger_frames("softsplat", partial(splatting, channels=channels), frames)


BENCHMARK = Benchmark(tables, scaling_cases)
