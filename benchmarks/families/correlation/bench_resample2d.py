"""resample2d, beside grid_sample."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from encoding_ops.functional import resample2d
from harness import timing
from harness.benchmark import Benchmark
from harness.flows import between_pixels, pixel_grid, smooth_flow
from harness.formats import (
    BFLOAT_LAST,
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_NCHW,
    Format,
    Shape,
    label,
)
from harness.grid_sample import (
    GRID_SAMPLE,
    cpu_warp_row,
    grid_of,
    sample_with_border,
    with_ready_grid,
)
from harness.rows import device_row
from harness.scaling import Case, more_pixels
from harness.sizes import capped_shape
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Sample

IMAGES: Shape = (8, 3, 384, 512)  # FlowNet2 in training
FULL_HD: Shape = (1, 3, 1088, 1920)
FEATURES: Shape = (8, 64, 96, 128)  # PWC-Net
# FlowNet2's float32 kernels on an H100. Recorded, not run here.
RECORDED_RESAMPLE = {IMAGES: 282, FULL_HD: 379, FEATURES: 358}
RECORDED = "FlowNet2 (recorded)"


def warp_sample(form: Format, shape: Shape, device: str) -> Sample:
    shape = capped_shape(shape)
    input, grad_output = (form.random(shape, device) for _ in range(2))
    flow = smooth_flow(pixel_grid(shape[0], *shape[2:], device), deviation=8, spacing=32)
    return Sample([input.requires_grad_(), between_pixels(flow).requires_grad_()], grad_output)


def stock_warp(input: Tensor, flow: Tensor) -> Tensor:
    return sample_with_border(input, grid_of(flow))


def resample2d_row(shape: Shape, form: Format) -> Row:
    samples = timing.rotation(partial(warp_sample, form, shape, "cuda"))
    timing.check_results({OURS: resample2d, GRID_SAMPLE: stock_warp}, stock_warp, samples[0])
    row = device_row(f"{label(shape)}, {form.name}", {OURS: resample2d}, samples)
    # A 16-bit grid misses by whole pixels, but spares grid_sample a conversion of its input.
    grids = {GRID_SAMPLE: torch.float32}
    if form.dtype != torch.float32:
        grids[f"{GRID_SAMPLE}, 16-bit grid"] = form.dtype
    for name, dtype in grids.items():
        ready = [with_ready_grid(sample, dtype) for sample in samples]
        row.measured[name] = sum(timing.device_time(sample_with_border, ready))
    row.context["floor"] = samples[0].traffic_floor()
    if form == FLOAT_NCHW:
        row.context[RECORDED] = RECORDED_RESAMPLE[shape]
    return row


def resample2d_table() -> Table:
    cases = [(shape, form) for form in (FLOAT_NCHW, BFLOAT_NCHW) for shape in RECORDED_RESAMPLE]
    cases += [(IMAGES, FLOAT_LAST), (FEATURES, FLOAT_LAST), (FEATURES, BFLOAT_LAST)]
    cases += [(FEATURES, HALF_NCHW)]
    rows = [resample2d_row(*case) for case in cases]
    return device_time_table("`resample2d`", "resample2d (µs)", rows)


def resample2d_cpu_row(shape: Shape) -> Row:
    sample = warp_sample(FLOAT_NCHW, shape, "cpu")
    timing.check_results({OURS: resample2d, GRID_SAMPLE: stock_warp}, stock_warp, sample)
    return cpu_warp_row(label(shape), resample2d, sample)


def on_cpu() -> Table:
    rows = [resample2d_cpu_row(shape) for shape in RECORDED_RESAMPLE]
    return wall_time_table("`resample2d`", f"resample2d, {FLOAT_NCHW.name} (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    yield on_cpu() if device == "cpu" else resample2d_table()


def scaling_cases() -> Iterator[Case]:
    draw = partial(warp_sample, FLOAT_NCHW)
    for shape in RECORDED_RESAMPLE:
        case = more_pixels("resample2d", label(shape), shape, resample2d, draw)
        yield from (case, case.deterministic())


BENCHMARK = Benchmark(tables, scaling_cases)
