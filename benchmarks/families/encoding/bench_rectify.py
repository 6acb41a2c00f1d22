"""rectify, beside a multiplication by a ready table of its factors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops.functional import rectify
from harness import timing
from harness.benchmark import Benchmark
from harness.formats import BFLOAT_LAST, FLOAT_NCHW, Format, Shape, label
from harness.rows import cpu_row, device_row
from harness.scaling import PIXELS, Call, Case, Growth
from harness.sizes import capped
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

FORMATS = [FLOAT_NCHW, BFLOAT_LAST]


@dataclass(frozen=True)
class Convolution:
    output_shape: Shape
    input_size: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int
    # PyTorch-Encoding's float32 kernel on an H100, for one pass. Recorded, not run here.
    recorded_original: int = 0

    def arguments(self) -> list[Any]:
        sizes = (self.input_size, self.kernel_size, self.stride, self.padding, self.dilation)
        return [[size, size] for size in sizes]

    def factors(self, like: Tensor) -> Tensor:
        """From counting the taps that fall inside the input."""
        image = torch.ones(1, self.input_size, self.input_size)
        kernel = torch.ones(1, 1, self.kernel_size, self.kernel_size)
        taps = F.conv2d(image, kernel, None, self.stride, self.padding, self.dilation)[0]
        return (kernel.numel() / taps).to(like)

    def sample(self, form: Format, device: str) -> Sample:
        batch, channels, height, width = self.output_shape
        shape = capped(batch, 2), capped(channels, 4), height, width
        output, grad_output = (form.random(shape, device) for _ in range(2))
        return Sample([output.requires_grad_()], grad_output)

    def contenders(self, sample: Sample) -> dict[str, Function]:
        arguments, factors = self.arguments(), self.factors(like=sample.grad_output)
        functions = {OURS: lambda y: rectify(y, *arguments), "mul": lambda y: y * factors}
        timing.check_results(functions, self.reference, sample)
        return functions

    def contenders_in_place(self, sample: Sample) -> dict[str, Function]:
        arguments, factors = self.arguments(), self.factors(like=sample.grad_output)
        functions = {
            OURS: lambda y: torch.ops.encoding._rectify_(y, *arguments),
            "mul_": lambda y: y.mul_(factors),
        }
        on_copies = {name: partial(_on_a_copy, function) for name, function in functions.items()}
        timing.check_results(on_copies, self.reference, sample)
        return functions

    def reference(self, output: Tensor) -> Tensor:
        return output * self.factors(like=output)

    def label(self, form: Format) -> str:
        return f"{label(self.output_shape)}, {form.name}"


def _on_a_copy(function: Function, tensor: Tensor) -> Tensor:
    return function(tensor.clone())


# ResNet-50's stem, ResNeSt-50's stage 1, and its dilated stage 4.
CONVOLUTIONS = [
    Convolution((32, 64, 112, 112), 224, 7, stride=2, padding=3, dilation=1, recorded_original=271),
    Convolution((32, 128, 56, 56), 56, 3, stride=1, padding=1, dilation=1, recorded_original=138),
    Convolution((2, 1024, 60, 60), 60, 3, stride=1, padding=4, dilation=4, recorded_original=80),
]


def out_of_place() -> Table:
    rows = []
    for form in FORMATS:
        for convolution in CONVOLUTIONS:
            samples = timing.rotation(partial(convolution.sample, form, "cuda"))
            row = device_row(convolution.label(form), convolution.contenders(samples[0]), samples)
            row.context["floor"] = form.floor(convolution.output_shape, tensors_moved=4)
            if form == FLOAT_NCHW:
                row.context["original (recorded)"] = 2 * convolution.recorded_original
            rows.append(row)
    return device_time_table("`rectify`", "rectify (µs)", rows)


def border_only() -> Table:
    rows = []
    for form in FORMATS:
        for convolution in CONVOLUTIONS:
            samples = timing.rotation(partial(convolution.sample, form, "cuda"))
            functions = convolution.contenders_in_place(samples[0])
            times = {name: timing.forward_time(call, samples) for name, call in functions.items()}
            row = Row(convolution.label(form), times)
            if form == FLOAT_NCHW:
                row.context["original (recorded)"] = convolution.recorded_original
            rows.append(row)
    title = "rectify in place, as in RFConv2d, forward only (µs)"
    return device_time_table("`rectify` in place, forward only", title, rows)


def on_cpu() -> Table:
    rows = []
    for convolution in CONVOLUTIONS:
        sample = convolution.sample(FLOAT_NCHW, "cpu")
        rows.append(
            cpu_row(label(convolution.output_shape), convolution.contenders(sample), sample)
        )
    return wall_time_table("`rectify`", f"rectify, {FLOAT_NCHW.name} (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        yield on_cpu()
        return
    yield out_of_place()
    yield border_only()


def scaling_cases() -> Iterator[Case]:
    def call(layer: Convolution, form: Format, growth: Growth, device: str) -> Call:
        input_size, *settings = layer.arguments()
        arguments: list[Any] = [list(growth.of(tuple(input_size))), *settings]
        sample = replace(layer, output_shape=growth.of(layer.output_shape)).sample(form, device)
        return lambda output: rectify(output, *arguments), sample

    for form, layer in product(FORMATS, CONVOLUTIONS):
        yield Case("rectify", layer.label(form), PIXELS, partial(call, layer, form))


BENCHMARK = Benchmark(tables, scaling_cases)
