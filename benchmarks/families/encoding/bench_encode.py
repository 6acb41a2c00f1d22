"""The Encoding layer and its two halves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from encoding_ops import functional
from encoding_ops.nn import Encoding
from families.encoding import stock
from harness import timing
from harness.benchmark import Benchmark
from harness.formats import BFLOAT_LAST, BFLOAT_NCHW, FLOAT_LAST, FLOAT_NCHW, Format, Shape, label
from harness.rows import compiled, cpu_row, device_row, layer_rows
from harness.scaling import PIXELS, Call, Case, Growth
from harness.sizes import capped_shape
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

# EncNet, EncNet at a 769 crop, and Deep-TEN.
SHAPES: list[Shape] = [(16, 512, 60, 60), (2, 512, 97, 97), (64, 128, 11, 11)]
CODEWORDS = 32
# The stock form of aggregate is one matrix product, so it is a peer. The others are references.
EAGER, PRODUCT = "torch", "bmm"
# PyTorch-Encoding's float32 kernels on an H100, which no longer build. Recorded, not run here.
RECORDED_ORIGINAL = {
    "encode": [53125, 17332, 1592],
    "scaled_l2": [36594, 11612, 1058],
    "aggregate": [16282, 5589, 509],
}
RECORDED_ORIGINAL_MEGABYTES = [385, 126, 17]


@dataclass(frozen=True)
class Workload:
    """scaled_l2 and aggregate take the feature map as (B, N, D): a view of it, in any format."""

    operator: str
    form: Format
    shape: Shape
    codewords: int = CODEWORDS
    autocast: bool = False  # with float32 parameters

    def sample(self, device: str) -> Sample:
        x = self.form.random(capped_shape(self.shape), device)
        rows = x.flatten(2).mT
        images, positions, features = rows.shape
        dtype = torch.float32 if self.autocast else x.dtype
        normal = partial(torch.randn, device=device, dtype=dtype)
        codewords = normal(self.codewords, features) / features**0.5
        # Scales far apart would make the assignments one-hot, and the check of the results idle.
        scale = -0.5 + normal(self.codewords) / features
        table = normal(images, positions, self.codewords)
        encoded = normal(images, self.codewords, features)
        *inputs, grad_output = {
            "encode": (x, codewords, scale, encoded),
            "scaled_l2": (rows, codewords, scale, table),
            "aggregate": (table, rows, codewords, encoded),
        }[self.operator]
        return Sample([tensor.requires_grad_() for tensor in inputs], grad_output)

    def contenders(self, sample: Sample, with_compiler: bool = False) -> dict[str, Function]:
        """Checks their results, except for torch's in 16 bits: its logits are too coarse."""
        eager = getattr(stock, self.operator)
        eager_name = PRODUCT if self.operator == "aggregate" else EAGER
        functions = {OURS: getattr(functional, self.operator), eager_name: eager}
        if with_compiler:
            functions["torch.compile"] = compiled(eager)
        if self.autocast:
            device = sample.grad_output.device.type
            autocast = torch.autocast(device, self.form.dtype, cache_enabled=False)
            functions = {name: autocast(function) for name, function in functions.items()}
        accurate = functions if self.form.dtype == torch.float32 else {OURS: functions[OURS]}
        timing.check_results(accurate, eager, sample)
        return functions

    def device_row(self, name: str, with_compiler: bool = False) -> Row:
        samples = timing.rotation(partial(self.sample, "cuda"))
        first = samples[0]
        row = device_row(name, self.contenders(first, with_compiler), samples)
        row.context["floor"] = first.traffic_floor()
        return row.mark_references(EAGER)


def encode_table(form: Format) -> Table:
    rows = []
    for index, shape in enumerate(SHAPES):
        row = Workload("encode", form, shape).device_row(label(shape), with_compiler=True)
        if form == FLOAT_NCHW:
            row.context["original (recorded)"] = RECORDED_ORIGINAL["encode"][index]
        rows.append(row)
    return device_time_table("`encode`", f"encode, {form.name} (µs)", rows)


def encode_variants() -> Table:
    workload = partial(Workload, "encode", shape=SHAPES[0])
    variants = {
        FLOAT_LAST.name: workload(FLOAT_LAST),
        BFLOAT_LAST.name: workload(BFLOAT_LAST),
        f"{BFLOAT_NCHW.name}, autocast": workload(BFLOAT_NCHW, autocast=True),
        f"{FLOAT_NCHW.name}, 64 codewords": workload(FLOAT_NCHW, codewords=64),
    }
    rows = [variant.device_row(name, with_compiler=True) for name, variant in variants.items()]
    return device_time_table("`encode`", f"encode in other settings, {label(SHAPES[0])} (µs)", rows)


def half_of_the_layer(operator: str) -> Table:
    """On contiguous (B, N, D) rows, which is what callers of the two halves pass."""
    rows = []
    for dtype, form in {"float32": FLOAT_LAST, "bfloat16": BFLOAT_LAST}.items():
        for shape, recorded in zip(SHAPES, RECORDED_ORIGINAL[operator], strict=True):
            row = Workload(operator, form, shape).device_row(f"{label(shape)}, {dtype}")
            if form == FLOAT_LAST:
                row.context["original (recorded)"] = recorded
            rows.append(row)
    return device_time_table(f"`{operator}`", f"{operator} (µs)", rows)


def memory() -> Table:
    rows = []
    for form in (FLOAT_NCHW, BFLOAT_NCHW):
        for shape, recorded in zip(SHAPES, RECORDED_ORIGINAL_MEGABYTES, strict=True):
            workload = Workload("encode", form, shape)
            sample = workload.sample("cuda")
            peaks = {
                name: timing.peak_extra_bytes(partial(sample.step, function)) / 1e6
                for name, function in workload.contenders(sample).items()
            }
            x_megabytes = sample.inputs[0].nbytes / 1e6
            row = Row(f"{label(shape)}, {form.name}", peaks, {"gradient of x": x_megabytes})
            if form == FLOAT_NCHW:
                row.context["original (recorded)"] = recorded
            rows.append(row.mark_references(EAGER))
    return Table("encode, peak extra memory over both passes (MB)", rows, quantity="memory")


class StockEncoding(Encoding):
    def forward(self, x: Tensor) -> Tensor:
        return stock.encode(x, self.codewords, self.scale)


def small_layer(device: str) -> Table:
    shape = images, features, _, _ = (2, 16, 8, 8)
    x = FLOAT_NCHW.random(shape, device).requires_grad_()
    grad_output = torch.randn(images, CODEWORDS, features, device=device)
    layers = {
        OURS: Encoding(features, CODEWORDS, device),
        EAGER: StockEncoding(features, CODEWORDS, device),
    }
    rows = [row.mark_references(EAGER) for row in layer_rows(layers, x, grad_output)]
    return wall_time_table(
        "`Encoding`, tiny input", f"Eager wall time of Encoding, {label(shape)} (µs)", rows
    )


def on_cpu(operator: str, form: Format) -> Table:
    rows = []
    for shape in SHAPES:
        workload = Workload(operator, form, shape)
        sample = workload.sample("cpu")
        row = cpu_row(label(shape), workload.contenders(sample), sample)
        rows.append(row.mark_references(EAGER))
    return wall_time_table(f"`{operator}`", f"{operator}, {form.name} (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        # Not in bfloat16, where torch's matrix products are too slow on most CPUs to compare.
        yield from (on_cpu("encode", form) for form in (FLOAT_NCHW, FLOAT_LAST))
        yield from (on_cpu(operator, FLOAT_LAST) for operator in ("scaled_l2", "aggregate"))
        yield small_layer(device)
        return
    yield from map(encode_table, [FLOAT_NCHW, BFLOAT_NCHW])
    yield encode_variants()
    yield memory()
    yield from map(half_of_the_layer, ["scaled_l2", "aggregate"])
    yield small_layer(device)


def scaling_cases() -> Iterator[Case]:
    def call(workload: Workload, growth: Growth, device: str) -> Call:
        sample = replace(workload, shape=growth.of(workload.shape)).sample(device)
        return getattr(functional, workload.operator), sample

    planar, rows = (FLOAT_NCHW, BFLOAT_NCHW), (FLOAT_LAST, BFLOAT_LAST)
    workloads = [
        Workload(operator, form, shape)
        for operator, forms in {"encode": planar, "scaled_l2": rows, "aggregate": rows}.items()
        for form, shape in product(forms, SHAPES)
    ]
    for workload in [*workloads, replace(workloads[0], codewords=64)]:
        name = f"{label(workload.shape)}, {workload.form.name}, {workload.codewords} codewords"
        yield Case(workload.operator, name, PIXELS, partial(call, workload))


BENCHMARK = Benchmark(tables, scaling_cases)
