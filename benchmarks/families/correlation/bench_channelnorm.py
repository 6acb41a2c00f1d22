"""channelnorm, beside torch.linalg.vector_norm."""

from collections.abc import Iterator
from functools import partial

import torch

from encoding_ops.functional import channelnorm
from harness import timing
from harness.benchmark import Benchmark
from harness.formats import (
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_NCHW,
    Format,
    Shape,
    label,
)
from harness.rows import cpu_row, device_row
from harness.scaling import Case, more_pixels
from harness.sizes import capped_shape
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

IMAGES: Shape = (8, 3, 384, 512)  # FlowNet2 in training
FLOWS: Shape = (8, 2, 384, 512)
FULL_HD: Shape = (1, 3, 1088, 1920)
# FlowNet2's float32 kernels on an H100. Recorded, not run here.
RECORDED_NORM = {IMAGES: 68, FLOWS: 51, FULL_HD: 87}
NORM_FLOORS = {IMAGES: 23, FLOWS: 16, FULL_HD: 30}  # in float32
VECTOR_NORM, RECORDED = "vector_norm", "FlowNet2 (recorded)"


def norm_sample(form: Format, shape: Shape, device: str) -> Sample:
    shape = capped_shape(shape)
    grad_output = form.random((shape[0], 1, *shape[2:]), device)
    return Sample([form.random(shape, device).requires_grad_()], grad_output)


def norm_contenders(sample: Sample) -> dict[str, Function]:
    stock = partial(torch.linalg.vector_norm, dim=1, keepdim=True)
    functions: dict[str, Function] = {OURS: channelnorm, VECTOR_NORM: stock}
    timing.check_results(functions, stock, sample)
    return functions


def channelnorm_row(shape: Shape, form: Format) -> Row:
    samples = timing.rotation(partial(norm_sample, form, shape, "cuda"))
    row = device_row(f"{label(shape)}, {form.name}", norm_contenders(samples[0]), samples)
    row.context["floor"] = NORM_FLOORS[shape] * form.dtype.itemsize / 4
    if form == FLOAT_NCHW:
        row.context[RECORDED] = RECORDED_NORM[shape]
    return row


def channelnorm_table() -> Table:
    cases = [(shape, form) for form in (FLOAT_NCHW, BFLOAT_NCHW) for shape in RECORDED_NORM]
    cases += [(IMAGES, HALF_NCHW), (IMAGES, FLOAT_LAST)]
    rows = [channelnorm_row(*case) for case in cases]
    return device_time_table("`channelnorm`", "channelnorm (µs)", rows)


def on_cpu() -> Table:
    rows = []
    for shape in RECORDED_NORM:
        sample = norm_sample(FLOAT_NCHW, shape, "cpu")
        row = cpu_row(label(shape), norm_contenders(sample), sample)
        # On the CPU it takes longer than grid_sample takes to warp the same images.
        rows.append(row.mark_references(VECTOR_NORM))
    return wall_time_table("`channelnorm`", f"channelnorm, {FLOAT_NCHW.name} (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    yield on_cpu() if device == "cpu" else channelnorm_table()


def scaling_cases() -> Iterator[Case]:
    draw = partial(norm_sample, FLOAT_NCHW)
    for shape in RECORDED_NORM:
        yield more_pixels("channelnorm", label(shape), shape, channelnorm, draw)


BENCHMARK = Benchmark(tables, scaling_cases)
