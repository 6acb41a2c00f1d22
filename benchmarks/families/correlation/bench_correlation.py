"""correlation and flownet_correlation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from timeit import timeit

import torch
from torch import Tensor

from encoding_ops import functional
from families.correlation.bench_raft import LOCALCORR_DTYPES
from families.correlation.stock import shifted_products
from harness import timing
from harness.baselines import Baseline, Notes
from harness.benchmark import Benchmark
from harness.formats import (
    BFLOAT_LAST,
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_NCHW,
    Format,
    Shape,
)
from harness.rows import compiled, cpu_row, device_row
from harness.scaling import Case, more_pixels
from harness.sizes import capped, capped_shape
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Sample

SUBJECT = "`correlation`"
EAGER, LOCALCORR, SAMPLER = "torch", "localcorr", "spatial-correlation-sampler"
# The eager form is a Python loop, and localcorr is several times slower than that loop compiled.
REFERENCES = (EAGER, LOCALCORR)


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    # Of both passes in float32: each is bound by traffic at 3.0 TB/s or arithmetic at 67 TFLOP/s.
    floor: float
    # The float32 kernels of spatial-correlation-sampler and FlowNet2 on an H100. Not run here.
    recorded_sampler: int
    recorded_flownet2: int | None
    patch: tuple[int, int] = (9, 9)
    spacing: int = 1
    kernel: int = 1

    @property
    def is_square_volume(self) -> bool:
        return self.patch[0] == self.patch[1] and self.kernel == 1

    @property
    def options(self) -> dict[str, int | tuple[int, int]]:
        return {
            "kernel_size": self.kernel,
            "patch_size": self.patch,
            "padding": self.kernel // 2,
            "dilation_patch": self.spacing,
        }

    def sample(self, form: Format, device: str) -> Sample:
        batch, channels, height, width = capped_shape(self.shape)
        shape = (batch, capped(channels, 8), height, width)
        maps = [form.random(shape, device).requires_grad_() for _ in range(2)]
        volume = (batch, *self.patch, height, width)
        return Sample(maps, torch.randn(volume, device=device, dtype=form.dtype))

    def ours(self, first: Tensor, second: Tensor) -> Tensor:
        return functional.correlation(first, second, **self.options)

    def as_flownet(self, first: Tensor, second: Tensor) -> Tensor:
        reach = self.patch[0] // 2 * self.spacing
        means = functional.flownet_correlation(first, second, reach, 1, reach, 1, self.spacing)
        return means.unflatten(1, self.patch)

    def eager(self, first: Tensor, second: Tensor) -> Tensor:
        return shifted_products(first, second, self.patch, self.spacing, self.kernel)

    def localcorr(self, first: Tensor, second: Tensor) -> Tensor:
        from localcorr import get_localcorr_sampler

        return get_localcorr_sampler(self.patch[0], self.spacing)(first, second)

    def sampler(self, first: Tensor, second: Tensor) -> Tensor:
        from spatial_correlation_sampler import spatial_correlation_sample

        return spatial_correlation_sample(first, second, **self.options)

    def gpu_baselines(self, form: Format) -> dict[str, Baseline]:
        # In 16 bits, torch rounds each gradient once for every displacement.
        baselines = {
            EAGER: Baseline(self.eager, 1 if form.dtype == torch.float32 else None, slow=True)
        }
        if self.is_square_volume and form.dtype in LOCALCORR_DTYPES:
            baselines[LOCALCORR] = Baseline(self.localcorr)
        if (self, form) == (PWC_LEVEL_2, FLOAT_NCHW):  # it takes most of a minute to compile
            baselines["torch.compile"] = Baseline(compiled(self.eager))
        return baselines

    def device_row(self, label: str, form: Format, notes: Notes) -> Row:
        samples = timing.rotation(partial(self.sample, form, "cuda"))
        first = samples[0]
        expected = timing.check_results({OURS: self.ours}, self.eager, first)
        row = device_row(label, {OURS: self.ours}, samples)
        if self.is_square_volume:
            channels = first.inputs[0].shape[1]
            Baseline(self.as_flownet, channels).check("flownet_correlation", first, expected)
            row.context["as flownet_correlation"] = sum(
                timing.device_time(self.as_flownet, samples)
            )
        row.context["floor"] = self.floor if form.dtype == torch.float32 else first.traffic_floor()
        if form == FLOAT_NCHW:
            row.context[f"{SAMPLER} (recorded)"] = self.recorded_sampler
            if self.recorded_flownet2:
                row.context["FlowNet2 (recorded)"] = self.recorded_flownet2
        baselines = notes.working(self.gpu_baselines(form), label, first, expected)
        notes.add_gpu_times(row, baselines, samples, partial(first.step, self.ours))
        return row.mark_references(*REFERENCES)


FLOWNETC = Workload("FlowNetC", (4, 256, 48, 64), 124, 22941, 30414, patch=(21, 21), spacing=2)
PWC_LEVEL_2 = Workload("PWC-Net level 2", (8, 32, 96, 128), 46, 6988, 7261)
WORKLOADS = [
    FLOWNETC,
    PWC_LEVEL_2,
    Workload("PWC-Net level 3", (8, 64, 48, 64), 18, 3531, 3205),
    Workload("PWC-Net level 6", (8, 196, 6, 8), 0.6, 246, 345),
    Workload("PWC-Net at 1080p", (1, 32, 272, 480), 61, 9219, 10953),
    Workload("Stereo", (4, 128, 96, 192), 91, 53741, None, patch=(1, 81)),
    Workload("Patch matching", (4, 64, 48, 64), 9, 6124, None, kernel=3),
]


def correlation_table(form: Format) -> Table:
    notes = Notes()
    rows = [workload.device_row(workload.name, form, notes) for workload in WORKLOADS]
    return device_time_table(SUBJECT, f"correlation, {form.name} (µs)", rows, notes)


def correlation_variants() -> Table:
    notes = Notes()
    rows = [
        workload.device_row(f"{workload.name}, {form.name}", form, notes)
        for workload in (FLOWNETC, PWC_LEVEL_2)
        for form in (HALF_NCHW, FLOAT_LAST, BFLOAT_LAST)
    ]
    return device_time_table(SUBJECT, "correlation in other formats (µs)", rows, notes)


def memory() -> Table:
    rows = []
    for workload in WORKLOADS:
        sample = workload.sample(FLOAT_NCHW, "cuda")
        functions = {OURS: workload.ours, EAGER: workload.eager}
        peaks = {name: sample.peak_of_a_pass(call) / 1e6 for name, call in functions.items()}
        rows.append(Row(workload.name, peaks).mark_references(*REFERENCES))
    title = f"correlation, {FLOAT_NCHW.name}: peak extra memory of a pass (MB)"
    return Table(title, rows, quantity="memory")


def on_cpu() -> Table:
    rows, notes = [], Notes()
    for workload in WORKLOADS:
        sample = workload.sample(FLOAT_NCHW, "cpu")
        expected = timing.check_results({OURS: workload.ours}, workload.eager, sample)
        baselines = {EAGER: Baseline(workload.eager), SAMPLER: Baseline(workload.sampler)}
        baselines = notes.working(baselines, workload.name, sample, expected)
        row = cpu_row(workload.name, {OURS: workload.ours}, sample)
        # A step takes up to minutes, and the check was a warm-up.
        for name, baseline in baselines.items():
            row.measured[name] = 1000 * timeit(partial(sample.step, baseline.function), number=1)
        rows.append(row.mark_references(*REFERENCES))
    return wall_time_table(SUBJECT, f"correlation, {FLOAT_NCHW.name} (ms)", rows, notes)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        yield on_cpu()
        return
    yield memory()
    yield from map(correlation_table, [BFLOAT_NCHW, FLOAT_NCHW])
    yield correlation_variants()


def scaling_cases() -> Iterator[Case]:
    def sample_at(workload: Workload, form: Format, shape: Shape, device: str) -> Sample:
        return replace(workload, shape=shape).sample(form, device)

    for form, workload in product((FLOAT_NCHW, BFLOAT_LAST), WORKLOADS):
        name, draw = f"{workload.name}, {form.name}", partial(sample_at, workload, form)
        yield more_pixels("correlation", name, workload.shape, workload.ours, draw)
        if workload == FLOWNETC:
            yield more_pixels(
                "flownet_correlation", name, workload.shape, workload.as_flownet, draw
            )


BENCHMARK = Benchmark(tables, scaling_cases, runs_last=True)
