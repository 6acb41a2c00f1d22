"""The benchmarks' harness and workloads, and what is made from their saved results."""

import importlib
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from torch.overrides import TorchFunctionMode

import encoding_ops
from harness import baselines, random_shapes, scaling, sizes, timing
from harness.benchmark import scaling_cases_of, tables_of
from harness.saved import DEVICES, FAMILIES, Results, load_runs
from harness.table import (
    COMPILE_TIME,
    COMPILED,
    MEMORY_GROWTH,
    OURS,
    STOCK,
    TIME_GROWTH,
    WORK_GROWTH,
    Row,
    Table,
)
from harness.timing import Sample
from report import current_files
from reporting import summary
from reporting.chart import speedup_chart
from reporting.markdown import table_markdown
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def cells(markdown):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()]


@pytest.fixture
def runs():
    times = [
        Row("ahead", {OURS: 1, "slow": 99, "fast": 8}, references={"loop": 500}),
        Row("behind", {OURS: 8, "fast": 4}),
        Row("alone", {OURS: 1}),
        Row("only a loop", {OURS: 1}, references={"loop": 500}),
        Row("a peer behind a loop", {OURS: 3, "slow": 99}, references={"loop": 2}),
    ]
    waiting = [
        Row("timed on both clocks", {OURS: 1}, wall_times={OURS: 10, "waits": 30}),
        Row("timed on one", {OURS: 1, "slow": 99}, wall_times={"waits": 30}),
    ]
    tables = [
        Table("times", times, quantity="device time", subject="op"),
        Table("waiting", waiting, quantity="device time", subject="layer"),
        Table("loops", times[3:4], quantity="device time", subject="new op"),
        Table("peaks", [Row("large", {OURS: 3, "fast": 2})], quantity="memory", subject="op"),
    ]
    steps = [
        Row("small", {OURS: 4, STOCK: 5}),
        Row("large", {OURS: 4, STOCK: 8, COMPILED: 6}, {COMPILE_TIME: 30}),
    ]
    models = [
        Table("steps", steps, quantity="wall time", subject="net"),
        Table("peaks", steps, quantity="memory"),
    ]
    return {
        ("syncbn", "cuda"): Results("a machine", "abc1234", tables),
        ("models", "cuda"): Results("a machine", "abc1234", models),
    }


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


def test_summary_counts_only_times_of_peers_on_our_clock(runs):
    text = summary.operators(runs, "cuda")
    assert [line for line in cells(text)[2:] if line] == [
        ["op", "fast", "device", "**2.0×**", "0.50× to 8.0×", "2 of 5"],
        ["layer", "waits", "wall", "**3.0×**", "", "1 of 2"],
    ]
    assert "No row counts for new op." in text
    assert "abc1234" in text


def test_an_original_kernel_counts_only_where_it_beats_the_peers():
    rows = [
        Row("faster", {OURS: 1, "peer": 9}, {"floor": 0.5, "a (recorded)": 4, "b (recorded)": 3}),
        Row("slower", {OURS: 1, "peer": 9}, {"a (recorded)": 99}),
    ]
    results = Results("a machine", None, [Table("", rows, quantity="device time", subject="op")])
    assert cells(summary.faster_originals({("syncbn", "cuda"): results}))[2:] == [
        ["op", "b (recorded)", "device", "**3.0×**", "", "1 of 2"]
    ]


def test_whole_models_have_their_own_summary(runs):
    assert cells(summary.whole_models(runs))[2:] == [
        ["GPU", "small", "5", "4", "**1.25×**", "", ""],
        ["GPU", "large", "8", "4", "**2.0×**", "6", "30"],
    ]


def test_losses_cover_time_memory_and_references(runs):
    assert [line[2:] for line in cells(summary.losses(runs))[2:]] == [
        ["behind", "fast", "4", "8", "100.0%"],
        ["a peer behind a loop", "loop", "2", "3", "50.0%"],
        ["large", "fast", "2", "3", "50.0%"],
    ]


def test_random_shapes_count_peers_and_references_apart():
    rows = [
        Row("ahead", {OURS: 1, "peer": 2}),
        Row("nearly level", {OURS: 1.05, "peer": 1}),
        Row("behind", {OURS: 3, "peer": 1}),
        Row("a loop", {OURS: 1}, references={"loop": 4}),
    ]
    runs = {
        ("shapes", "cpu"): Results("a machine", None, [Table("", rows, ["broke"], subject="op")])
    }
    assert cells(summary.random_shapes(runs))[2:4] == [
        ["CPU", "peers", "3", "33%", "3.0×"],
        ["CPU", "references", "1", "100%", "0.25×"],
    ]
    behind = summary.random_shapes_behind(runs)
    assert [line[2] for line in cells(behind)[2:] if line] == ["behind"]
    assert "CPU, op: broke" in behind


def test_table_names_each_clock_and_gives_no_ratio_across_two(runs):
    header, _, *lines = cells(table_markdown(runs["syncbn", "cuda"].tables[1]))[2:]
    assert header[1:] == [OURS, "slow", "ours (wall time)", "waits (wall time)", "best peer / ours"]
    assert [line[-1] for line in lines] == ["**3.00×**", ""]


def test_no_saved_time_is_below_its_floor():
    tables = [table for results in load_runs().values() for table in results.tables]
    rows = [row for table in tables for row in table.rows if "floor" in row.context]
    assert rows
    assert [row.label for row in rows if row.measured[OURS] < row.context["floor"]] == []


def test_results_survive_their_file(runs, tmp_path):
    results = runs["syncbn", "cuda"]
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results


def test_chart_has_a_dot_for_each_row_that_counts(runs):
    assert len(ElementTree.fromstring(speedup_chart(runs)).findall("{*}circle")) == 3


def test_chart_gives_the_thread_count():
    assert re.search(r">CPU: [^<]*\d+ threads<", speedup_chart(load_runs()))


def test_steep_growth_is_listed():
    rows = [
        Row(name, {}, {WORK_GROWTH: 10, TIME_GROWTH: time, MEMORY_GROWTH: memory})
        for name, time, memory in [("linear", 11, 10), ("slow", 90, 10), ("large", 9, 90)]
    ]
    results = Results("a machine", None, [Table("", rows)])
    lines = cells(summary.growth({("syncbn", "cpu"): results}))
    assert [line[1] for line in lines if line[:1] == ["CPU"]] == ["slow", "large"]


class GpuIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        keywords = {name: moved(value) for name, value in (kwargs or {}).items()}
        return function(*map(moved, args), **keywords)


@pytest.fixture
def dry_run(monkeypatch):
    """Tensors are small, and each timer makes one call. The checks of the results are real."""
    pytest.importorskip("torchvision")

    def once(work, *arguments):
        work(*arguments)
        return 1.0

    replacements = {
        "rotation": lambda make_sample: [make_sample()],
        "device_time": lambda function, samples, replays=1: (once(samples[0].step, function), 1.0),
        "back_to_back_time": lambda function, samples: once(samples[0].step, function),
        "queued_time": lambda function, samples: once(samples[0].step, function),
        "forward_time": torch.no_grad()(
            lambda function, samples: once(function, *samples[0].inputs)
        ),
        "wall_times": lambda steps, device, calls, rounds, deterministic=(): {
            name: once(step) for name, step in steps.items()
        },
        "peak_extra_bytes": once,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(timing, name, replacement)
    monkeypatch.setattr(sizes, "SHRINK", True)
    monkeypatch.setattr(baselines, "_waits_for_the_gpu", lambda step: False)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for package in ("localcorr", "deformops"):  # Their kernels need a GPU.
        monkeypatch.setitem(sys.modules, package, None)
    # torchvision's roi_pool has no autocast on the CPU. On the GPU, it computes in float32.
    monkeypatch.setattr(
        "families.detection.bench_pooling.under_autocast",
        random_shapes.in_float32,
    )
    # Most CPUs take ten times as long over whole models in 16 bits.
    models = importlib.import_module("families.models.bench_optimize")
    step_of = models.step_of
    monkeypatch.setattr(
        models,
        "step_of",
        lambda model, work, images: step_of(model, replace(work, autocast=None), images),
    )
    # torch's synchronized batch norm has no CPU kernels.
    batch_norm = importlib.import_module("families.syncbn.bench_batch_norm")
    monkeypatch.setattr(
        batch_norm,
        "stock_in_group",
        lambda *inputs, group, **running: batch_norm.stock(*inputs, **running),
    )


@pytest.mark.usefixtures("dry_run")
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("tables_for", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_tables_run_on_the_cpu_and_match_the_saved_ones(family, tables_for):
    with GpuIsTheCpu() if tables_for == "cuda" else nullcontext():
        made = {table.title: table for table in tables_of(family, tables_for)}
    assert [
        note for table in made.values() for note in table.notes if "is absent" not in note
    ] == []
    assert made
    for saved in load_runs().get((family, tables_for), Results("", None)).tables:
        table = made[saved.title]
        assert (table.subject, table.quantity) == (saved.subject, saved.quantity)
        for row, saved_row in zip(table.rows, saved.rows, strict=True):
            assert (row.label, list(row.context)) == (saved_row.label, list(saved_row.context))
            assert not row.references.keys() & saved_row.measured.keys()
            assert not row.measured.keys() & saved_row.references.keys()


def test_a_check_passes_exact_zeros_and_never_an_infinite_expectation():
    zeros = torch.zeros(2)
    timing.check_against("ours", [zeros], [zeros], torch.float32)
    with pytest.raises(AssertionError, match="ours is wrong"):
        timing.check_against("ours", [zeros], [zeros + torch.inf], torch.float32)


def test_a_baseline_that_waits_is_compared_by_wall_time(monkeypatch):
    monkeypatch.setattr(baselines, "_waits_for_the_gpu", lambda step: True)
    monkeypatch.setattr(timing, "wall_times", lambda steps, *_, **__: dict.fromkeys(steps, 50.0))
    row, sample = Row("", {OURS: 1.0}), Sample([], torch.empty(0))
    baselines.Notes().add_gpu_times(row, {"waits": baselines.Baseline(abs)}, [sample], list)
    assert row.against_best_peer().ratio == 1
    assert row.mark_references("waits").against_best_peer() is None


@pytest.mark.usefixtures("dry_run")
def test_scaling_runs_every_operator():
    cases = scaling.representatives(
        case for family in FAMILIES for case in scaling_cases_of(family)
    )
    operators = {case.operator for case in cases}
    assert operators == set(encoding_ops.functional.__all__) - {"batched_nms"}
    for case in cases:
        function, sample = case.call(scaling.TENFOLD, "cpu")
        function(*sample.inputs)


@pytest.mark.usefixtures("dry_run")
def test_random_shapes_cover_every_operator_and_pass_their_checks():
    tables = list(random_shapes.tables("cpu"))
    operators = {table.subject.strip("`") for table in tables if table.rows}
    assert operators == set(encoding_ops.functional.__all__) - {"batched_nms"}
    assert [note for table in tables for note in table.notes] == []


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
