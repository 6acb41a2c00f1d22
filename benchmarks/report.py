"""Rewrites the measured figures in the README and docs/ from benchmarks/results."""

import re
from pathlib import Path

from harness.saved import FAMILIES, RESULTS, ROOT, SHAPES, Results, load_runs
from reporting import summary
from reporting.chart import speedup_chart
from reporting.headlines import headline_table
from reporting.markdown import results_markdown

DOCS = ROOT / "docs"
SERVING_PAGE = DOCS / "serving.md"
CHART = DOCS / "benchmarks" / "speedups.svg"
PAGES = [
    ROOT / "README.md",
    DOCS / "benchmarks.md",
    *(DOCS / "benchmarks" / f"{family}.md" for family in (*FAMILIES, SHAPES)),
    SERVING_PAGE,
]
SUMMARIES = {
    "headlines": lambda: headline_table(load_runs()),
    "models": lambda: summary.whole_models(load_runs()),
    "operators-cuda": lambda: summary.operators(load_runs(), "cuda"),
    "operators-cpu": lambda: summary.operators(load_runs(), "cpu"),
    "faster-originals": lambda: summary.faster_originals(load_runs()),
    "losses": lambda: summary.losses(load_runs()),
    "shapes": lambda: summary.random_shapes(load_runs(families=[SHAPES])),
    "shapes-behind": lambda: summary.random_shapes_behind(load_runs(families=[SHAPES])),
    "growth": lambda: summary.growth(load_runs(scaling=True)),
}


def section(name: str) -> str:
    """One of SUMMARIES, or the tables in a file of results."""
    if not name.endswith(".json"):
        return SUMMARIES[name]()
    path = RESULTS / name
    return results_markdown(Results.load(path)) if path.exists() else summary.NO_RESULTS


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
