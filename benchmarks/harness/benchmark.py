"""What a bench_*.py file gives the harness, and how those files are found."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from harness.scaling import Case
from harness.table import Table


@dataclass(frozen=True)
class Benchmark:
    tables: Callable[[str], Iterable[Table]]  # for a device
    scaling_cases: Callable[[], Iterable[Case]] = tuple  # The CPU takes each operator's first.
    # Set if it runs an optional package's kernels: a bad access ends all work on the GPU.
    runs_last: bool = False


def benchmarks_of(family: str) -> list[Benchmark]:
    package = importlib.import_module(f"families.{family}")
    found = [
        importlib.import_module(f"{package.__name__}.{module.name}").BENCHMARK
        for module in pkgutil.iter_modules(package.__path__)
        if module.name.startswith("bench_")
    ]
    return sorted(found, key=lambda benchmark: benchmark.runs_last)


def tables_of(family: str, device: str) -> Iterator[Table]:
    for benchmark in benchmarks_of(family):
        yield from benchmark.tables(device)


def scaling_cases_of(family: str) -> Iterator[Case]:
    for benchmark in benchmarks_of(family):
        yield from benchmark.scaling_cases()
