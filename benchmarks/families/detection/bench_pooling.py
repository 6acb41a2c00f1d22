"""roi_align, multiscale_roi_align, roi_pool, roi_sample and roi_crop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from timeit import timeit

import torch
from torch import Tensor

from encoding_ops.nn import MultiScaleRoIAlign
from families.detection import DETECTRON, ENCODING
from families.detection.poolers import (
    Align,
    CornerSample,
    Crop,
    MaxPool,
    MultiScaleAlign,
    Pooling,
)
from harness import timing
from harness.baselines import Baseline, Notes
from harness.benchmark import Benchmark
from harness.formats import FLOAT_NCHW, HALF_LAST, Format
from harness.rows import cpu_row, device_row
from harness.scaling import Call, Case, Growth
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

# The results pass through the L2 cache too, so four sets exceed it four times.
INPUT_SETS = 4
P2, C4, FPN = (4,), (16,), (4, 8, 16, 32)  # strides
SMALL, ANY = (16, 112), (32, 640)  # sides

P2_BOX = Align("P2 box", 256, P2, 1024, SMALL, 7, 110, {DETECTRON: 1558, ENCODING: 1467}, 2)
ALIGN = [
    P2_BOX,
    Align("P2 mask", 256, P2, 256, SMALL, 14, 91, {DETECTRON: 1356, ENCODING: 1264}, 2),
    Align("R50-C4", 1024, C4, 1024, ANY, 14, 568, {DETECTRON: 13260, ENCODING: 12000}),
]
ALIGN_EXTREMES = [
    replace(P2_BOX, name="P2 box, crowded", objects=8, floor=None, recorded={}),
    replace(P2_BOX, name="P2 box, 16 rois", count=16, floor=None, recorded={}),
]
MULTISCALE = [
    MultiScaleAlign("FPN box", 256, FPN, 1024, ANY, 7, 130, sampling_ratio=2),
    MultiScaleAlign("FPN mask", 256, FPN, 256, ANY, 14, 111, sampling_ratio=2),
]
POOL = [
    MaxPool("VGG16", 512, C4, 600, ANY, 7, 90, {DETECTRON: 3908}),
    MaxPool("R50-C4", 1024, C4, 1024, ANY, 14, 1116, {DETECTRON: 16530}),
]
SAMPLE = [
    CornerSample("VGG16", 512, C4, 600, ANY, 8, 62, {DETECTRON: 737}),
    CornerSample("R101", 1024, C4, 256, ANY, 8, 66, {DETECTRON: 650}),
]
CROP = [
    Crop("VGG16", 512, C4, 600, ANY, 14, 172, {DETECTRON: 1813}),
    Crop("R101", 1024, C4, 256, ANY, 14, 158, {DETECTRON: 1586}),
]
POOLERS: dict[str, Sequence[Pooling]] = {
    "roi_align": [*ALIGN, *ALIGN_EXTREMES],
    "multiscale_roi_align": MULTISCALE,
    "roi_pool": POOL,
    "roi_sample": SAMPLE,
    "roi_crop": CROP,
}


def checked_results(workload: Pooling, sample: Sample) -> tuple[Tensor, ...]:
    """The peer's results in float32, after checking ours against them."""
    *maps, coordinates = sample.inputs
    wide = [tensor.detach().float().contiguous().requires_grad_() for tensor in maps]
    grad_output = sample.grad_output.float().contiguous()
    expected = Sample([*wide, coordinates], grad_output).step(workload.peer)
    timing.check_against(OURS, sample.step(workload.ours), expected, maps[0].dtype)
    return expected


def for_a_peer(sample: Sample, coordinate_dtype: torch.dtype) -> Sample:
    """A peer's output is contiguous whatever its input, and so is the gradient that it gets."""
    *maps, coordinates = sample.inputs
    return Sample([*maps, coordinates.to(coordinate_dtype)], sample.grad_output.contiguous())


def under_autocast(function: Function) -> Function:
    def call(*inputs: Tensor) -> Tensor:
        with torch.autocast(inputs[0].device.type, inputs[0].dtype, cache_enabled=False):
            return function(*inputs)

    return call


def gpu_peers(workload: Pooling, form: Format) -> list[tuple[str, Baseline, torch.dtype]]:
    """Each with its name, and the dtype of its coordinates."""
    name = workload.peer_name
    if form.dtype == torch.float32:
        return [(name, Baseline(workload.peer, slow=True), torch.float32)]
    return [
        (f"{name}, 16-bit coordinates", Baseline(workload.peer, None, slow=True), form.dtype),
        (f"{name}, autocast", Baseline(under_autocast(workload.peer), slow=True), torch.float32),
    ]


def our_eager_call(workload: Pooling, sample: Sample, expected: tuple[Tensor, ...]) -> Function:
    """What a wall time compares with the peer. A layer is compared with a layer."""
    if not isinstance(workload, MultiScaleAlign):
        return workload.ours
    layer = workload.through(MultiScaleRoIAlign)
    timing.check_against("our layer", sample.step(layer), expected, sample.inputs[0].dtype)
    return layer


def gpu_row(workload: Pooling, form: Format, notes: Notes) -> Row:
    # The work depends on the rois, and the peers run on fewer sets, so all sets share them.
    coordinates = workload.coordinates("cuda")
    samples = [workload.sample(form, coordinates) for _ in range(INPUT_SETS)]
    expected = checked_results(workload, samples[0])
    row = device_row(f"{workload.name}, {form.name}", {OURS: workload.ours}, samples)
    row.context["our peak (MB)"] = samples[0].peak_of_a_pass(workload.ours) / 1e6

    our_step = partial(samples[0].step, our_eager_call(workload, samples[0], expected))
    for name, peer, coordinate_dtype in gpu_peers(workload, form):
        theirs = [for_a_peer(sample, coordinate_dtype) for sample in samples]
        working = notes.working({name: peer}, row.label, theirs[0], expected)
        notes.add_gpu_times(row, working, theirs, our_step)

    if workload.floor:
        share = 1 if form.dtype == torch.float32 else workload.floor_share_in_16_bits
        row.context["floor"] = share * workload.floor
    if form == FLOAT_NCHW:
        row.context |= workload.recorded
    return row


def gpu_table(operator: str, workloads: Sequence[Pooling]) -> Table:
    notes = Notes()
    forms = (FLOAT_NCHW, HALF_LAST)
    rows = [gpu_row(workload, form, notes) for form in forms for workload in workloads]
    return device_time_table(f"`{operator}`", f"{operator} (µs)", rows, notes)


def pooling_cpu_row(workload: Pooling) -> Row:
    sample = workload.sample(FLOAT_NCHW, workload.coordinates("cpu"))
    checked_results(workload, sample)
    row = cpu_row(workload.name, {OURS: workload.ours}, sample, rounds=5)
    # A step takes seconds, and the check was a warm-up.
    row.measured[workload.peer_name] = 1000 * timeit(partial(sample.step, workload.peer), number=1)
    return row


def cpu_table(operator: str, workloads: Sequence[Pooling]) -> Table:
    chosen = ALIGN if operator == "roi_align" else workloads[:1]
    rows = [pooling_cpu_row(workload) for workload in chosen]
    return wall_time_table(f"`{operator}`", f"{operator}, {FLOAT_NCHW.name} (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    table = cpu_table if device == "cpu" else gpu_table
    return (table(operator, workloads) for operator, workloads in POOLERS.items())


def scaling_cases() -> Iterator[Case]:
    def more_rois(workload: Pooling, form: Format, growth: Growth, device: str) -> Call:
        grown = replace(workload, count=growth.factor * workload.count)
        return grown.ours, grown.sample(form, grown.coordinates(device))

    def more_of_both(workload: Pooling, form: Format, growth: Growth, device: str) -> Call:
        """A search of every roi from every pixel would take a hundred times as long."""
        height, width = growth.of((workload.height, workload.width))
        return more_rois(replace(workload, height=height, width=width), form, growth, device)

    ways = [
        (FLOAT_NCHW, "rois and pixels", more_of_both),
        (HALF_LAST, "rois and pixels", more_of_both),
        (FLOAT_NCHW, "rois", more_rois),
    ]
    for operator, workloads in POOLERS.items():
        for workload, (form, grown, call) in product(workloads, ways):
            name = f"{workload.name}, {form.name}"
            case = Case(operator, name, grown, partial(call, workload, form))
            yield case
            if operator == "roi_pool" and call is more_rois:  # a larger map takes that path anyway
                yield case.deterministic()


BENCHMARK = Benchmark(tables, scaling_cases)
