"""What the interpolation family's benchmarks share: frames, flows, and how a workload is timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from harness import timing
from harness.flows import between_pixels
from harness.formats import BFLOAT_NCHW, FLOAT_LAST, FLOAT_NCHW, Format, Shape, label
from harness.rows import compiled, cpu_row, device_row
from harness.scaling import PIXELS, Call, Case, Growth
from harness.sizes import capped, capped_shape
from harness.table import COMPILED, OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

Frames = tuple[int, int, int]
TRAINING: Frames = (3, 256, 448)  # DAIN's
FULL_HD: Frames = (1, 1088, 1920)
IMAGES = [(frames, channels) for frames in (TRAINING, FULL_HD) for channels in (3, 64)]
OTHER_FORMATS = [BFLOAT_NCHW, FLOAT_LAST]
EAGER = "torch"  # the form in stock.py: a chain of many operators, and so a reference
RECORDED = "DAIN (recorded)"  # its float32 kernels on an H100, in µs. Not run here.


@dataclass
class Workload:
    label: str
    ours: Function
    baselines: dict[str, Function]
    draw: Callable[[], Sample]  # on the default device
    scatters: bool = False  # so on the GPU, deterministic algorithms take other kernels
    backward_reads_inputs: bool = True

    def sample(self, device: str) -> Sample:
        with torch.device(device):
            return self.draw()

    def checked_sample(self, device: str) -> Sample:
        """Checks our results against each baseline, in float32."""
        sample = self.sample(device)
        results = sample.step(self.ours)
        wide = Sample(
            [x.detach().float().requires_grad_(x.requires_grad) for x in sample.inputs],
            sample.grad_output.float(),
        )
        for baseline in self.baselines.values():
            timing.check_against(OURS, results, wide.step(baseline), sample.inputs[0].dtype)
        return sample

    def gpu_samples(self) -> list[Sample]:
        self.checked_sample("cuda")
        return timing.rotation(partial(self.sample, "cuda"))

    def our_gpu_row(self, samples: list[Sample]) -> Row:
        row = device_row(self.label, {OURS: self.ours}, samples)
        if self.scatters:
            with timing.deterministic_algorithms():
                row.context["deterministic"] = sum(timing.device_time(self.ours, samples, 5))
        row.context["floor"] = samples[0].traffic_floor(self.backward_reads_inputs)
        return row

    def gpu_row(
        self, recorded: float | None = None, compile: bool = False, is_slow: bool = False
    ) -> Row:
        samples = self.gpu_samples()
        row = self.our_gpu_row(samples)
        baselines = dict(self.baselines)
        if compile:
            baselines[COMPILED] = compiled(baselines[EAGER])
        for name, baseline in baselines.items():
            if name == COMPILED:
                expected = samples[0].step(self.ours)
                timing.check_against(name, samples[0].step(baseline), expected, expected[0].dtype)
            passes = timing.device_time(baseline, samples[:1] if is_slow else samples, replays=5)
            row.measured[name] = sum(passes)
        if recorded:
            row.context[RECORDED] = recorded
        return row.mark_references(EAGER)

    def cpu_row(self) -> Row:
        functions = {OURS: self.ours, **self.baselines}
        row = cpu_row(self.label, functions, self.checked_sample("cpu"), rounds=5)
        return row.mark_references(EAGER)


def operator_table(operator: str, device: str, rows: list[Row], subject: str = "") -> Table:
    subject = subject or f"`{operator}`"
    if device == "cpu":
        return wall_time_table(subject, f"{operator}, {FLOAT_NCHW.name} (ms)", rows)
    return device_time_table(subject, f"{operator} (µs)", rows)


def larger_frames(
    operator: str, make: Callable[..., Workload], size: tuple[int, ...]
) -> Iterator[Case]:
    def call(growth: Growth, device: str) -> Call:
        grown = make(growth.of(size))
        return grown.ours, grown.sample(device)

    workload = make(size)
    case = Case(operator, workload.label.removeprefix(f"{operator}, "), PIXELS, call)
    yield case
    if workload.scatters:
        yield case.deterministic()


def shape_of(frames: Frames, channels: int) -> Shape:
    return (frames[0], channels, frames[1], frames[2])


def drawn_shape(frames: Frames, channels: int) -> Shape:
    """Even in the tests, the central tenth of a frame must hold several pixels."""
    return capped_shape(shape_of(frames, channels), side=40)


def random_maps(frames: Frames, channels: int) -> Tensor:
    return torch.randn(drawn_shape(frames, channels))


def smooth_field(frames: Frames, channels: int, bound: float) -> Tensor:
    """Uniform in ±bound about every 128 pixels, and interpolated."""
    batch, _, height, width = drawn_shape(frames, channels)
    knots = bound * (2 * torch.rand(batch, channels, height // 128 + 2, width // 128 + 2) - 1)
    return F.interpolate(knots, (height, width), mode="bilinear", align_corners=True)


def flow_field(frames: Frames, mostly_holes: bool = False) -> Tensor:
    flow = between_pixels(smooth_field(frames, 2, bound=capped(20, 3)))
    if not mostly_holes:
        return flow
    height, width = flow.shape[2:]
    rows, columns = (slice(9 * side // 20, 11 * side // 20) for side in (height, width))
    leaving = torch.full_like(flow, 2 * width)
    leaving[..., rows, columns] = flow[..., rows, columns]
    return leaving


def sample_of(inputs: list[Tensor], grad_output: Tensor) -> Sample:
    return Sample([tensor.requires_grad_() for tensor in inputs], grad_output)


def moving_image(
    ours: Function,
    eager: Function,
    draw_others: Callable[[Frames], list[Tensor]],
    frames: Frames,
    channels: int,
    form: Format = FLOAT_NCHW,
) -> Workload:
    """For an operator that takes an image and a flow. `form` is also the incoming gradient's."""
    shape = drawn_shape(frames, channels)

    def draw() -> Sample:
        flow = flow_field(frames)
        input, grad_output = (form.random(shape, flow.device.type) for _ in range(2))
        return sample_of([input, flow, *draw_others(frames)], grad_output)

    variant = "" if form == FLOAT_NCHW else f", {form.name}"
    return Workload(
        label(shape_of(frames, channels)) + variant, ours, {EAGER: eager}, draw, scatters=True
    )
