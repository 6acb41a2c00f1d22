"""How our time and memory grow when a workload does."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar, cast

import torch

from harness import timing
from harness.baselines import in_one_line
from harness.formats import Shape
from harness.table import MEMORY_GROWTH, TIME_GROWTH, WORK_GROWTH, Row, Table
from harness.timing import Function, Sample

Result = TypeVar("Result")
Sizes = TypeVar("Sizes", bound=tuple[int, ...])

PIXELS = "pixels"
ROUNDS = 5
LEAST_RESIDENT_BYTES = 1e6  # Linux counts a process's pages in batches


@dataclass(frozen=True)
class Growth:
    """Whole factors, so that rows keep their alignment and the work grows exactly."""

    height: int
    width: int

    @property
    def factor(self) -> int:
        return self.height * self.width

    def of(self, shape: Sizes) -> Sizes:
        """With more pixels in each image."""
        *others, height, width = shape
        return cast(Sizes, (*others, self.height * height, self.width * width))


UNCHANGED, TENFOLD = Growth(1, 1), Growth(5, 2)
Call = tuple[Function, Sample]


@dataclass(frozen=True)
class Case:
    """A workload, grown where a poor algorithm would show."""

    operator: str
    workload: str
    grown: str  # what there is more of
    call: Callable[[Growth, str], Call]  # on a device
    setting: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def label(self) -> str:
        return f"`{self.operator}`, {self.workload}: {self.grown}"

    def deterministic(self) -> "Case":
        """For an operator that then takes other kernels on the GPU."""
        workload = f"{self.workload}, deterministic"
        return replace(self, workload=workload, setting=timing.deterministic_algorithms)


def more_pixels(
    operator: str,
    workload: str,
    shape: Shape,
    function: Function,
    draw: Callable[[Shape, str], Sample],
) -> Case:
    return Case(
        operator,
        workload,
        PIXELS,
        lambda growth, device: (function, draw(growth.of(shape), device)),
    )


def forward_only(*inputs: torch.Tensor) -> Sample:
    return Sample(inputs, grad_output=torch.empty(0))


def growth_table(cases: Iterable[Case], device: str) -> Table:
    if device == "cpu":
        cases = representatives(cases)
        _return_freed_memory_at_once()
    table = Table(f"At {TENFOLD.factor} times the size", [])
    for case in cases:
        try:
            table.rows.append(growth_row(case, device))
        except Exception as error:
            table.notes.append(f"{case.label} failed: {in_one_line(error)}")
    return table


def representatives(cases: Iterable[Case]) -> list[Case]:
    """The first case of each operator."""
    first: dict[str, Case] = {}
    for case in cases:
        first.setdefault(case.operator, case)
    return list(first.values())


def growth_row(case: Case, device: str) -> Row:
    milliseconds, megabytes = cost(case, UNCHANGED, device)
    grown_milliseconds, grown_megabytes = cost(case, TENFOLD, device)
    figures = {
        "time before (ms)": milliseconds,
        "memory before (MB)": megabytes,
        WORK_GROWTH: TENFOLD.factor,
        TIME_GROWTH: grown_milliseconds / milliseconds,
        MEMORY_GROWTH: grown_megabytes / megabytes,
    }
    return Row(case.label, {}, figures)


def cost(case: Case, growth: Growth, device: str) -> tuple[float, float]:
    """Of both passes: the time in ms, and the peak extra memory in MB."""
    if device == "cuda":
        torch.cuda.empty_cache()  # or the blocks of earlier cases would add up
        _cache_filler()  # before the workload, so that it pins none of its blocks
    function, sample = case.call(growth, device)
    timed = _timed_on_gpu if device == "cuda" else _timed_on_cpu
    peak_bytes = timing.peak_extra_bytes if device == "cuda" else _peak_resident_bytes

    def step() -> float:
        output, forward = timed(partial(function, *sample.inputs))
        if not any(tensor.requires_grad for tensor in sample.inputs):
            return forward
        return forward + timed(partial(sample.backward, output))[1]

    with case.setting():
        times = [step() for _ in range(ROUNDS - 1)]
        peak = peak_bytes(lambda: times.append(step()))
    # Faulting in gigabytes now and then takes several times as long, for rounds on end.
    return statistics.median(times) if device == "cuda" else min(times), peak / 1e6


def _timed_on_cpu(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    return work(), 1000 * (time.perf_counter() - start)


def _timed_on_gpu(work: Callable[[], Result]) -> tuple[Result, float]:
    """From a cold L2 cache. A graph would need memory of its own, and cannot hold `nms`."""
    head_start_cycles = 2_000_000
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _cache_filler().sum()
    torch.cuda._sleep(head_start_cycles)  # meanwhile the host queues the work
    start.record()
    result = work()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end)


@cache
def _cache_filler() -> torch.Tensor:
    """As many floats as the L2 cache has bytes."""
    return torch.zeros(torch.cuda.get_device_properties().L2_cache_size, device="cuda")


def _return_freed_memory_at_once() -> None:
    """glibc would keep a small workload's memory, which then neither faults nor counts."""
    mmap_threshold = -3  # M_MMAP_THRESHOLD in malloc.h
    ctypes.CDLL(None).mallopt(mmap_threshold, 128 << 10)


def _peak_resident_bytes(step: Callable[[], object]) -> float:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    step()
    return max(peak() - before, LEAST_RESIDENT_BYTES)
