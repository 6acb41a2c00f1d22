"""The interpolation family, which runs on the CPU only."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import stock_interpolation as stock
import timing
from bench_warping import grid_sample_row
from encoding_ops import functional
from flows import between_pixels
from formats import FLOAT_NCHW, Shape, label
from report import OURS, Row, Table
from rows import cpu_row
from timing import Function, Sample

Frames = tuple[int, int, int]
TRAINING: Frames = (3, 256, 448)  # DAIN's
FULL_HD: Frames = (1, 1088, 1920)
SEPARABLE: list[Shape] = [(1, 51, 512, 512), (3, 13, 256, 448)]  # of a filter
FILTER_TAPS = 16
TARGET_SPEEDUP = 5
TORCH = "torch"


def maps(frames: Frames, channels: int) -> Shape:
    return (frames[0], channels, frames[1], frames[2])


def smooth_field(shape: Shape, bound: float) -> Tensor:
    """Uniform in ±bound about every 128 pixels, and interpolated."""
    batch, channels, height, width = shape
    knots = bound * (2 * torch.rand(batch, channels, height // 128 + 2, width // 128 + 2) - 1)
    return F.interpolate(knots, (height, width), mode="bilinear", align_corners=True)


def flow_field(frames: Frames, mostly_holes: bool = False) -> Tensor:
    flow = between_pixels(smooth_field(maps(frames, 2), 20))
    if not mostly_holes:
        return flow
    _, height, width = frames
    rows, columns = (slice(9 * side // 20, 11 * side // 20) for side in (height, width))
    leaving = torch.full_like(flow, 2 * width)
    leaving[..., rows, columns] = flow[..., rows, columns]
    return leaving


def sample_of(inputs: list[Tensor], output: Shape) -> Sample:
    return Sample([tensor.requires_grad_() for tensor in inputs], torch.randn(output))


def row_of(name: str, ours: Function, peers: dict[str, Function], sample: Sample) -> Row:
    results = sample.step(ours)
    for peer in peers.values():
        timing.check_against(OURS, results, sample.step(peer), torch.float32)
    del results
    row = cpu_row(name, {OURS: ours, **peers}, sample, rounds=5)
    row.context["target"] = min(row.measured[peer] for peer in peers) / TARGET_SPEEDUP
    return row


def projection_row(name: str, frames: Frames, fill_holes: bool, mostly_holes: bool) -> Row:
    sample = sample_of([flow_field(frames, mostly_holes)], maps(frames, 2))
    is_mean = name != "min_depth_flow_projection"
    if name != "flow_projection":
        inv_depth = smooth_field(maps(frames, 1), 1).exp()
        sample.inputs = [*sample.inputs, inv_depth.requires_grad_(is_mean)]
    ours, peer = (
        partial(function, fill_holes=fill_holes)
        for function in (
            getattr(functional, name),
            stock.mean_projection if is_mean else stock.nearest_projection,
        )
    )
    variant = ", filled" * fill_holes + ", 99% holes" * mostly_holes
    return row_of(f"{name}, {label(maps(frames, 2))}{variant}", ours, {TORCH: peer}, sample)


def projection_rows() -> list[Row]:
    names = ["flow_projection", "depth_flow_projection", "min_depth_flow_projection"]
    cases = [(TRAINING, False, False), (FULL_HD, True, False), (FULL_HD, True, True)]
    return [projection_row(name, *case) for name in names for case in cases]


def filter_row(frames: Frames, channels: int) -> Row:
    shape = maps(frames, channels)
    inputs = [torch.randn(shape), flow_field(frames), torch.randn(maps(frames, FILTER_TAPS))]
    peers: dict[str, Function] = {TORCH: stock.filter_interpolation}
    return row_of(label(shape), functional.filter_interpolation, peers, sample_of(inputs, shape))


def warp_row(frames: Frames, channels: int) -> Row:
    shape = maps(frames, channels)
    sample = sample_of([torch.randn(shape), flow_field(frames)], shape)
    results, expected = (sample.step(form) for form in (functional.flow_warp, stock.flow_warp))
    timing.check_against(OURS, results, expected, torch.float32)
    return grid_sample_row(functional.flow_warp, sample, rounds=5)


def splat_row(frames: Frames, channels: int) -> Row:
    shape = maps(frames, channels)
    inputs = [torch.randn(shape), flow_field(frames), smooth_field(maps(frames, 1), 1)]
    ours = partial(functional.softsplat, mode="soft")
    return row_of(label(shape), ours, {TORCH: stock.softsplat}, sample_of(inputs, shape))


def filter_pair(shape: Shape) -> list[Tensor]:
    return [torch.randn(shape).softmax(1) for _ in range(2)]


def conv_row(filters: Shape) -> Row:
    batch, taps, height, width = filters
    input = torch.randn(batch, 3, height + taps - 1, width + taps - 1)
    sample = sample_of([input, *filter_pair(filters)], (batch, 3, height, width))
    peers: dict[str, Function] = {TORCH: stock.separable_conv}
    return row_of(f"filters of {label(filters)}", functional.separable_conv, peers, sample)


def centroid_row(filters: Shape) -> Row:
    batch, _, height, width = filters
    sample = sample_of(filter_pair(filters), (batch, 2, height, width))
    peers: dict[str, Function] = {
        TORCH: stock.separable_conv_flow,
        "torch, matrix product": stock.separable_conv_flow_by_matmul,
    }
    return row_of(f"filters of {label(filters)}", functional.separable_conv_flow, peers, sample)


def tables(device: str) -> Iterator[Table]:
    if device != "cpu":
        return

    def table(name: str, rows: list[Row]) -> Table:
        return Table(f"{name}, {FLOAT_NCHW.name} (ms)", rows)

    images = [(frames, channels) for frames in (TRAINING, FULL_HD) for channels in (3, 64)]
    # At 1080p with 196 channels, torch's form would keep 26 GB for backward.
    filtered = [(TRAINING, 3), (TRAINING, 196), (FULL_HD, 3)]
    yield table("the projections", projection_rows())
    yield table("filter_interpolation", [filter_row(*case) for case in filtered])
    yield table("flow_warp", [warp_row(*case) for case in images])
    yield table("softsplat", [splat_row(*case) for case in images])
    yield table("separable_conv", [conv_row(filters) for filters in SEPARABLE])
    yield table("separable_conv_flow", [centroid_row(filters) for filters in SEPARABLE])
