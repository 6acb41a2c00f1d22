"""deform_conv2d, beside torchvision's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from families.deformable.convolution import TORCHVISION, Convolution
from harness import rows, timing
from harness.benchmark import Benchmark
from harness.formats import FLOAT_NCHW, HALF_NCHW, Format
from harness.scaling import PIXELS, Call, Case, Growth
from harness.sizes import capped
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Sample

SUBJECT = "`deform_conv2d`"
# The input, the output's channels, and the offset groups.
LAYERS = {
    "ResNet stage 3": ((2, 128, 100, 152), 128, 1),
    "ResNet stage 4": ((2, 256, 50, 76), 256, 1),
    "CenterNet": ((16, 64, 128, 128), 64, 1),
    "EDVR": ((16, 64, 64, 64), 64, 8),
    "BasicVSR++": ((1, 128, 180, 320), 64, 16),
}


def workload(name: str, form: Format = FLOAT_NCHW) -> Convolution:
    (batch, channels, height, width), outputs, heads = LAYERS[name]
    shape = capped(batch, 1), capped(channels, 16), capped(height, 5), capped(width, 6)
    return Convolution(shape, capped(outputs, 8), form, heads)


def plain_time(samples: list[Sample]) -> float:
    """Of a convolution without offsets, which shows what the arithmetic costs."""

    def plain(input: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(input, weight, padding=1)

    inputs = [Sample(sample.inputs[::2], sample.grad_output) for sample in samples]
    return timing.queued_time(plain, inputs)


def gpu_rows(name: str, form: Format) -> tuple[Row, Row]:
    """The time and the memory."""
    work = workload(name, form)
    label = f"{name}, {form.name}"
    samples = timing.rotation(partial(work.sample, "cuda"))
    timing.check_results({OURS: work.ours}, work.by_torchvision, samples[0])
    functions = {OURS: work.ours, TORCHVISION: work.by_torchvision}
    times = {name: timing.queued_time(function, samples) for name, function in functions.items()}
    context = {
        "our forward": timing.forward_time(work.ours, samples),
        "conv2d": plain_time(samples),
    }
    row = Row(label, times, context)
    peaks = {
        contender: timing.peak_extra_bytes(partial(samples[0].step, function)) / 1e6
        for contender, function in functions.items()
    }
    return row, Row(label, peaks)


def cpu_row(name: str) -> Row:
    work = workload(name)
    work = replace(work, shape=(1, *work.shape[1:]))  # torchvision takes seconds for each image
    sample, functions = work.sample("cpu"), {OURS: work.ours, TORCHVISION: work.by_torchvision}
    timing.check_results({OURS: work.ours}, work.by_torchvision, sample)
    return rows.cpu_row(f"{name}, one image", functions, sample, rounds=3)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        measured = [cpu_row(name) for name in LAYERS]
        yield wall_time_table(SUBJECT, "deform_conv2d: forward and backward (ms)", measured)
        return
    both = [gpu_rows(name, form) for form in (FLOAT_NCHW, HALF_NCHW) for name in LAYERS]
    times, peaks = zip(*both, strict=True)
    title = "deform_conv2d: device time of forward and backward (µs)"
    yield device_time_table(SUBJECT, title, list(times))
    yield Table("deform_conv2d: peak extra memory (MB)", list(peaks), quantity="memory")


def scaling_cases() -> Iterator[Case]:
    def larger(growth: Growth, device: str) -> Call:
        work = workload("EDVR")
        work = replace(work, shape=growth.of((capped(2, 1), *work.shape[1:])))
        return work.ours, work.sample(device)

    case = Case("deform_conv2d", "EDVR", PIXELS, larger)
    yield from (case, case.deterministic())


BENCHMARK = Benchmark(tables, scaling_cases)
