"""The README's chart: every timed row's lead over its best peer, as SVG."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from headlines import times
from saved import DEVICES, FAMILIES, Runs

TITLE = "Speedup over the best peer, for every timed workload"
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 760, 150, 690, 62, 34
STRIP, GAP = 22, 14  # the heights of one device's dots, and between families
# Middle tones and no background, so that it reads on light and dark pages alike.
INK, COLOURS = "#78818c", {"cuda": "#2f81f7", "cpu": "#d9730d"}
TICKS = [factor * 10.0**power for power in range(-2, 5) for factor in (1, 2, 5)]


@dataclass(frozen=True)
class Axis:
    """Logarithmic, between two ticks."""

    ticks: list[float]

    @staticmethod
    def around(ratios: list[float]) -> "Axis":
        first = max(tick for tick in TICKS if tick < min(1, *ratios))
        last = min(tick for tick in TICKS if tick > max(1, *ratios))
        return Axis([tick for tick in TICKS if first <= tick <= last])

    def x(self, ratio: float) -> float:
        first, last = self.ticks[0], self.ticks[-1]
        return LEFT + (RIGHT - LEFT) * math.log(ratio / first) / math.log(last / first)


def speedup_chart(runs: Runs) -> str:
    leads = {
        key: [lead for row in results.timed_rows() if (lead := row.advantage())]
        for key, results in runs.items()
    }
    axis = Axis.around([lead for ratios in leads.values() for lead in ratios])
    band = len(DEVICES) * STRIP + GAP
    bottom = TOP + len(FAMILIES) * band
    parts = [f"<title>{TITLE}</title>", *_headings(), *_gridlines(axis, bottom)]
    for index, family in enumerate(FAMILIES):
        top = TOP + index * band
        parts.append(_line(8, top, WIDTH - 8, top, INK, opacity=0.35))
        parts.append(_text(8, top + band / 2, family, bold=True))
        for place, device in enumerate(DEVICES):
            if ratios := leads.get((family, device)):
                parts += _strip(axis, top + GAP / 2 + (place + 0.5) * STRIP, device, ratios)
    height = bottom + BOTTOM
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" '
        'font-family="Helvetica, Arial, sans-serif">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _headings() -> Iterator[str]:
    yield _text(8, 16, TITLE, bold=True, size=16)
    yield _text(8, 40, "A dot is a workload, and a bar is the geometric mean. Logarithmic scale.")
    yield _text(WIDTH - 8, TOP - 12, "mean", anchor="end")


def _gridlines(axis: Axis, bottom: float) -> Iterator[str]:
    for tick in axis.ticks:
        x = axis.x(tick)
        yield _line(x, TOP, x, bottom, INK, opacity=1 if tick == 1 else 0.2)
        yield _text(x, bottom + 14, f"{tick:g}×", anchor="middle", bold=tick == 1)


def _strip(axis: Axis, y: float, device: str, ratios: list[float]) -> Iterator[str]:
    colour, mean = COLOURS[device], geometric_mean(ratios)
    yield _text(LEFT - 10, y, DEVICES[device], colour, anchor="end")
    for rank, ratio in enumerate(sorted(ratios)):
        stagger = 4 * (rank % 3 - 1)  # or neighbours would hide each other
        yield (
            f'<circle cx="{axis.x(ratio):.1f}" cy="{y + stagger:.1f}" r="3" fill="{colour}" '
            'fill-opacity="0.6"/>'
        )
    yield _line(axis.x(mean), y - 10, axis.x(mean), y + 10, colour, width=3)
    yield _text(WIDTH - 8, y, times(mean), colour, anchor="end", bold=True)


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
