"""roi_align, multiscale_roi_align, roi_pool, roi_sample and roi_crop."""

from dataclasses import replace
from functools import partial
from timeit import timeit

import torch
from torch import Tensor

import timing
from encoding_ops.nn import MultiScaleRoIAlign
from formats import FLOAT_NCHW, HALF_LAST, Format
from peers import Notes, Peer
from poolers import (
    DETECTRON,
    ENCODING,
    Align,
    CornerSample,
    Crop,
    MaxPool,
    MultiScaleAlign,
    Pooling,
)
from rows import cpu_row, device_row
from table import OURS, Row, Table
from timing import Function, Sample

# The results pass through the L2 cache too, so four sets exceed it four times.
INPUT_SETS = 4
CPU_TARGET_SPEEDUP = 3  # of roi_align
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


def gpu_peers(workload: Pooling, form: Format) -> list[tuple[str, Peer, torch.dtype]]:
    """Each with its name, and the dtype of its coordinates."""
    name = workload.peer_name
    if form.dtype == torch.float32:
        return [(name, Peer(workload.peer, slow=True), torch.float32)]
    return [
        (f"{name}, 16-bit coordinates", Peer(workload.peer, None, slow=True), form.dtype),
        (f"{name}, autocast", Peer(under_autocast(workload.peer), slow=True), torch.float32),
    ]


def eager_layer_time(layer: Function, sample: Sample, expected: tuple[Tensor, ...]) -> float:
    Peer(layer).check("our layer", sample, expected)
    return timing.wall_times({OURS: partial(sample.step, layer)}, "cuda", calls=10, rounds=5)[OURS]


def gpu_row(workload: Pooling, form: Format, notes: Notes) -> Row:
    # The work depends on the rois, and the peers run on fewer sets, so all sets share them.
    coordinates = workload.coordinates("cuda")
    samples = [workload.sample(form, coordinates) for _ in range(INPUT_SETS)]
    expected = checked_results(workload, samples[0])
    row = device_row(f"{workload.name}, {form.name}", {OURS: workload.ours}, samples)
    if isinstance(workload, MultiScaleAlign):
        layer = workload.through(MultiScaleRoIAlign)
        row.context["our layer, eager"] = eager_layer_time(layer, samples[0], expected)
    row.context["our peak (MB)"] = samples[0].peak_of_a_pass(workload.ours) / 1e6

    for name, peer, coordinate_dtype in gpu_peers(workload, form):
        theirs = [for_a_peer(sample, coordinate_dtype) for sample in samples]
        working = notes.working({name: peer}, row.label, theirs[0], expected)
        notes.add_device_times(row, working, theirs)

    if workload.floor:
        share = 1 if form.dtype == torch.float32 else workload.floor_share_in_16_bits
        row.context["floor"] = share * workload.floor
        if best_peer := row.best_peer():
            row.context["target"] = workload.gpu_target(best_peer, form)
    if form == FLOAT_NCHW:
        row.context |= workload.recorded
    return row


def gpu_table(operator: str, workloads: list[Pooling]) -> Table:
    notes = Notes()
    forms = (FLOAT_NCHW, HALF_LAST)
    rows = [gpu_row(workload, form, notes) for form in forms for workload in workloads]
    return Table(f"{operator} (µs)", rows, notes)


def roi_align_table() -> Table:
    return gpu_table("roi_align", [*ALIGN, *ALIGN_EXTREMES])


def multiscale_roi_align_table() -> Table:
    return gpu_table("multiscale_roi_align", MULTISCALE)


def roi_pool_table() -> Table:
    return gpu_table("roi_pool", POOL)


def roi_sample_table() -> Table:
    return gpu_table("roi_sample", SAMPLE)


def roi_crop_table() -> Table:
    return gpu_table("roi_crop", CROP)


def pooling_cpu_row(operator: str, workload: Pooling) -> Row:
    sample = workload.sample(FLOAT_NCHW, workload.coordinates("cpu"))
    checked_results(workload, sample)
    row = cpu_row(f"{operator}, {workload.name}", {OURS: workload.ours}, sample, rounds=5)
    # A step takes seconds, and the check was a warm-up.
    peer_time = 1000 * timeit(partial(sample.step, workload.peer), number=1)
    row.measured[workload.peer_name] = peer_time
    if isinstance(workload, Align):
        row.context["target"] = peer_time / CPU_TARGET_SPEEDUP
    return row


def on_cpu() -> Table:
    cases = [("roi_align", workload) for workload in ALIGN]
    cases += [("multiscale_roi_align", MULTISCALE[0]), ("roi_pool", POOL[0])]
    cases += [("roi_sample", SAMPLE[0]), ("roi_crop", CROP[0])]
    return Table(f"RoI pooling, {FLOAT_NCHW.name} (ms)", [pooling_cpu_row(*case) for case in cases])
