"""Batch normalization in training, with leaky_relu."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as TorchSyncFunction
from torch.testing._internal.distributed.fake_pg import FakeStore

from encoding_ops.functional import syncbn_forward, syncbn_forward_
from encoding_ops.nn import SyncBatchNorm
from harness import timing
from harness.benchmark import Benchmark
from harness.formats import BFLOAT_LAST, BFLOAT_NCHW, FLOAT_LAST, FLOAT_NCHW, Format, Shape, label
from harness.rows import compiled, cpu_row, device_row, layer_rows
from harness.scaling import Case, more_pixels
from harness.sizes import capped_shape
from harness.table import OURS, Row, Table, device_time_table, wall_time_table
from harness.timing import Function, Sample

# ResNet-50's stem, stage 1 and stage 4; PSPNet's head and stem at a 769 crop.
SHAPES: list[Shape] = [
    (32, 64, 112, 112),
    (32, 256, 56, 56),
    (32, 2048, 7, 7),
    (2, 512, 97, 97),
    (2, 64, 385, 385),
]
# PyTorch-Encoding's float32 kernels on an H100, which no longer build. Recorded, not run here.
RECORDED_ORIGINAL = [2181, 1017, 166, 362, 1626]
BATCH_NORM = "batch_norm"


def random_sample(form: Format, shape: Shape, device: str) -> Sample:
    shape = capped_shape(shape)
    weight, bias = torch.rand(shape[1], device=device), torch.randn(shape[1], device=device)
    inputs = [form.random(shape, device), weight + 0.5, bias / 4]
    return Sample([tensor.requires_grad_() for tensor in inputs], form.random(shape, device))


def ours(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, var: Tensor | None
) -> Tensor:
    return syncbn_forward(x, weight, bias, mean, var, activation="leaky_relu")


def ours_in_group(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, var: Tensor | None
) -> Tensor:
    return syncbn_forward(x, weight, bias, mean, var, activation="leaky_relu", group="default")


def stock(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None = None, var: Tensor | None = None
) -> Tensor:
    return F.leaky_relu(F.batch_norm(x, mean, var, weight, bias, training=True), inplace=True)


def stock_in_group(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, group: dist.ProcessGroup
) -> Tensor:
    y = TorchSyncFunction.apply(x, weight, bias, mean, var, 1e-5, 0.1, group, 1)
    return F.leaky_relu(y, inplace=True)


def with_running_tensors(functions: dict[str, Function], sample: Sample) -> dict[str, Function]:
    """Binds them, and checks each function's results."""
    weight = sample.inputs[1]
    mean, var = torch.zeros_like(weight), torch.ones_like(weight)
    bound: dict[str, Function] = {
        name: partial(function, mean=mean, var=var) for name, function in functions.items()
    }
    timing.check_results(bound, stock, sample)
    return bound


def normalization_row(form: Format, shape: Shape, functions: dict[str, Function]) -> Row:
    samples = timing.rotation(partial(random_sample, form, shape, "cuda"))
    row = device_row(label(shape), with_running_tensors(functions, samples[0]), samples)
    row.context["floor"] = form.floor(shape, tensors_moved=5)
    return row


def one_process(form: Format) -> Table:
    rows = []
    for index, shape in enumerate(SHAPES):
        functions = {OURS: ours, BATCH_NORM: stock, "torch.compile": compiled(stock)}
        rows.append(normalization_row(form, shape, functions))
        if form == FLOAT_NCHW:
            rows[-1].context["original (recorded)"] = RECORDED_ORIGINAL[index]
    return device_time_table("`syncbn_forward`", f"One process, {form.name} (µs)", rows)


@contextmanager
def group_without_communication() -> Iterator[None]:
    # Of two ranks, since a single one skips these kernels. Its all_reduce does nothing.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def in_group(form: Format) -> Table:
    with group_without_communication():
        # torch's would gather the statistics of a second rank, which nobody writes.
        stock = partial(stock_in_group, group=dist.new_group([0]))
        functions: dict[str, Function] = {OURS: ours_in_group, "torch.nn.SyncBatchNorm": stock}
        rows = [normalization_row(form, shape, functions) for shape in SHAPES]
    return device_time_table(
        "`syncbn_forward` in a group", f"The kernels used with a group, {form.name} (µs)", rows
    )


def small_layer(device: str) -> Table:
    shape = (2, 16, 8, 8)
    x = FLOAT_NCHW.random(shape, device).requires_grad_()
    grad_output = FLOAT_NCHW.random(shape, device)
    layers = {
        OURS: SyncBatchNorm(shape[1], activation="leaky_relu").to(device),
        "BatchNorm2d + LeakyReLU": nn.Sequential(
            nn.BatchNorm2d(shape[1]), nn.LeakyReLU(inplace=True)
        ).to(device),
    }
    rows = layer_rows(layers, x, grad_output)
    return wall_time_table(
        "`SyncBatchNorm`, tiny input", f"Eager wall time of the layer, {label(shape)} (µs)", rows
    )


def memory() -> Table:
    sample = random_sample(FLOAT_NCHW, SHAPES[1], "cuda")
    x, weight, bias = sample.inputs
    shortcut = torch.randn_like(x)

    def ours_in_place(x: Tensor) -> Tensor:
        return syncbn_forward_(x, weight, bias, None, None, activation="leaky_relu")

    def ours_with_residual(x: Tensor, residual: Tensor | None) -> Tensor:
        return syncbn_forward(
            x, weight, bias, None, None, activation="leaky_relu", residual=residual
        )

    def stock_with_residual(x: Tensor) -> Tensor:
        z = F.batch_norm(x, None, None, weight, bias, training=True)
        return F.leaky_relu(z.add_(shortcut), inplace=True)

    def kept(function: Function) -> float:
        return timing.bytes_kept_for_backward(partial(function, x.clone())) / x.nbytes

    def peak(function: Function) -> float:
        copy = x.clone()
        return timing.peak_extra_bytes(lambda: sample.backward(function(copy))) / x.nbytes

    stock_plain = partial(stock, weight=weight, bias=bias)
    variants: dict[str, tuple[Function, Function]] = {
        "plain": (partial(ours_with_residual, residual=None), stock_plain),
        "with a residual": (partial(ours_with_residual, residual=shortcut), stock_with_residual),
        "in place": (ours_in_place, stock_plain),
    }
    rows = [
        Row(
            name,
            {OURS: kept(mine), BATCH_NORM: kept(theirs)},
            {"our extra peak": peak(mine), "torch's extra peak": peak(theirs)},
        )
        for name, (mine, theirs) in variants.items()
    ]
    return Table("Memory kept for backward (multiples of the input)", rows, quantity="memory")


def on_cpu(form: Format) -> Table:
    rows = []
    for shape in SHAPES:
        sample = random_sample(form, shape, "cpu")
        functions = with_running_tensors({OURS: ours, BATCH_NORM: stock}, sample)
        rows.append(cpu_row(label(shape), functions, sample))
    return wall_time_table("`syncbn_forward`", f"{form.name} (ms)", rows)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        yield from map(on_cpu, [FLOAT_NCHW, FLOAT_LAST, BFLOAT_LAST])
        yield small_layer(device)
        return
    yield from map(one_process, [FLOAT_NCHW, BFLOAT_LAST, BFLOAT_NCHW])
    yield from map(in_group, [FLOAT_NCHW, BFLOAT_LAST])
    yield small_layer(device)
    yield memory()


def scaling_cases() -> Iterator[Case]:
    def in_place(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return syncbn_forward_(x.clone(), weight, bias, None, None, activation="leaky_relu")

    alone = partial(ours, mean=None, var=None)
    with_group = partial(ours_in_group, mean=None, var=None)
    for form, shape in product((FLOAT_NCHW, BFLOAT_LAST), SHAPES):
        name, draw = f"{label(shape)}, {form.name}", partial(random_sample, form)
        yield more_pixels("syncbn_forward", name, shape, alone, draw)
        case = more_pixels("syncbn_forward", f"{name}, with a group", shape, with_group, draw)
        yield replace(case, setting=group_without_communication)
        if (form, shape) == (FLOAT_NCHW, SHAPES[1]):
            yield more_pixels("syncbn_forward_", f"{name}, on a copy", shape, in_place, draw)


BENCHMARK = Benchmark(tables, scaling_cases)
