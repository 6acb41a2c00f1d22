"""The README's table of speedups: which of the GPU's results it shows."""

from dataclasses import dataclass
from statistics import geometric_mean

from saved import Results, Runs
from table import OURS, Row, figure, grid


@dataclass(frozen=True)
class Headline:
    label: str
    family: str
    tables: str  # how their titles start
    peer: str  # a column, measured or recorded
    against: str = ""  # what to call it, if not that
    rows: str = ""  # a part of their labels

    def pairs(self, results: Results, quantity: str) -> list[tuple[float, float]]:
        """Our figure and the peer's, in each row that has both."""
        rows = [
            row
            for table in results.tables
            if table.quantity == quantity and table.title.startswith(self.tables)
            for row in table.rows
            if self.rows in row.label
        ]
        if quantity == "time" and not rows:
            raise LookupError(f"the headline {self.label!r} matches no saved row")
        return [(row.measured[OURS], theirs) for row in rows if (theirs := self._peer_in(row))]

    def _peer_in(self, row: Row) -> float | None:
        return (row.measured | row.context).get(self.peer)


COMPILED = "torch.compile"
HEADLINES = [
    Headline("batch norm with an activation", "syncbn", "One process", COMPILED),
    Headline(
        "its kernels for a process group",
        "syncbn",
        "The kernels used with a group",
        "torch.nn.SyncBatchNorm",
    ),
    Headline(
        "a whole ResNet-50 training step, eager",
        "syncbn",
        "ResNet-50",
        "torch",
        "torchvision's model",
    ),
    Headline("`encode`", "encoding", "encode", COMPILED),
    Headline("`correlation`, PWC-Net's level 2", "correlation", "correlation", COMPILED),
    Headline("`correlation`", "correlation", "correlation", "localcorr", "localcorr"),
    Headline(
        "RAFT's lookups at 1080p, forward only",
        "correlation",
        "RAFT inference",
        "torchvision",
        "torchvision's `CorrBlock`",
        rows="1080p",
    ),
    Headline("`resample2d`", "correlation", "resample2d", "grid_sample"),
    Headline("`roi_align`, float32", "detection", "roi_align", "torchvision", "torchvision"),
    Headline(
        "`roi_align`, float16 channels-last",
        "detection",
        "roi_align",
        "torchvision, autocast",
        "torchvision under autocast",
    ),
    Headline("`nms`, wall time", "detection", "nms:", "torchvision", "torchvision"),
    Headline(
        "`filter_interpolation`",
        "interpolation",
        "filter_interpolation",
        "DAIN (recorded)",
        "DAIN's kernels, as recorded",
    ),
    Headline(
        "`separable_conv`",
        "interpolation",
        "separable_conv (",
        "DAIN (recorded)",
        "DAIN's kernels, as recorded",
    ),
    Headline("`softsplat`", "interpolation", "softsplat", COMPILED),
]
MUCH_LESS_MEMORY = 10  # times, which is worth a mention


def headline_table(runs: Runs) -> str:
    lines = []
    for headline in HEADLINES:
        results = runs[headline.family, "cuda"]
        ratios = [theirs / ours for ours, theirs in headline.pairs(results, "time")]
        if not ratios:  # an optional peer was absent
            continue
        against = headline.against or f"`{headline.peer}`"
        spread = f"{times(min(ratios))} to {times(max(ratios))}" if len(ratios) > 1 else ""
        label = headline.label + _memory_saved(headline.pairs(results, "memory"))
        lines.append([label, against, f"**{times(geometric_mean(ratios))}**", spread])
    return grid(["", "against", "faster by", "range"], lines, text_columns=2)


def times(ratio: float) -> str:
    decimals = 2 if ratio < 2 else 1 if ratio < 9.95 else 0
    return f"{ratio:.{decimals}f}×"


def _memory_saved(megabytes: list[tuple[float, float]]) -> str:
    """Compares the two sides' largest peaks."""
    if not megabytes:
        return ""
    ours, theirs = map(max, zip(*megabytes, strict=True))
    if theirs < MUCH_LESS_MEMORY * ours:
        return ""
    return f", in {figure(ours)} MB instead of {figure(theirs)}"
