"""The README's table: a few operators on the GPU, each over all its rows that count."""

from harness.saved import Runs
from reporting.markdown import grid
from reporting.speedups import COLUMNS, operator_speedups

# A subject, and perhaps the dtype of the rows to take.
HEADLINES = [
    ("`syncbn_forward`", ""),
    ("`moments`", ""),
    ("`encode`", ""),
    ("`correlation`", ""),
    ("`CorrelationPyramid`, forward only", ""),
    ("`resample2d`", ""),
    ("`roi_align`", "float32"),
    ("`roi_align`", "float16"),
    ("`nms`", ""),
    ("`softsplat`", ""),
    ("`ms_deform_attn`", ""),
    ("`deform_conv2d`", "float32"),
    ("`deform_conv2d`", "float16"),
]


def headline_table(runs: Runs) -> str:
    lines = []
    for subject, dtype in HEADLINES:
        speedup = operator_speedups(runs, "cuda", dtype)[subject]
        lines.append([f"{subject}, {dtype}" if dtype else subject, *speedup.cells()])
    return grid(["operator", *COLUMNS], lines, text_columns=3)
