"""The rows and tables that the benchmarks make, and which of their ratios are fair.

A baseline is whatever is timed beside us. It is a peer if it is compiled or native, and a reference
if it is too weak to measure a speedup against, like a Python loop.
"""

from dataclasses import dataclass, field
from typing import Literal

OURS = "ours"
COMPILED = "torch.compile"
STOCK, COMPILE_TIME = "stock", "compile time, s"  # of whole models
RECORDED_SUFFIX = " (recorded)"  # of a figure that was measured once, and is not run here
WORK_GROWTH, TIME_GROWTH, MEMORY_GROWTH = "growth of work", "growth of time", "growth of memory"

Quantity = Literal["device time", "wall time", "memory", "other"]


@dataclass(frozen=True)
class Comparison:
    """Our figure and a baseline's, taken in the same way."""

    baseline: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


@dataclass
class Row:
    """One workload. Less is better in every figure."""

    label: str
    measured: dict[str, float] = field(default_factory=dict)  # OURS and the peers
    context: dict[str, float] = field(default_factory=dict)  # the floor, recorded times and so on
    references: dict[str, float] = field(default_factory=dict)
    # In a table of device times: peers that a CUDA graph cannot hold, and OURS on their clock.
    wall_times: dict[str, float] = field(default_factory=dict)

    def mark_references(self, *names: str) -> "Row":
        """Moves those baselines out of the peers. An optional one may be absent."""
        for name in names:
            if name in self.measured:
                self.references[name] = self.measured.pop(name)
            elif name in self.wall_times:
                self.references[f"{name}, wall time"] = self.wall_times.pop(name)
        return self

    def against_best_baseline(self) -> Comparison | None:
        """None if there is no baseline, or if we were not timed on the clock of the best one."""
        baselines = self.measured | self.references | self.wall_times
        baselines.pop(OURS, None)
        if not baselines:
            return None
        best = min(baselines, key=baselines.__getitem__)
        same_clock = self.wall_times if best in self.wall_times else self.measured
        return Comparison(best, same_clock[OURS], baselines[best]) if OURS in same_clock else None

    def against_best_peer(self) -> Comparison | None:
        """Also None if a reference beats the peers, since a ratio against them would flatter us."""
        best = self.against_best_baseline()
        return None if best is None or best.baseline in self.references else best

    def against_faster_original(self) -> Comparison | None:
        """Against the recorded time of an original kernel, if one beats the best peer."""
        peer = self.against_best_peer()
        if peer is None or peer.baseline not in self.measured:
            return None
        faster = [
            Comparison(name, peer.ours, time)
            for name, time in self.context.items()
            if name.endswith(RECORDED_SUFFIX) and time < peer.theirs
        ]
        return min(faster, key=lambda comparison: comparison.theirs, default=None)


@dataclass
class Table:
    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    quantity: Quantity = "other"  # of `measured`
    subject: str = ""  # The summary has one line for all the timed tables of a subject.

    @property
    def is_timed(self) -> bool:
        return self.quantity in ("device time", "wall time")


def device_time_table(
    subject: str, title: str, rows: list[Row], notes: list[str] | None = None
) -> Table:
    return Table(title, rows, notes or [], "device time", subject)


def wall_time_table(
    subject: str, title: str, rows: list[Row], notes: list[str] | None = None
) -> Table:
    return Table(title, rows, notes or [], "wall time", subject)
