"""Peers that may be absent or fail, and must not take a table down with them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import timing
from table import Row
from timing import Function, Sample


@dataclass(frozen=True)
class Peer:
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


class Notes(list[str]):
    """Why a table lacks some figures."""

    def add(self, note: str) -> None:
        if note not in self:
            self.append(note)

    @contextmanager
    def attempt(self, peer: str, workload: str) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            self.add(f"{peer} is absent: `{error.name}` is not installed.")
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            self.add(f"{peer} failed on {workload}: `{type(error).__name__}: {reason}`")

    def working(
        self, peers: dict[str, Peer], workload: str, sample: Sample, expected: Sequence[Tensor]
    ) -> dict[str, Peer]:
        """The peers that run and give the expected results."""
        passed = {}
        for name, peer in peers.items():
            with self.attempt(name, workload):
                peer.check(name, sample, expected)
                passed[name] = peer
        return passed

    def add_device_times(self, row: Row, peers: dict[str, Peer], samples: list[Sample]) -> None:
        for name, peer in peers.items():
            with self.attempt(name, row.label):
                step = partial(samples[0].step, peer.function)
                if _waits_for_the_gpu(step):
                    self.add(f"{name} makes the host wait, so its figures are eager wall times.")
                    row.measured |= timing.wall_times({name: step}, "cuda", calls=10, rounds=5)
                else:
                    inputs, replays = (samples[:2], 5) if peer.slow else (samples, 15)
                    row.measured[name] = sum(timing.device_time(peer.function, inputs, replays))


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
