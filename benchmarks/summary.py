"""What the families' results come to, and the rows that fall short."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean

from saved import DEVICES, Runs
from table import MEMORY_GROWTH, OURS, TIME_GROWTH, WORK_GROWTH, Row, figure, grid

NO_RESULTS = "There are no saved results.\n"
TIE = 1.0005  # what would be shown as 0.0% over
# Noise, and a larger workload's leaving a cache, can add this much to linear growth.
GROWTH_TOLERANCE = 1.25


def overview(runs: Runs) -> str:
    lines = []
    for (family, device), results in runs.items():
        rows = results.timed_rows()
        leads = [lead for row in rows if (lead := row.advantage())]
        floors = [share for row in rows if (share := row.share_of("floor"))]
        against_peers = [str(len(leads)), _ratio(geometric_mean, leads), _ratio(min, leads)]
        against_floors = [str(len(floors)), _ratio(geometric_mean, floors)]
        lines.append([family, DEVICES[device], str(len(rows)), *against_peers, *against_floors])
    header = ["family", "device", "timed rows", "with a peer", "best peer / ours", "lowest"]
    header += ["with a floor", "ours / floor"]
    return f"{grid(header, lines, text_columns=2)}\n{_origins(runs)}"


def shortfalls(runs: Runs) -> str:
    """Of time and of memory."""
    behind, missed = [], []
    for (family, device), results in runs.items():
        for table in results.tables:
            for row in table.rows:
                line = [family, DEVICES[device], table.title, row.label, figure(row.measured[OURS])]
                if (lead := row.advantage()) and 1 / lead > TIE:
                    behind.append([*line, figure(row.best_peer()), _excess(1 / lead)])
                if (share := row.share_of("target")) and share > TIE:
                    missed.append([*line, figure(row.context["target"]), _excess(share)])

    def listing(title: str, limit: str, lines: list[list[str]]) -> str:
        header = ["family", "device", "table", "row", OURS, limit, "over by"]
        return f"### {title}\n\n" + (grid(header, lines, text_columns=4) if lines else "None.\n")

    return "\n".join(
        [
            listing("Rows behind their best peer", "best peer", behind),
            listing("Rows that miss their target", "target", missed),
        ]
    )


def growth(runs: Runs) -> str:
    """From the results of the scaling benchmark."""
    if not runs:
        return NO_RESULTS
    lines, steep, failures = [], [], []
    columns = (WORK_GROWTH, TIME_GROWTH, MEMORY_GROWTH)
    for (family, device), results in runs.items():
        rows = [row for table in results.tables for row in table.rows]
        times, peaks = ([row.context[name] for row in rows] for name in columns[1:])
        spreads = [_ratio(of, ratios) for ratios in (times, peaks) for of in (geometric_mean, max)]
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


def _excess(ratio: float) -> str:
    return f"{ratio - 1:.1%}"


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
