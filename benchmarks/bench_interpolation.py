"""The interpolation family."""

from collections.abc import Iterator
from functools import partial

import interpolation_workloads as workloads
import timing
from bench_warping import GRID_SAMPLE, grid_sample_row, with_ready_grid
from formats import BFLOAT_NCHW, FLOAT_LAST, FLOAT_NCHW, Format, Shape
from interpolation_workloads import (
    FULL_HD,
    IMAGES,
    PROJECTIONS,
    SEPARABLE,
    TORCH,
    TRAINING,
    Frames,
    Workload,
)
from rows import compiled, cpu_row, device_row
from stock_correlation import sample_with_border
from table import OURS, Row, Table
from timing import Sample

CPU_SPEEDUP = 5
COMPILED, RECORDED = "torch.compile", "DAIN (recorded)"
# DAIN's float32 kernels on an H100, forward plus backward. Recorded, not run here.
RECORDED_PROJECTIONS = {  # filled: in training, at 1080p, and with 99% holes
    "flow_projection": (68.8, 232.8, 2637),
    "depth_flow_projection": (88.1, 304, 2696),
    "min_depth_flow_projection": (71.5, 291.2, 2747),
}
RECORDED_FILTER = {
    (TRAINING, 3): 188.1,
    (TRAINING, 196): 9878,
    (FULL_HD, 3): 915,
    (FULL_HD, 196): 48430,
}
RECORDED_WARP = dict(zip(IMAGES, (37.3, 622, 176, 3578), strict=True))
RECORDED_CONV = dict(zip(SEPARABLE, (13998, 913), strict=True))
RECORDED_CENTROIDS = dict(zip(SEPARABLE, (195, 79.8), strict=True))
OTHER_FORMATS = [BFLOAT_NCHW, FLOAT_LAST]


def checked_samples(workload: Workload) -> list[Sample]:
    workload.check(workload.sample("cuda"))
    return timing.rotation(partial(workload.sample, "cuda"))


def our_row(workload: Workload, samples: list[Sample]) -> Row:
    row = device_row(workload.label, {OURS: workload.ours}, samples)
    if workload.scatters:
        with timing.deterministic_algorithms():
            row.context["deterministic"] = sum(timing.device_time(workload.ours, samples, 5))
    row.context["floor"] = samples[0].traffic_floor()
    return row


def gpu_row(workload: Workload, compile: bool = False, is_slow: bool = False) -> Row:
    samples = checked_samples(workload)
    row = our_row(workload, samples)
    peers = workload.peers | ({COMPILED: compiled(workload.peers[TORCH])} if compile else {})
    for name, peer in peers.items():
        if name == COMPILED:
            expected = samples[0].step(workload.ours)
            timing.check_against(name, samples[0].step(peer), expected, expected[0].dtype)
        passes = timing.device_time(peer, samples[:1] if is_slow else samples, replays=5)
        row.measured[name] = sum(passes)
    return row


def projection_rows(name: str) -> list[Row]:
    training = gpu_row(workloads.projection(name, TRAINING, True, False))
    full_hd = gpu_row(workloads.projection(name, FULL_HD, True, False), compile=True)
    holes = gpu_row(workloads.projection(name, FULL_HD, True, True))
    for row, recorded in zip((training, full_hd, holes), RECORDED_PROJECTIONS[name], strict=True):
        row.context["target"] = 1.5 * full_hd.measured[OURS] if row is holes else recorded / 1.5
        row.context[RECORDED] = recorded
    return [training, full_hd, holes]


def filter_row(frames: Frames, channels: int, form: Format = FLOAT_NCHW) -> Row:
    workload = workloads.filtering(frames, channels, form)
    if form != FLOAT_NCHW:
        return our_row(workload, checked_samples(workload))
    row = gpu_row(workload, compile=(frames, channels) == (FULL_HD, 3), is_slow=channels > 3)
    row.context["target"] = RECORDED_FILTER[frames, channels] / (2 if channels == 3 else 4)
    row.context[RECORDED] = RECORDED_FILTER[frames, channels]
    return row


def warp_row(frames: Frames, channels: int, form: Format = FLOAT_NCHW) -> Row:
    workload = workloads.warping(frames, channels, form)
    samples = checked_samples(workload)
    row = our_row(workload, samples)
    ready = [with_ready_grid(sample) for sample in samples]
    row.measured[GRID_SAMPLE] = sum(timing.device_time(sample_with_border, ready))
    row.context["target"] = row.measured[GRID_SAMPLE] / 1.3
    if form == FLOAT_NCHW:
        row.context[RECORDED] = RECORDED_WARP[frames, channels]
    return row


def splat_row(frames: Frames, channels: int) -> Row:
    row = gpu_row(workloads.splatting(frames, channels), compile=True)
    row.context["target"] = min(row.measured[TORCH], row.measured[COMPILED]) / 2
    return row


def conv_row(filters: Shape) -> Row:
    row = gpu_row(workloads.convolution(filters), is_slow=True)
    row.context["target"] = 750 if filters[1] == 51 else RECORDED_CONV[filters] / 4
    row.context[RECORDED] = RECORDED_CONV[filters]
    return row


def centroid_row(filters: Shape) -> Row:
    row = gpu_row(workloads.centroids(filters), compile=True)
    row.context["target"] = 1.3 * row.context["floor"] + 6
    row.context[RECORDED] = RECORDED_CENTROIDS[filters]
    return row


def on_gpu() -> Iterator[tuple[str, list[Row]]]:
    yield "the projections", [row for name in PROJECTIONS for row in projection_rows(name)]
    rows = [filter_row(*case) for case in RECORDED_FILTER]
    yield "filter_interpolation", rows + [filter_row(TRAINING, 196, f) for f in OTHER_FORMATS]
    rows = [warp_row(*case) for case in IMAGES]
    yield "flow_warp", rows + [warp_row(TRAINING, 64, form) for form in OTHER_FORMATS]
    yield "softsplat", [splat_row(*case) for case in IMAGES]
    yield "separable_conv", [conv_row(filters) for filters in SEPARABLE]
    yield "separable_conv_flow", [centroid_row(filters) for filters in SEPARABLE]


def row_on_cpu(workload: Workload) -> Row:
    sample = workload.sample("cpu")
    workload.check(sample)
    row = cpu_row(workload.label, {OURS: workload.ours, **workload.peers}, sample, rounds=5)
    row.context["target"] = min(row.measured[peer] for peer in workload.peers) / CPU_SPEEDUP
    return row


def warp_row_on_cpu(workload: Workload) -> Row:
    sample = workload.sample("cpu")
    workload.check(sample)
    return grid_sample_row(workload.ours, sample, rounds=5)


def on_cpu() -> Iterator[tuple[str, list[Row]]]:
    cases = [(TRAINING, False, False), (FULL_HD, True, False), (FULL_HD, True, True)]
    projections = [workloads.projection(name, *case) for name in PROJECTIONS for case in cases]
    # At 1080p with 196 channels, torch's form would keep 26 GB for backward.
    filtered = [(TRAINING, 3), (TRAINING, 196), (FULL_HD, 3)]
    yield "the projections", [row_on_cpu(workload) for workload in projections]
    yield "filter_interpolation", [row_on_cpu(workloads.filtering(*case)) for case in filtered]
    yield "flow_warp", [warp_row_on_cpu(workloads.warping(*case)) for case in IMAGES]
    yield "softsplat", [row_on_cpu(workloads.splatting(*case)) for case in IMAGES]
    yield "separable_conv", [row_on_cpu(workloads.convolution(each)) for each in SEPARABLE]
    yield "separable_conv_flow", [row_on_cpu(workloads.centroids(each)) for each in SEPARABLE]


def tables(device: str) -> Iterator[Table]:
    if device == "cuda":
        return (Table(f"{name} (µs)", rows) for name, rows in on_gpu())
    return (Table(f"{name}, {FLOAT_NCHW.name} (ms)", rows) for name, rows in on_cpu())
