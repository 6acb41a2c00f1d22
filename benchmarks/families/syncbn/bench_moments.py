"""moments, on batch normalization's shapes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from encoding_ops.functional import moments
from families.syncbn.bench_batch_norm import SHAPES
from harness import timing
from harness.benchmark import Benchmark
from harness.formats import FLOAT_NCHW, Shape, label
from harness.rows import compiled, device_row
from harness.scaling import Case, more_pixels
from harness.sizes import capped_shape
from harness.table import OURS, Table, device_time_table
from harness.timing import Function, Sample

# PyTorch-Encoding's float32 kernels on an H100, for each of SHAPES. Recorded, not run here.
RECORDED_ORIGINAL = [712, 262, 45, 79, 525]


def our_moments(x: Tensor) -> Tensor:
    return torch.stack(moments(x))


def stock_pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean((0, 2, 3)), x.square().mean((0, 2, 3))


def stock_moments(x: Tensor) -> Tensor:
    return torch.stack(stock_pair(x))


def moments_sample(shape: Shape, device: str) -> Sample:
    x = FLOAT_NCHW.random(capped_shape(shape), device).requires_grad_()
    return Sample([x], torch.randn(2, shape[1], device=device))


class UnstackedSample(Sample):
    """For a function that returns the two moments as two tensors."""

    def backward(self, output: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(output, self.inputs, self.grad_output.unbind())

    def step(self, function: Function) -> tuple[Tensor, ...]:
        return self.backward(function(*self.inputs))


def moments_table() -> Table:
    rows = []
    for shape, recorded in zip(SHAPES, RECORDED_ORIGINAL, strict=True):
        samples = timing.rotation(partial(moments_sample, shape, "cuda"))
        functions = {
            OURS: our_moments,
            "torch": stock_moments,
            "torch.compile": compiled(stock_moments),
        }
        timing.check_results(functions, stock_moments, samples[0])
        rows.append(device_row(label(shape), functions, samples).mark_references("torch"))
        unstacked = [UnstackedSample(sample.inputs, sample.grad_output) for sample in samples]
        pairs: dict[str, Function] = {OURS: moments, "torch.compile": compiled(stock_pair)}
        for name, pair in pairs.items():
            rows[-1].context[f"{name}, unstacked"] = sum(timing.device_time(pair, unstacked))
        rows[-1].context["floor"] = FLOAT_NCHW.floor(shape, tensors_moved=3)
        rows[-1].context["original (recorded)"] = recorded
    return device_time_table("`moments`", f"moments, {FLOAT_NCHW.name} (µs)", rows)


def tables(device: str) -> Iterator[Table]:
    if device == "cuda":
        yield moments_table()


def scaling_cases() -> Iterator[Case]:
    for shape in SHAPES:
        yield more_pixels("moments", label(shape), shape, our_moments, moments_sample)


BENCHMARK = Benchmark(tables, scaling_cases)
