"""local_correlation, and the CorrelationPyramid of RAFT that is built on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from encoding_ops.functional import local_correlation
from encoding_ops.nn import CorrelationPyramid
from families.correlation.stock import AllPairs
from harness import timing
from harness.baselines import Baseline, Notes
from harness.benchmark import Benchmark
from harness.flows import pixel_grid, smooth_flow
from harness.formats import (
    BFLOAT_LAST,
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_LAST,
    Format,
    Shape,
)
from harness.rows import cpu_row, device_row
from harness.scaling import Case, more_pixels
from harness.sizes import capped_shape
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

CHANNELS, RADIUS, LEVELS, LOOKUPS = 256, 4, 4, 12
LOCALCORR_DTYPES = (torch.float32, torch.float16)
ALL_PAIRS, RECORDED = "all pairs", "alt_cuda_corr (recorded)"

Lookup = Callable[[Tensor], Tensor]
Block = Callable[[Tensor, Tensor, int, int], Lookup]  # from two maps, the levels and the radius


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    # Of both passes in float32: each is bound by traffic at 3.0 TB/s or arithmetic at 67 TFLOP/s.
    floor: float
    # RAFT's alt_cuda_corr on an H100, with the faster of its two backward kernels. Not run here.
    recorded_lookup: int
    recorded_inference_ms: int

    def maps(self, form: Format, device: str) -> list[Tensor]:
        return [form.random(capped_shape(self.shape), device) for _ in range(2)]

    def coords(self, device: str) -> Tensor:
        batch, _, height, width = capped_shape(self.shape)
        grid = pixel_grid(batch, height, width, device)
        return grid + smooth_flow(grid, deviation=4, spacing=16)

    def sample(self, form: Format, device: str) -> Sample:
        """As in RAFT, the coordinates get no gradient."""
        maps = [tensor.requires_grad_() for tensor in self.maps(form, device)]
        batch, _, *frame = maps[0].shape
        windows = (batch, (2 * RADIUS + 1) ** 2, *frame)
        grad_output = torch.randn(windows, device=device, dtype=form.dtype)
        return Sample([*maps, self.coords(device)], grad_output)


WORKLOADS = [
    Workload("Sintel", (1, CHANNELS, 55, 128), 17, 11429, 171),
    Workload("1080p", (1, CHANNELS, 135, 240), 76, 15230, 229),
    Workload("Things", (6, CHANNELS, 50, 90), 62, 14878, 222),
]


def localcorr_block(fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int) -> Lookup:
    from localcorr import get_localcorr_block

    return get_localcorr_block(fmap1, fmap2, num_levels, radius)


def torchvision_block(fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int) -> Lookup:
    from torchvision.models.optical_flow.raft import CorrBlock

    block = CorrBlock(num_levels=num_levels, radius=radius)
    block.build_pyramid(fmap1, fmap2)
    return block.index_pyramid


def one_level(block: Block) -> Function:
    return lambda fmap1, fmap2, coords: block(fmap1, fmap2, 1, RADIUS)(coords)


def ours(fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> Tensor:
    return local_correlation(fmap1, fmap2, coords, RADIUS)


def reference(fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> Tensor:
    return one_level(AllPairs)(fmap1, fmap2, coords) * CHANNELS**0.5


def lookup_row(workload: Workload, form: Format, notes: Notes) -> Row:
    label = f"{workload.name}, {form.name}"
    samples = timing.rotation(partial(workload.sample, form, "cuda"))
    first = samples[0]
    expected = timing.check_results({OURS: ours}, reference, first)
    row = device_row(label, {OURS: ours}, samples)
    row.context["floor"] = workload.floor if form.dtype == torch.float32 else first.traffic_floor()
    if form == FLOAT_LAST:
        row.context[RECORDED] = workload.recorded_lookup
    peers = {ALL_PAIRS: Baseline(one_level(AllPairs), CHANNELS**0.5, slow=True)}
    if form.dtype in LOCALCORR_DTYPES:
        peers["localcorr"] = Baseline(one_level(localcorr_block), CHANNELS**0.5)
    peers = notes.working(peers, label, first, expected)
    notes.add_gpu_times(row, peers, samples, partial(first.step, ours))
    return row


def one_lookup() -> Table:
    notes = Notes()
    forms = (FLOAT_NCHW, FLOAT_LAST, BFLOAT_NCHW, BFLOAT_LAST, HALF_LAST)
    rows = [lookup_row(workload, form, notes) for form in forms for workload in WORKLOADS]
    return device_time_table("`local_correlation`", "local_correlation (µs)", rows, notes)


@torch.no_grad()
def infer(block: Block, maps: list[Tensor], iterates: list[Tensor]) -> Tensor:
    """Builds the pyramid and makes every lookup. Only the last result is kept."""
    fmap1, fmap2 = maps
    look_up = block(fmap1, fmap2, LEVELS, RADIUS)
    for coords in iterates[:-1]:
        look_up(coords)
    return look_up(iterates[-1])


def inference_rows(workload: Workload, notes: Notes) -> tuple[Row, Row]:
    """The time and the memory."""
    maps = workload.maps(FLOAT_NCHW, "cuda")
    iterates = [workload.coords("cuda") for _ in range(LOOKUPS)]
    expected = [infer(AllPairs, [tensor.double() for tensor in maps], iterates[-1:])]
    steps = {OURS: partial(infer, CorrelationPyramid, maps, iterates)}
    timing.check_against(OURS, [steps[OURS]()], expected, torch.float32)
    peers: dict[str, Block] = {
        ALL_PAIRS: AllPairs,
        "torchvision": torchvision_block,
        "localcorr": localcorr_block,
    }
    for name, block in peers.items():
        with notes.attempt(name, workload.name):
            timing.check_against(name, [infer(block, maps, iterates)], expected, torch.float32)
            steps[name] = partial(infer, block, maps, iterates)

    times = timing.wall_times(steps, "cuda", calls=2, rounds=7)
    time = Row(workload.name, {name: microseconds / 1000 for name, microseconds in times.items()})
    time.context[RECORDED] = workload.recorded_inference_ms
    peaks = {name: timing.peak_extra_bytes(step) / 1e6 for name, step in steps.items()}
    return time, Row(workload.name, peaks)


def inference() -> Iterator[Table]:
    notes = Notes()
    times, peaks = zip(*(inference_rows(workload, notes) for workload in WORKLOADS), strict=True)
    title = f"RAFT inference, {LEVELS} levels × {LOOKUPS} lookups, {FLOAT_NCHW.name}"
    subject = "`CorrelationPyramid`, forward only"
    yield wall_time_table(subject, f"{title}: eager wall time (ms)", list(times), notes)
    yield Table(f"{title}: peak extra memory (MB)", list(peaks), quantity="memory")


def on_cpu() -> Table:
    """Only the smallest workload: the others' volumes take gigabytes."""
    workload, rows = WORKLOADS[0], []
    for form in (FLOAT_NCHW, FLOAT_LAST):
        sample = workload.sample(form, "cpu")
        timing.check_results({OURS: ours, ALL_PAIRS: reference}, reference, sample)
        functions = {OURS: ours, ALL_PAIRS: one_level(AllPairs)}
        rows.append(cpu_row(f"{workload.name}, {form.name}", functions, sample, rounds=5))
    return wall_time_table("`local_correlation`", "local_correlation (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        yield on_cpu()
        return
    yield one_lookup()
    yield from inference()


def scaling_cases() -> Iterator[Case]:
    def sample_at(workload: Workload, form: Format, shape: Shape, device: str) -> Sample:
        return replace(workload, shape=shape).sample(form, device)

    for form, workload in product((FLOAT_NCHW, BFLOAT_LAST), WORKLOADS):
        name, draw = f"{workload.name}, {form.name}", partial(sample_at, workload, form)
        yield more_pixels("local_correlation", name, workload.shape, ours, draw)


BENCHMARK = Benchmark(tables, scaling_cases, runs_last=True)
