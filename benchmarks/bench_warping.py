"""resample2d and channelnorm."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import timing
from encoding_ops.functional import channelnorm, resample2d
from flows import between_pixels, pixel_grid, smooth_flow
from formats import (
    BFLOAT_LAST,
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_NCHW,
    Format,
    Shape,
    label,
)
from rows import cpu_row, device_row, steps_row
from stock_correlation import sample_with_border, sampling_grid
from table import OURS, Row, Table
from timing import Function, Sample

IMAGES: Shape = (8, 3, 384, 512)  # FlowNet2 in training
FLOWS: Shape = (8, 2, 384, 512)
FULL_HD: Shape = (1, 3, 1088, 1920)
FEATURES: Shape = (8, 64, 96, 128)  # PWC-Net
# FlowNet2's float32 kernels on an H100. Recorded, not run here.
RECORDED_RESAMPLE = {IMAGES: 282, FULL_HD: 379, FEATURES: 358}
RECORDED_NORM = {IMAGES: 68, FLOWS: 51, FULL_HD: 87}
NORM_FLOORS = {IMAGES: 23, FLOWS: 16, FULL_HD: 30}  # in float32
TARGET_SPEEDUP = 1.3  # over grid_sample on the GPU
GRID_SAMPLE, RECORDED = "grid_sample", "FlowNet2 (recorded)"


def warp_sample(shape: Shape, form: Format, device: str) -> Sample:
    input, grad_output = (form.random(shape, device) for _ in range(2))
    flow = smooth_flow(pixel_grid(shape[0], *shape[2:], device), deviation=8, spacing=32)
    return Sample([input.requires_grad_(), between_pixels(flow).requires_grad_()], grad_output)


def grid_of(flow: Tensor) -> Tensor:
    return sampling_grid(pixel_grid(1, *flow.shape[2:], flow.device) + flow, flow.shape[2:])


def stock_warp(input: Tensor, flow: Tensor) -> Tensor:
    return sample_with_border(input, grid_of(flow))


def with_ready_grid(sample: Sample, dtype: torch.dtype = torch.float32) -> Sample:
    input, flow = sample.inputs
    return Sample([input, grid_of(flow.detach()).to(dtype).requires_grad_()], sample.grad_output)


def resample2d_row(shape: Shape, form: Format) -> Row:
    samples = timing.rotation(partial(warp_sample, shape, form, "cuda"))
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
    row.context["target"] = min(row.measured[name] for name in grids) / TARGET_SPEEDUP
    if form == FLOAT_NCHW:
        row.context[RECORDED] = RECORDED_RESAMPLE[shape]
    return row


def resample2d_table() -> Table:
    cases = [(shape, form) for form in (FLOAT_NCHW, BFLOAT_NCHW) for shape in RECORDED_RESAMPLE]
    cases += [(IMAGES, FLOAT_LAST), (FEATURES, FLOAT_LAST), (FEATURES, BFLOAT_LAST)]
    cases += [(FEATURES, HALF_NCHW)]
    return Table("resample2d (µs)", [resample2d_row(*case) for case in cases])


def norm_sample(shape: Shape, form: Format, device: str) -> Sample:
    grad_output = form.random((shape[0], 1, *shape[2:]), device)
    return Sample([form.random(shape, device).requires_grad_()], grad_output)


def norm_contenders(sample: Sample) -> dict[str, Function]:
    stock = partial(torch.linalg.vector_norm, dim=1, keepdim=True)
    functions = {OURS: channelnorm, "vector_norm": stock}
    timing.check_results(functions, stock, sample)
    return functions


def channelnorm_row(shape: Shape, form: Format) -> Row:
    samples = timing.rotation(partial(norm_sample, shape, form, "cuda"))
    row = device_row(f"{label(shape)}, {form.name}", norm_contenders(samples[0]), samples)
    row.context["floor"] = NORM_FLOORS[shape] * form.dtype.itemsize / 4
    row.context["target"] = 1.5 * row.context["floor"] + 6
    if form == FLOAT_NCHW:
        row.context[RECORDED] = RECORDED_NORM[shape]
    return row


def channelnorm_table() -> Table:
    cases = [(shape, form) for form in (FLOAT_NCHW, BFLOAT_NCHW) for shape in RECORDED_NORM]
    cases += [(IMAGES, HALF_NCHW), (IMAGES, FLOAT_LAST)]
    return Table("channelnorm (µs)", [channelnorm_row(*case) for case in cases])


def grid_sample_row(warp: Function, sample: Sample, rounds: int = 15) -> Row:
    """On the CPU."""
    steps = {
        OURS: partial(sample.step, warp),
        GRID_SAMPLE: partial(with_ready_grid(sample).step, sample_with_border),
    }
    row = steps_row(label(sample.inputs[0].shape), steps, rounds)
    row.context["target"] = row.measured[GRID_SAMPLE]
    return row


def resample2d_cpu_row(shape: Shape) -> Row:
    sample = warp_sample(shape, FLOAT_NCHW, "cpu")
    timing.check_results({OURS: resample2d, GRID_SAMPLE: stock_warp}, stock_warp, sample)
    return grid_sample_row(resample2d, sample)


def on_cpu() -> Iterator[Table]:
    rows = [resample2d_cpu_row(shape) for shape in RECORDED_RESAMPLE]
    yield Table(f"resample2d, {FLOAT_NCHW.name} (ms)", rows)
    samples = {label(shape): norm_sample(shape, FLOAT_NCHW, "cpu") for shape in RECORDED_NORM}
    rows = [cpu_row(name, norm_contenders(sample), sample) for name, sample in samples.items()]
    yield Table(f"channelnorm, {FLOAT_NCHW.name} (ms)", rows)
