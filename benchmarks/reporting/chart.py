"""The chart of every operator's speedups over its best peer, as SVG."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from harness.saved import DEVICES, Runs
from reporting.markdown import times
from reporting.speedups import Speedup, operator_speedups

TITLE = "Speedup over the best compiled or native peer"
LEGEND = "A dot is a workload and a bar is the geometric mean. An empty line has no fair ratio."
CPU_CAVEAT = "On large tensors, much of our lead on the CPU comes from huge pages."
MARGIN, LABELS_WIDTH, AXIS_WIDTH, PANEL_WIDTH = 8, 232, 230, 290
TOP, LINE_HEIGHT, BOTTOM = 84, 19, 50
WIDTH = LABELS_WIDTH + len(DEVICES) * PANEL_WIDTH
# Middle tones and no background, so that it reads on light and dark pages alike.
INK, COLOURS = "#78818c", {"cuda": "#2f81f7", "cpu": "#d9730d"}
TICKS = [factor * 10.0**power for power in range(-2, 5) for factor in (1, 2, 5)]


@dataclass(frozen=True)
class Axis:
    """Logarithmic, between two ticks."""

    ticks: list[float]
    left: float

    @staticmethod
    def around(ratios: list[float], left: float) -> "Axis":
        first = max(tick for tick in TICKS if tick < min(1, *ratios))
        last = min(tick for tick in TICKS if tick > max(1, *ratios))
        return Axis([tick for tick in TICKS if first <= tick <= last], left)

    def x(self, ratio: float) -> float:
        first, last = self.ticks[0], self.ticks[-1]
        return self.left + AXIS_WIDTH * math.log(ratio / first) / math.log(last / first)


def speedup_chart(runs: Runs) -> str:
    """A line for each operator, and a panel for each device."""
    panels = {device: operator_speedups(runs, device) for device in DEVICES}
    every = [pair for speedups in panels.values() for pair in speedups.items()]
    counted = {subject for subject, speedup in every if speedup.comparisons}
    subjects = dict.fromkeys(subject for subject, _ in every if subject in counted)
    lines = {subject: TOP + (index + 0.5) * LINE_HEIGHT for index, subject in enumerate(subjects)}
    ratios = [ratio for _, speedup in every for ratio in speedup.ratios]
    bottom = TOP + len(lines) * LINE_HEIGHT

    parts = [f"<title>{TITLE}</title>", _text(MARGIN, 16, TITLE, bold=True, size=16)]
    parts.append(_text(MARGIN, 38, LEGEND))
    for subject, y in lines.items():
        parts.append(_text(MARGIN, y, subject.replace("`", "")))
        above = y - LINE_HEIGHT / 2
        parts.append(_line(MARGIN, above, WIDTH - MARGIN, above, INK, opacity=0.15))
    for index, (device, speedups) in enumerate(panels.items()):
        axis, colour = Axis.around(ratios, LABELS_WIDTH + index * PANEL_WIDTH), COLOURS[device]
        parts.append(_text(axis.left, TOP - 14, _hardware(runs, device), colour, bold=True))
        parts += _gridlines(axis, bottom)
        for subject, speedup in speedups.items():
            if speedup.comparisons:
                parts += _dots(axis, lines[subject], colour, speedup)
    parts.append(_text(WIDTH - MARGIN, bottom + 36, CPU_CAVEAT, COLOURS["cpu"], anchor="end"))

    height = bottom + BOTTOM
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" '
        'font-family="Helvetica, Arial, sans-serif">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _hardware(runs: Runs, device: str) -> str:
    """For the CPU, this includes the thread count."""
    machines = (results.machine for (_, other), results in runs.items() if other == device)
    names = dict.fromkeys(machine.split(", torch")[0] for machine in machines)
    return f"{DEVICES[device]}: {'; '.join(names)}"


def _gridlines(axis: Axis, bottom: float) -> Iterator[str]:
    for tick in axis.ticks:
        x = axis.x(tick)
        yield _line(x, TOP, x, bottom, INK, opacity=1 if tick == 1 else 0.2)
        yield _text(x, bottom + 12, f"{tick:g}×", anchor="middle", bold=tick == 1, size=11)


def _dots(axis: Axis, y: float, colour: str, speedup: Speedup) -> Iterator[str]:
    for rank, ratio in enumerate(sorted(speedup.ratios)):
        stagger = (0, -3, 3)[rank % 3]  # or neighbours would hide each other
        yield (
            f'<circle cx="{axis.x(ratio):.1f}" cy="{y + stagger:.1f}" r="3" fill="{colour}" '
            'fill-opacity="0.5"/>'
        )
    x = axis.x(speedup.mean)
    yield _line(x, y - 8, x, y + 8, colour, width=2)
    yield _text(axis.left + AXIS_WIDTH + 44, y, times(speedup.mean), colour, anchor="end")


def _line(
    x1: float, y1: float, x2: float, y2: float, colour: str, opacity: float = 1, width: int = 1
) -> str:
    return (
        f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" '
        f'stroke-opacity="{opacity}" stroke-width="{width}"/>'
    )


def _text(
    x: float,
    middle: float,
    text: str,
    colour: str = INK,
    anchor: str = "start",
    bold: bool = False,
    size: int = 13,
) -> str:
    return (
        f'<text x="{x:.1f}" y="{middle + 0.35 * size:.1f}" fill="{colour}" text-anchor="{anchor}" '
        f'font-size="{size}" font-weight="{"bold" if bold else "normal"}">{text}</text>'
    )
