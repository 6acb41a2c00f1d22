"""The rows and tables that the benchmarks make, and their Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

OURS = "ours"
WORK_GROWTH, TIME_GROWTH, MEMORY_GROWTH = "growth of work", "growth of time", "growth of memory"


@dataclass
class Row:
    """One workload. Less is better in every figure."""

    label: str
    measured: dict[str, float]  # OURS and the peers
    context: dict[str, float] = field(default_factory=dict)  # floor, target and the like

    def best_peer(self) -> float | None:
        return min((value for name, value in self.measured.items() if name != OURS), default=None)

    def advantage(self) -> float | None:
        """None if no peer can run the workload."""
        best = self.best_peer()
        return None if best is None else best / self.measured[OURS]

    def share_of(self, name: str) -> float | None:
        """Ours over the floor or the target, if the row has one."""
        return self.measured[OURS] / self.context[name] if name in self.context else None


@dataclass
class Table:
    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    quantity: Literal["time", "memory", "other"] = "time"  # of `measured`

    def markdown(self) -> str:
        contenders = _columns(row.measured for row in self.rows)
        notes = _columns(row.context for row in self.rows)
        header = ["", *contenders, *["best peer / ours"] * bool(contenders), *notes]
        lines = []
        for row in self.rows:
            measured, context = map(row.measured.get, contenders), map(row.context.get, notes)
            advantage = f"**{ratio:.2f}×**" if (ratio := row.advantage()) else ""
            compared = [*map(figure, measured), advantage] if contenders else []
            lines.append([row.label, *compared, *map(figure, context)])
        ratios = [ratio for row in self.rows if (ratio := row.advantage())]
        summary = ""
        if len(ratios) > 3:
            summary = f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}×.\n"
        remarks = "".join(f"\n{note}\n" for note in self.notes)
        return f"### {self.title}\n\n{grid(header, lines)}{summary}{remarks}"


def grid(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """A Markdown table. The columns after the first few hold numbers."""
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


def _columns(figures: Iterable[dict[str, float]]) -> list[str]:
    """Every name that some row has, in order of appearance."""
    return list(dict.fromkeys(chain.from_iterable(figures)))


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
