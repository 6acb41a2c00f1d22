"""Turns benchmark results into Markdown. As a program, it rewrites the tables in docs/."""

import json
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

OURS = "ours"
RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SERVING_PAGE = PAGE.with_name("serving.md")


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


@dataclass
class Table:
    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def markdown(self) -> str:
        contenders = _columns(row.measured for row in self.rows)
        notes = _columns(row.context for row in self.rows)
        header = ["", *contenders, *["best peer / ours"] * bool(contenders), *notes]
        lines = [header, ["---"] + ["---:"] * (len(header) - 1)]
        for row in self.rows:
            measured, context = map(row.measured.get, contenders), map(row.context.get, notes)
            advantage = f"**{ratio:.2f}×**" if (ratio := row.advantage()) else ""
            compared = [*map(_figure, measured), advantage] if contenders else []
            lines.append([row.label, *compared, *map(_figure, context)])
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        ratios = [ratio for row in self.rows if (ratio := row.advantage())]
        summary = ""
        if len(ratios) > 3:
            summary = f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}×.\n"
        remarks = "".join(f"\n{note}\n" for note in self.notes)
        return f"### {self.title}\n\n{table}\n{summary}{remarks}"


def _columns(figures: Iterable[dict[str, float]]) -> list[str]:
    """Every name that some row has, in order of appearance."""
    return list(dict.fromkeys(chain.from_iterable(figures)))


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def page_section(results: Path) -> str:
    if not results.exists():
        return "There are no saved results.\n"
    saved = json.loads(results.read_text())
    parts = [f"Measured on {saved['machine']}.\n"]
    for table in saved["tables"]:
        rows = [Row(**row) for row in table["rows"]]
        parts.append(Table(table["title"], rows, table.get("notes", [])).markdown())
    return "\n".join(parts)


def current_page(page: Path = PAGE) -> str:
    """The page, with each ``<!-- NAME.json -->`` section made from that file of results."""
    return re.sub(
        r"(<!-- (\S+\.json) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{page_section(RESULTS / match[2])}{match[3]}",
        page.read_text(),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in (PAGE, SERVING_PAGE):
        path.write_text(current_page(path))
