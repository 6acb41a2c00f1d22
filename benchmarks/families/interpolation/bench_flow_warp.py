"""flow_warp, beside grid_sample."""

from collections.abc import Iterator
from functools import partial

from encoding_ops import functional
from families.interpolation import stock
from families.interpolation.workloads import (
    IMAGES,
    OTHER_FORMATS,
    RECORDED,
    TRAINING,
    Frames,
    larger_frames,
    moving_image,
    operator_table,
)
from harness import timing
from harness.benchmark import Benchmark
from harness.formats import FLOAT_NCHW, Format
from harness.grid_sample import GRID_SAMPLE, cpu_warp_row, sample_with_border, with_ready_grid
from harness.scaling import Case
from harness.table import Row, Table

RECORDED_TIMES = dict(zip(IMAGES, (37.3, 622, 176, 3578), strict=True))

warping = partial(moving_image, functional.flow_warp, stock.flow_warp, lambda _: [])


def gpu_row(frames: Frames, channels: int, form: Format = FLOAT_NCHW) -> Row:
    workload = warping(frames, channels, form)
    samples = workload.gpu_samples()
    row = workload.our_gpu_row(samples)
    ready = [with_ready_grid(sample) for sample in samples]
    row.measured[GRID_SAMPLE] = sum(timing.device_time(sample_with_border, ready))
    if form == FLOAT_NCHW:
        row.context[RECORDED] = RECORDED_TIMES[frames, channels]
    return row


def cpu_row(frames: Frames, channels: int) -> Row:
    workload = warping(frames, channels)
    return cpu_warp_row(workload.label, workload.ours, workload.checked_sample("cpu"), rounds=5)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        rows = [cpu_row(*case) for case in IMAGES]
    else:
        rows = [gpu_row(*case) for case in IMAGES]
        rows += [gpu_row(TRAINING, 64, form) for form in OTHER_FORMATS]
    yield operator_table("flow_warp", device, rows)


def scaling_cases() -> Iterator[Case]:
    for frames, channels in IMAGES:
        yield from larger_frames("flow_warp", partial(warping, channels=channels), frames)


BENCHMARK = Benchmark(tables, scaling_cases)
