"""filter_interpolation, with 4×4 filters."""

from collections.abc import Iterator
from functools import partial

from encoding_ops import functional
from families.interpolation import stock
from families.interpolation.workloads import (
    FULL_HD,
    OTHER_FORMATS,
    TRAINING,
    larger_frames,
    moving_image,
    operator_table,
    random_maps,
)
from harness.benchmark import Benchmark
from harness.scaling import Case
from harness.table import Row, Table

TAPS = 16
RECORDED_TIMES = {  # by frames and channels
    (TRAINING, 3): 188.1,
    (TRAINING, 196): 9878,
    (FULL_HD, 3): 915,
    (FULL_HD, 196): 48430,
}
# At 1080p with 196 channels, the eager form keeps 26 GB for backward, and ten frames take 65 GB.
SMALLER_CASES = [(TRAINING, 3), (TRAINING, 196), (FULL_HD, 3)]

filtering = partial(
    moving_image,
    functional.filter_interpolation,
    stock.filter_interpolation,
    lambda frames: [random_maps(frames, TAPS)],
)


def gpu_rows() -> Iterator[Row]:
    for (frames, channels), recorded in RECORDED_TIMES.items():
        compile = (frames, channels) == (FULL_HD, 3)
        yield filtering(frames, channels).gpu_row(recorded, compile, is_slow=channels > 3)
    for form in OTHER_FORMATS:
        workload = filtering(TRAINING, 196, form)
        yield workload.our_gpu_row(workload.gpu_samples())


def cpu_rows() -> Iterator[Row]:
    return (filtering(*case).cpu_row() for case in SMALLER_CASES)


def tables(device: str) -> Iterator[Table]:
    rows = cpu_rows() if device == "cpu" else gpu_rows()
    yield operator_table("filter_interpolation", device, list(rows))


def scaling_cases() -> Iterator[Case]:
    for frames, channels in SMALLER_CASES:
        make = partial(filtering, channels=channels)
        yield from larger_frames("filter_interpolation", make, frames)


BENCHMARK = Benchmark(tables, scaling_cases)
