"""Baselines that may be absent or fail, and must not take a table down with them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from harness import timing
from harness.table import OURS, Row
from harness.timing import Function, Sample, Steps


@dataclass(frozen=True)
class Baseline:
    function: Function
    # What its results must be multiplied by to be ours. None if they are too coarse to check.
    factor: float | None = 1
    # A step takes milliseconds, so it gets few samples, which can only help it, and few replays.
    slow: bool = False

    def check(self, name: str, sample: Sample, expected: Sequence[Tensor]) -> None:
        results = sample.step(self.function)
        if self.factor is not None:
            scaled = [self.factor * result for result in results]
            timing.check_against(name, scaled, expected, sample.inputs[0].dtype)


def in_one_line(error: Exception) -> str:
    reason = " ".join(str(error).split())[:200]
    return f"`{type(error).__name__}: {reason}`"


class Notes(list[str]):
    """Why a table lacks some figures."""

    def add(self, note: str) -> None:
        if note not in self:
            self.append(note)

    @contextmanager
    def attempt(self, baseline: str, workload: str) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            self.add(f"{baseline} is absent: `{error.name}` is not installed.")
        except Exception as error:
            self.add(f"{baseline} failed on {workload}: {in_one_line(error)}")

    def working(
        self,
        baselines: dict[str, Baseline],
        workload: str,
        sample: Sample,
        expected: Sequence[Tensor],
    ) -> dict[str, Baseline]:
        """Those that run and give the expected results."""
        passed = {}
        for name, baseline in baselines.items():
            with self.attempt(name, workload):
                baseline.check(name, sample, expected)
                passed[name] = baseline
        return passed

    def add_gpu_times(
        self,
        row: Row,
        baselines: dict[str, Baseline],
        samples: list[Sample],
        our_step: Callable[[], object],
    ) -> None:
        """Device times. A baseline that has none gets a wall time, and so does `our_step`."""
        for name, baseline in baselines.items():
            with self.attempt(name, row.label):
                step = partial(samples[0].step, baseline.function)
                if _waits_for_the_gpu(step):
                    steps: Steps = {OURS: our_step, name: step}
                    row.wall_times |= timing.wall_times(steps, "cuda", calls=10, rounds=5)
                else:
                    inputs, replays = (samples[:2], 5) if baseline.slow else (samples, 15)
                    row.measured[name] = sum(timing.device_time(baseline.function, inputs, replays))


def _waits_for_the_gpu(step: Callable[[], object]) -> bool:
    """Such a step cannot be captured in a graph, and trying would spoil later captures."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
