"""What the families' results come to, and the rows where we lose."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean, mean

from harness.saved import DEVICES, MODELS, Runs
from harness.table import (
    COMPILE_TIME,
    COMPILED,
    MEMORY_GROWTH,
    OURS,
    STOCK,
    TIME_GROWTH,
    WORK_GROWTH,
    Row,
)
from reporting.markdown import figure, grid, times
from reporting.speedups import COLUMNS, operator_speedups

NO_RESULTS = "There are no saved results.\n"
TIE = 1.0005  # what would be shown as 0.0% over
CLEAR_LOSS = 1.1
# Noise, and a larger workload's leaving a cache, can add this much to linear growth.
GROWTH_TOLERANCE = 1.25


def whole_models(runs: Runs) -> str:
    """Their times in milliseconds: as they come, optimized and compiled."""

    def cells(row: Row) -> list[str]:
        stock, ours = row.measured[STOCK], row.measured[OURS]
        compiled = [row.measured.get(COMPILED), row.context.get(COMPILE_TIME)]
        optional = ["" if value is None else figure(value) for value in compiled]
        return [row.label, figure(stock), figure(ours), f"**{times(stock / ours)}**", *optional]

    lines = [
        [DEVICES[device], *cells(row)]
        for (family, device), results in runs.items()
        for table in results.tables
        for row in table.rows
        if family == MODELS and table.is_timed
    ]
    header = ["stock, ms", "`optimize`, ms", "speedup", f"`{COMPILED}`, ms", COMPILE_TIME]
    return grid(["device", "model", *header], lines, text_columns=2)


def operators(runs: Runs, device: str) -> str:
    speedups = operator_speedups(runs, device)
    lines = [[subject, *each.cells()] for subject, each in speedups.items() if each.comparisons]
    parts = [grid(["operator", *COLUMNS], lines, text_columns=3)]
    if uncounted := [subject for subject, each in speedups.items() if not each.comparisons]:
        parts.append(f"No row counts for {'; '.join(uncounted)}.\n")
    on_device = {key: results for key, results in runs.items() if key[1] == device}
    return "\n".join([*parts, _origins(on_device)])


def faster_originals(runs: Runs) -> str:
    """Our lead in the rows where the best peer is not the strongest known alternative."""
    speedups = operator_speedups(runs, "cuda", compare=Row.against_faster_original)
    lines = [[subject, *each.cells()] for subject, each in speedups.items() if each.comparisons]
    return grid(["operator", *COLUMNS], lines, text_columns=3)


def losses(runs: Runs) -> str:
    """In time or in memory, to a peer or to a reference."""
    lines = []
    for (_, device), results in runs.items():
        for table in results.tables:
            for row in table.rows:
                if (best := row.against_best_baseline()) and 1 / best.ratio > TIE:
                    figures = [figure(best.theirs), figure(best.ours), f"{1 / best.ratio - 1:.1%}"]
                    lines.append([DEVICES[device], table.title, row.label, best.baseline, *figures])
    header = ["device", "table", "row", "against", "theirs", OURS, "over by"]
    return grid(header, lines, text_columns=4) if lines else "We lose no row.\n"


def random_shapes(runs: Runs) -> str:
    """The share of the problems that we win, and the worst one."""
    ratios = defaultdict(list)
    for (_, device), results in runs.items():
        for row in (row for table in results.tables for row in table.rows):
            if best := row.against_best_baseline():
                ratios[device, "references" if row.references else "peers"].append(1 / best.ratio)
    lines = [
        [
            DEVICES[device],
            kind,
            str(len(each)),
            f"{mean(r < 1 for r in each):.0%}",
            times(max(each)),
        ]
        for (device, kind), each in ratios.items()
    ]
    header = ["device", "against", "problems", "we win", "ours / theirs, at worst"]
    return "\n".join([grid(header, lines, text_columns=2), _origins(runs)])


def random_shapes_behind(runs: Runs) -> str:
    """The problems that we lose clearly, and those that could not be timed."""
    lines, failures = [], []
    for (_, device), results in runs.items():
        for table in results.tables:
            where = [DEVICES[device], table.subject]
            failures += [f"- {', '.join(where)}: {note}\n" for note in table.notes]
            for row in table.rows:
                if (best := row.against_best_baseline()) and 1 / best.ratio > CLEAR_LOSS:
                    figures = [figure(best.theirs), figure(best.ours), times(1 / best.ratio)]
                    lines.append([*where, row.label, best.baseline, *figures])
    header = ["device", "operator", "problem", "against", "theirs, ms", "ours, ms", "ours / theirs"]
    return "\n".join([grid(header, lines, text_columns=4), "".join(failures)])


def growth(runs: Runs) -> str:
    """From the results of the scaling benchmark."""
    if not runs:
        return NO_RESULTS
    lines, steep, failures = [], [], []
    columns = (WORK_GROWTH, TIME_GROWTH, MEMORY_GROWTH)
    for (family, device), results in runs.items():
        rows = [row for table in results.tables for row in table.rows]
        durations, peaks = ([row.context[name] for row in rows] for name in columns[1:])
        spreads = [
            _ratio(of, ratios) for ratios in (durations, peaks) for of in (geometric_mean, max)
        ]
        lines.append([family, DEVICES[device], str(len(rows)), *spreads])
        steep += [
            [DEVICES[device], row.label, *(figure(row.context[name]) for name in columns)]
            for row in filter(_outgrows_its_work, rows)
        ]
        failures += [
            f"On the {DEVICES[device]}, {note}\n"
            for table in results.tables
            for note in table.notes
        ]
    header = ["family", "device", "rows", "time grows by", "at most", "memory grows by", "at most"]
    exceptions = (
        f"Rows whose time or memory grows over {GROWTH_TOLERANCE} times as much as the work:"
    )
    exceptions += f"\n\n{grid(['device', 'row', *columns], steep, 2)}" if steep else " none.\n"
    return "\n".join([grid(header, lines, text_columns=2), _origins(runs), exceptions, *failures])


def _outgrows_its_work(row: Row) -> bool:
    most = max(row.context[TIME_GROWTH], row.context[MEMORY_GROWTH])
    return most > GROWTH_TOLERANCE * row.context[WORK_GROWTH]


def _ratio(reduce: Callable[[Iterable[float]], float], ratios: list[float]) -> str:
    return f"{reduce(ratios):.2f}×" if ratios else ""


def _origins(runs: Runs) -> str:
    families = defaultdict(list)
    for (family, device), results in runs.items():
        families[device, results.origin()].append(family)
    lines = []
    for (device, origin), names in families.items():
        is_only_origin = len(names) == sum(device == other for _, other in runs)
        scope = "" if is_only_origin else f" ({', '.join(names)})"
        lines.append(f"- {DEVICES[device]}{scope}: {origin}.\n")
    return "".join(lines)
