"""What is made from the benchmarks' results, and the scaling benchmark's own logic."""

import re
from xml.etree import ElementTree

import pytest
import torch

import encoding_ops
import scaling
import summary
from chart import speedup_chart
from report import current_files
from saved import Results, load_runs
from support import ROOT
from table import MEMORY_GROWTH, OURS, TIME_GROWTH, WORK_GROWTH, Row, Table
from timing import Sample

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def cells(markdown):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()]


@pytest.fixture
def runs():
    times = [
        Row("ahead", {OURS: 1, "slow": 99, "fast": 8}, {"floor": 0.5, "target": 1}),
        Row("behind", {OURS: 8, "fast": 4}, {"floor": 1, "target": 5}),
        Row("alone", {OURS: 1}),
    ]
    peaks = [Row("large", {OURS: 3, "fast": 300}, {"target": 2})]
    tables = [Table("times", times), Table("peaks", peaks, quantity="memory")]
    return {("syncbn", "cuda"): Results("a machine", "abc1234", tables)}


def test_pages_and_chart_are_made_from_the_saved_results():
    stale = [path.name for path, text in current_files().items() if path.read_text() != text]
    assert stale == [], "run python benchmarks/report.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1|\n\n {4}[^\n]*", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_overview_counts_only_times(runs):
    overview = summary.overview(runs)
    assert ["syncbn", "GPU", "3", "2", "2.00×", "0.50×", "2", "4.00×"] in cells(overview)
    assert "abc1234" in overview


def test_shortfalls_cover_time_and_memory(runs):
    lines = [line[3:] for line in cells(summary.shortfalls(runs)) if line[:1] == ["syncbn"]]
    assert lines == [
        ["behind", "8", "4", "100.0%"],
        ["behind", "8", "5", "60.0%"],
        ["large", "3", "2", "50.0%"],
    ]


def test_results_survive_their_file(runs, tmp_path):
    results = runs["syncbn", "cuda"]
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results


def test_chart_has_a_dot_for_each_timed_row_with_a_peer():
    runs = load_runs()
    rows = [row for results in runs.values() for row in results.timed_rows() if row.advantage()]
    assert len(ElementTree.fromstring(speedup_chart(runs)).findall("{*}circle")) == len(rows)


def test_steep_growth_is_listed():
    rows = [
        Row(name, {}, {WORK_GROWTH: 10, TIME_GROWTH: time, MEMORY_GROWTH: memory})
        for name, time, memory in [("linear", 11, 10), ("slow", 90, 10), ("large", 9, 90)]
    ]
    results = Results("a machine", None, [Table("", rows, quantity="other")])
    lines = cells(summary.growth({("syncbn", "cpu"): results}))
    assert [line[1] for line in lines if line[:1] == ["CPU"]] == ["slow", "large"]


def test_scaling_covers_every_operator():
    pytest.importorskip("torchvision")
    from scaling_cases import CASES

    covered = {case.operator for cases in CASES.values() for case in cases()}
    assert covered == set(encoding_ops.functional.__all__) - {"batched_nms"}


def test_scaling_sees_quadratic_memory_and_outlives_a_failure(device, monkeypatch):
    def outer_product(growth, device):
        side = 700 * growth.factor
        vector = torch.ones(side, device=device, requires_grad=True)
        sample = Sample([vector], torch.ones(side, device=device))
        return lambda x: torch.outer(x, x).sum(0), sample

    def broken(growth, device):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(scaling, "_return_freed_memory_at_once", lambda: None)  # it is for good
    cases = [scaling.Case(call.__name__, "", "", call) for call in (broken, outer_product)]
    table = scaling.growth_table(cases, device)
    assert "out of memory" in table.notes[0]
    assert table.rows[0].context[MEMORY_GROWTH] > 20
