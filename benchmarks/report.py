"""Rewrites the measured figures in the README and docs/ from benchmarks/results."""

import re
from pathlib import Path

import summary
from chart import speedup_chart
from headlines import headline_table
from saved import FAMILIES, RESULTS, ROOT, Results, load_runs

DOCS = ROOT / "docs"
SERVING_PAGE = DOCS / "serving.md"
CHART = DOCS / "benchmarks" / "speedups.svg"
PAGES = [
    ROOT / "README.md",
    DOCS / "benchmarks.md",
    *(DOCS / "benchmarks" / f"{family}.md" for family in FAMILIES),
    SERVING_PAGE,
]
SUMMARIES = {
    "headlines": lambda: headline_table(load_runs()),
    "overview": lambda: summary.overview(load_runs()),
    "shortfalls": lambda: summary.shortfalls(load_runs()),
    "growth": lambda: summary.growth(load_runs(scaling=True)),
}


def section(name: str) -> str:
    """One of SUMMARIES, or the tables in a file of results."""
    if not name.endswith(".json"):
        return SUMMARIES[name]()
    path = RESULTS / name
    return Results.load(path).markdown() if path.exists() else summary.NO_RESULTS


def current_page(page: Path) -> str:
    """The page, with a new section between each ``<!-- NAME -->`` and ``<!-- end -->``."""
    return re.sub(
        r"(<!-- (\S+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{section(match[2])}{match[3]}",
        page.read_text(),
        flags=re.DOTALL,
    )


def current_files() -> dict[Path, str]:
    return {page: current_page(page) for page in PAGES} | {CHART: speedup_chart(load_runs())}


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text)
