"""correlation and flownet_correlation. bench_raft.py and bench_warping.py have the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from timeit import timeit

import torch
from torch import Tensor

import bench_raft
import bench_warping
import timing
from encoding_ops import functional
from formats import BFLOAT_LAST, BFLOAT_NCHW, FLOAT_LAST, FLOAT_NCHW, HALF_NCHW, Format, Shape
from peers import Notes, Peer
from rows import compiled, cpu_row, device_row
from stock_correlation import shifted_products
from table import OURS, Row, Table
from timing import Sample

EAGER, SAMPLER = "torch", "spatial-correlation-sampler"
CPU_TARGET_SPEEDUPS = {EAGER: 5, SAMPLER: 10}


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

    def target(self, form: Format) -> float:
        in_float32 = 4 * self.floor + 20
        return in_float32 if form.dtype == torch.float32 else in_float32 / 2 + 10

    def sample(self, form: Format, device: str) -> Sample:
        maps = [form.random(self.shape, device).requires_grad_() for _ in range(2)]
        volume = (self.shape[0], *self.patch, *self.shape[2:])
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

    def gpu_peers(self, form: Format) -> dict[str, Peer]:
        # In 16 bits, torch rounds each gradient once for every displacement.
        peers = {EAGER: Peer(self.eager, 1 if form.dtype == torch.float32 else None, slow=True)}
        if self.is_square_volume and form.dtype in bench_raft.LOCALCORR_DTYPES:
            peers["localcorr"] = Peer(self.localcorr)
        if (self, form) == (PWC_LEVEL_2, FLOAT_NCHW):  # it takes most of a minute to compile
            peers["torch.compile"] = Peer(compiled(self.eager))
        return peers

    def device_row(self, label: str, form: Format, notes: Notes) -> Row:
        samples = timing.rotation(partial(self.sample, form, "cuda"))
        first = samples[0]
        expected = timing.check_results({OURS: self.ours}, self.eager, first)
        row = device_row(label, {OURS: self.ours}, samples)
        if self.is_square_volume:
            Peer(self.as_flownet, self.shape[1]).check("flownet_correlation", first, expected)
            row.context["as flownet_correlation"] = sum(
                timing.device_time(self.as_flownet, samples)
            )
        row.context["floor"] = self.floor if form.dtype == torch.float32 else first.traffic_floor()
        row.context["target"] = self.target(form)
        if form == FLOAT_NCHW:
            row.context[f"{SAMPLER} (recorded)"] = self.recorded_sampler
            if self.recorded_flownet2:
                row.context["FlowNet2 (recorded)"] = self.recorded_flownet2
        peers = notes.working(self.gpu_peers(form), label, first, expected)
        notes.add_device_times(row, peers, samples)
        return row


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
    return Table(f"correlation, {form.name} (µs)", rows, notes)


def correlation_variants() -> Table:
    notes = Notes()
    rows = [
        workload.device_row(f"{workload.name}, {form.name}", form, notes)
        for workload in (FLOWNETC, PWC_LEVEL_2)
        for form in (HALF_NCHW, FLOAT_LAST, BFLOAT_LAST)
    ]
    return Table("correlation in other formats (µs)", rows, notes)


def memory() -> Table:
    rows = []
    for workload in WORKLOADS:
        sample = workload.sample(FLOAT_NCHW, "cuda")
        functions = {OURS: workload.ours, EAGER: workload.eager}
        peaks = {name: sample.peak_of_a_pass(call) / 1e6 for name, call in functions.items()}
        limit = sample.grad_output.nbytes + 2 * sum(tensor.nbytes for tensor in sample.inputs)
        rows.append(Row(workload.name, peaks, {"target": limit / 1e6}))
    title = f"correlation, {FLOAT_NCHW.name}: peak extra memory of a pass (MB)"
    return Table(title, rows, quantity="memory")


def on_cpu() -> Table:
    rows, notes = [], Notes()
    for workload in WORKLOADS:
        sample = workload.sample(FLOAT_NCHW, "cpu")
        expected = timing.check_results({OURS: workload.ours}, workload.eager, sample)
        peers = {EAGER: Peer(workload.eager), SAMPLER: Peer(workload.sampler)}
        peers = notes.working(peers, workload.name, sample, expected)
        row = cpu_row(workload.name, {OURS: workload.ours}, sample)
        for name, peer in peers.items():  # a step takes up to minutes, and the check was a warm-up
            row.measured[name] = 1000 * timeit(partial(sample.step, peer.function), number=1)
        row.context["target"] = min(
            row.measured[name] / CPU_TARGET_SPEEDUPS[name] for name in peers
        )
        rows.append(row)
    return Table(f"correlation, {FLOAT_NCHW.name} (ms)", rows, notes)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        yield on_cpu()
        yield bench_raft.on_cpu()
        yield from bench_warping.on_cpu()
        return
    # Those without another package's kernels come first: a bad access ends all work on the GPU.
    yield bench_warping.resample2d_table()
    yield bench_warping.channelnorm_table()
    yield memory()
    yield from map(correlation_table, [BFLOAT_NCHW, FLOAT_NCHW])
    yield correlation_variants()
    yield bench_raft.one_lookup()
    yield from bench_raft.inference()
