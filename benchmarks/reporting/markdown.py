"""Tables of results, and single figures, as Markdown."""

from collections.abc import Callable, Iterable, Sequence

from harness.saved import Results
from harness.table import Row, Table


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    decimals = 2 if ratio < 1.995 else 1 if ratio < 9.95 else 0
    return f"{ratio:.{decimals}f}×"


def grid(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The columns after the first few hold numbers."""
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


def results_markdown(results: Results) -> str:
    return "\n".join([f"Measured on {results.origin()}.\n", *map(table_markdown, results.tables)])


def table_markdown(table: Table) -> str:
    columns = {
        "": [row.label for row in table.rows],
        **_columns(table, lambda row: row.measured),
        **_columns(table, lambda row: row.wall_times, " (wall time)"),
        **_ratio_column(table),
        **_columns(table, lambda row: row.references, " (reference)"),
        **_columns(table, lambda row: row.context),
    }
    lines = zip(*columns.values(), strict=True)
    notes = "".join(f"\n{note}\n" for note in table.notes)
    return f"### {table.title}\n\n{grid(list(columns), lines)}{notes}"


def _columns(
    table: Table, figures_of: Callable[[Row], dict[str, float]], suffix: str = ""
) -> dict[str, list[str]]:
    """One for every name that some row has, in order of appearance."""
    rows = [figures_of(row) for row in table.rows]
    return {name + suffix: [figure(row.get(name)) for row in rows] for row in rows for name in row}


def _ratio_column(table: Table) -> dict[str, list[str]]:
    comparisons = [row.against_best_peer() for row in table.rows]
    cells = [f"**{best.ratio:.2f}×**" if best else "" for best in comparisons]
    return {"best peer / ours": cells} if any(cells) else {}
