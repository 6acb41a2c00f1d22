"""Gathers the fair ratios of each operator or model. Every summary is made from these."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import geometric_mean

from harness.saved import MODELS, Runs
from harness.table import Comparison, Row, Table
from reporting.markdown import times

Compare = Callable[[Row], Comparison | None]  # None for a row that does not count


@dataclass
class Speedup:
    """Of one subject on one device."""

    timed_rows: int = 0
    comparisons: list[Comparison] = field(default_factory=list)  # of the rows that count
    clocks: set[str] = field(default_factory=set)

    def add(self, table: Table, label_part: str, compare: Compare) -> None:
        for row in table.rows:
            if label_part not in row.label:
                continue
            self.timed_rows += 1
            if best := compare(row):
                self.comparisons.append(best)
                quantity = "wall time" if best.baseline in row.wall_times else table.quantity
                self.clocks.add(quantity.removesuffix(" time"))

    @property
    def ratios(self) -> list[float]:
        return [comparison.ratio for comparison in self.comparisons]

    @property
    def mean(self) -> float:
        return geometric_mean(self.ratios)

    def range(self) -> str:
        least, most = times(min(self.ratios)), times(max(self.ratios))
        return "" if least == most else f"{least} to {most}"

    def peers(self) -> str:
        """Those that were the best in some row. What follows a comma in a name is a setting."""
        return ", ".join(dict.fromkeys(each.baseline.split(",")[0] for each in self.comparisons))

    def cells(self) -> list[str]:
        """For COLUMNS."""
        rows = f"{len(self.comparisons)} of {self.timed_rows}"
        clocks = ", ".join(sorted(self.clocks))
        return [self.peers(), clocks, f"**{times(self.mean)}**", self.range(), rows]


COLUMNS = ["against", "clock", "speedup", "range", "rows counted"]


def operator_speedups(
    runs: Runs, device: str, label_part: str = "", compare: Compare = Row.against_best_peer
) -> dict[str, Speedup]:
    """By subject. Only rows whose label holds `label_part` are taken."""
    speedups: dict[str, Speedup] = {}
    for (family, run_device), results in runs.items():
        for table in results.tables:
            if run_device == device and family != MODELS and table.is_timed:
                speedups.setdefault(table.subject, Speedup()).add(table, label_part, compare)
    return speedups
