"""What the interpolation family is timed on, on either device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import stock_interpolation as stock
import timing
from encoding_ops import functional
from flows import between_pixels
from formats import FLOAT_NCHW, Format, Shape, label
from table import OURS
from timing import Function, Sample

Frames = tuple[int, int, int]
TRAINING: Frames = (3, 256, 448)  # DAIN's
FULL_HD: Frames = (1, 1088, 1920)
IMAGES = [(frames, channels) for frames in (TRAINING, FULL_HD) for channels in (3, 64)]
SEPARABLE: list[Shape] = [(1, 51, 512, 512), (3, 13, 256, 448)]  # of a filter
PROJECTIONS = ["flow_projection", "depth_flow_projection", "min_depth_flow_projection"]
FILTER_TAPS = 16
TORCH = "torch"


@dataclass
class Workload:
    label: str
    ours: Function
    peers: dict[str, Function]
    draw: Callable[[], Sample]  # on the default device
    scatters: bool = False  # so on the GPU, deterministic algorithms take other kernels

    def sample(self, device: str) -> Sample:
        with torch.device(device):
            return self.draw()

    def check(self, sample: Sample) -> None:
        """Against each peer, in float32."""
        results = sample.step(self.ours)
        wide = Sample(
            [x.detach().float().requires_grad_(x.requires_grad) for x in sample.inputs],
            sample.grad_output.float(),
        )
        for peer in self.peers.values():
            timing.check_against(OURS, results, wide.step(peer), sample.inputs[0].dtype)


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


def sample_of(inputs: list[Tensor], grad_output: Tensor) -> Sample:
    return Sample([tensor.requires_grad_() for tensor in inputs], grad_output)


def projection(name: str, frames: Frames, fill_holes: bool, mostly_holes: bool) -> Workload:
    is_mean = name != "min_depth_flow_projection"

    def draw() -> Sample:
        sample = sample_of([flow_field(frames, mostly_holes)], torch.randn(maps(frames, 2)))
        if name != "flow_projection":
            inv_depth = smooth_field(maps(frames, 1), 1).exp()
            sample.inputs = [*sample.inputs, inv_depth.requires_grad_(is_mean)]
        return sample

    peer = stock.mean_projection if is_mean else stock.nearest_projection
    variant = ", filled" * fill_holes + ", 99% holes" * mostly_holes
    return Workload(
        f"{name}, {label(maps(frames, 2))}{variant}",
        partial(getattr(functional, name), fill_holes=fill_holes),
        {TORCH: partial(peer, fill_holes=fill_holes)},
        draw,
        scatters=is_mean,
    )


def _moving_image(
    ours: Function,
    peer: Function,
    draw_others: Callable[[Frames], list[Tensor]],
    frames: Frames,
    channels: int,
    form: Format = FLOAT_NCHW,
) -> Workload:
    """`form` is that of the image and of the incoming gradient."""
    shape = maps(frames, channels)

    def draw() -> Sample:
        flow = flow_field(frames)
        input, grad_output = (form.random(shape, flow.device.type) for _ in range(2))
        return sample_of([input, flow, *draw_others(frames)], grad_output)

    variant = "" if form == FLOAT_NCHW else f", {form.name}"
    return Workload(label(shape) + variant, ours, {TORCH: peer}, draw, scatters=True)


filtering = partial(
    _moving_image,
    functional.filter_interpolation,
    stock.filter_interpolation,
    lambda frames: [torch.randn(maps(frames, FILTER_TAPS))],
)
warping = partial(_moving_image, functional.flow_warp, stock.flow_warp, lambda _: [])
splatting = partial(
    _moving_image,
    partial(functional.softsplat, mode="soft"),
    stock.softsplat,
    lambda frames: [smooth_field(maps(frames, 1), 1)],
)


def filter_pair(shape: Shape) -> list[Tensor]:
    return [torch.randn(shape).softmax(1) for _ in range(2)]


def convolution(filters: Shape) -> Workload:
    batch, taps, height, width = filters

    def draw() -> Sample:
        input = torch.randn(batch, 3, height + taps - 1, width + taps - 1)
        return sample_of([input, *filter_pair(filters)], torch.randn(batch, 3, height, width))

    peers: dict[str, Function] = {TORCH: stock.separable_conv}
    return Workload(f"filters of {label(filters)}", functional.separable_conv, peers, draw)


def centroids(filters: Shape) -> Workload:
    batch, _, height, width = filters
    peers: dict[str, Function] = {
        TORCH: stock.separable_conv_flow,
        "torch, matrix product": stock.separable_conv_flow_by_matmul,
    }
    return Workload(
        f"filters of {label(filters)}",
        functional.separable_conv_flow,
        peers,
        lambda: sample_of(filter_pair(filters), torch.randn(batch, 2, height, width)),
    )
