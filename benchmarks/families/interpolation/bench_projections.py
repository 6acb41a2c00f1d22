"""The three flow projections."""

from collections.abc import Iterator
from functools import partial

from encoding_ops import functional
from families.interpolation import stock
from families.interpolation.workloads import (
    EAGER,
    FULL_HD,
    TRAINING,
    Frames,
    Workload,
    flow_field,
    larger_frames,
    operator_table,
    random_maps,
    sample_of,
    shape_of,
    smooth_field,
)
from harness.benchmark import Benchmark
from harness.formats import label
from harness.scaling import Case
from harness.table import Row, Table
from harness.timing import Sample

# With their recorded times, holes filled: in training, at 1080p, and there with 99% holes.
PROJECTIONS = {
    "flow_projection": (68.8, 232.8, 2637),
    "depth_flow_projection": (88.1, 304, 2696),
    "min_depth_flow_projection": (71.5, 291.2, 2747),
}


def projection(
    name: str, frames: Frames, fill_holes: bool = True, mostly_holes: bool = False
) -> Workload:
    is_mean = name != "min_depth_flow_projection"

    def draw() -> Sample:
        sample = sample_of([flow_field(frames, mostly_holes)], random_maps(frames, 2))
        if name != "flow_projection":
            inv_depth = smooth_field(frames, 1, bound=1).exp()
            sample.inputs = [*sample.inputs, inv_depth.requires_grad_(is_mean)]
        return sample

    eager = stock.mean_projection if is_mean else stock.nearest_projection
    variant = ", filled" * fill_holes + ", 99% holes" * mostly_holes
    return Workload(
        f"{name}, {label(shape_of(frames, 2))}{variant}",
        partial(getattr(functional, name), fill_holes=fill_holes),
        {EAGER: partial(eager, fill_holes=fill_holes)},
        draw,
        scatters=is_mean,
    )


def gpu_rows(name: str) -> Iterator[Row]:
    training, full_hd, holes = PROJECTIONS[name]
    yield projection(name, TRAINING).gpu_row(training)
    yield projection(name, FULL_HD).gpu_row(full_hd, compile=True)
    yield projection(name, FULL_HD, mostly_holes=True).gpu_row(holes)


def cpu_rows(name: str) -> Iterator[Row]:
    yield projection(name, TRAINING, fill_holes=False).cpu_row()
    yield projection(name, FULL_HD).cpu_row()
    yield projection(name, FULL_HD, mostly_holes=True).cpu_row()


def tables(device: str) -> Iterator[Table]:
    rows_of = cpu_rows if device == "cpu" else gpu_rows
    rows = [row for name in PROJECTIONS for row in rows_of(name)]
    yield operator_table("the projections", device, rows, subject="the three flow projections")


def scaling_cases() -> Iterator[Case]:
    for name in PROJECTIONS:
        for frames, holes in [(FULL_HD, True), (FULL_HD, False), (TRAINING, False)]:
            yield from larger_frames(name, partial(projection, name, mostly_holes=holes), frames)


BENCHMARK = Benchmark(tables, scaling_cases)
