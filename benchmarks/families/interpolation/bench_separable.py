"""separable_conv and separable_conv_flow."""

from collections.abc import Iterator

import torch
from torch import Tensor

from encoding_ops import functional
from families.interpolation import stock
from families.interpolation.workloads import (
    EAGER,
    Workload,
    larger_frames,
    operator_table,
    sample_of,
)
from harness.benchmark import Benchmark
from harness.formats import Shape, label
from harness.scaling import Case
from harness.sizes import capped_shape
from harness.table import Table
from harness.timing import Function, Sample

FILTERS: list[Shape] = [(1, 51, 512, 512), (3, 13, 256, 448)]
RECORDED_CONV = dict(zip(FILTERS, (13998, 913), strict=True))
RECORDED_CENTROIDS = dict(zip(FILTERS, (195, 79.8), strict=True))


def filter_pair(shape: Shape) -> list[Tensor]:
    return [torch.randn(capped_shape(shape)).softmax(1) for _ in range(2)]


def convolution(filters: Shape) -> Workload:
    batch, taps, height, width = capped_shape(filters)

    def draw() -> Sample:
        input = torch.randn(batch, 3, height + taps - 1, width + taps - 1)
        return sample_of([input, *filter_pair(filters)], torch.randn(batch, 3, height, width))

    baselines: dict[str, Function] = {EAGER: stock.separable_conv}
    return Workload(f"filters of {label(filters)}", functional.separable_conv, baselines, draw)


def centroids(filters: Shape) -> Workload:
    batch, _, height, width = capped_shape(filters)
    return Workload(
        f"filters of {label(filters)}",
        functional.separable_conv_flow,
        {EAGER: stock.separable_conv_flow, "bmm": stock.separable_conv_flow_by_matmul},
        lambda: sample_of(filter_pair(filters), torch.randn(batch, 2, height, width)),
        backward_reads_inputs=False,  # It needs only each filter's sum and centroid.
    )


OPERATORS = {"separable_conv": convolution, "separable_conv_flow": centroids}


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        for operator, make in OPERATORS.items():
            yield operator_table(operator, device, [make(each).cpu_row() for each in FILTERS])
        return
    rows = [convolution(each).gpu_row(RECORDED_CONV[each], is_slow=True) for each in FILTERS]
    yield operator_table("separable_conv", device, rows)
    rows = [centroids(each).gpu_row(RECORDED_CENTROIDS[each], compile=True) for each in FILTERS]
    yield operator_table("separable_conv_flow", device, rows)


def scaling_cases() -> Iterator[Case]:
    for operator, make in OPERATORS.items():
        for filters in FILTERS:
            yield from larger_frames(operator, make, filters)


BENCHMARK = Benchmark(tables, scaling_cases)
