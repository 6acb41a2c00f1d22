"""ms_deform_attn, beside deformops and the grid_sample form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from families.deformable.attention import Attention, Levels
from harness import rows, timing
from harness.baselines import Baseline, Notes
from harness.benchmark import Benchmark
from harness.grid_sample import GRID_SAMPLE
from harness.scaling import PIXELS, Call, Case, Growth
from harness.sizes import capped
from harness.table import OURS, RECORDED_SUFFIX, Row, Table, device_time_table, wall_time_table

SUBJECT = "`ms_deform_attn`"
DEFORMOPS = "deformops"
PYRAMID = [(100, 152), (50, 76), (25, 38), (13, 19)]
# Of Deformable DETR's own kernel, in float32, by the number of queries.
RECORDED_TIMES = {None: 2511, 900: 164}


def workloads(dtype: torch.dtype = torch.float32) -> list[Attention]:
    shapes = [(capped(height, 5), capped(width, 6)) for height, width in PYRAMID]
    return [Attention(shapes, 2, queries, dtype) for queries in RECORDED_TIMES]


def gpu_rows(work: Attention, notes: Notes) -> tuple[Row, Row]:
    """Both passes, and the forward pass alone."""
    levels = Levels(work.shapes, "cuda")
    samples = timing.rotation(partial(work.sample, levels))
    checked = levels.off_the_edges(samples[0])
    timing.check_results({OURS: levels.ours}, levels.by_grid_sample, checked)
    row = rows.device_row(work.label, {OURS: levels.ours}, samples)
    row.context["floor"] = samples[0].traffic_floor()
    if work.dtype == torch.float32:
        row.context["original" + RECORDED_SUFFIX] = RECORDED_TIMES[work.queries]
    forward = Row(work.label, {OURS: timing.forward_time(levels.ours, samples)})

    expected = checked.step(levels.ours)
    # A 16-bit grid puts the samples elsewhere.
    factor = 1 if work.dtype == torch.float32 else None
    baselines = {
        DEFORMOPS: Baseline(levels.by_deformops, factor),
        GRID_SAMPLE: Baseline(levels.by_grid_sample, factor, slow=True),
    }
    working = notes.working(baselines, work.label, checked, expected)
    notes.add_gpu_times(row, working, samples, partial(samples[0].step, levels.ours))
    for name, baseline in working.items():
        forward.measured[name] = timing.forward_time(baseline.function, samples)
    return row, forward


def cpu_row(work: Attention) -> Row:
    levels = Levels(work.shapes, "cpu")
    sample = work.sample(levels)
    timing.check_results({OURS: levels.ours}, levels.by_grid_sample, sample)
    functions = {OURS: levels.ours, GRID_SAMPLE: levels.by_grid_sample}
    return rows.cpu_row(work.label, functions, sample, rounds=5)


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        measured = [cpu_row(work) for work in workloads()]
        yield wall_time_table(SUBJECT, "ms_deform_attn: forward and backward (ms)", measured)
        return
    notes = Notes()
    works = workloads() + workloads(torch.bfloat16)
    both, forward = zip(*(gpu_rows(work, notes) for work in works), strict=True)
    title = "ms_deform_attn: device time of forward and backward (µs)"
    yield device_time_table(SUBJECT, title, list(both), notes)
    yield device_time_table(SUBJECT, "ms_deform_attn: device time of forward (µs)", list(forward))


def scaling_cases() -> Iterator[Case]:
    encoder = workloads()[0]
    small = replace(encoder, batch=1, shapes=encoder.shapes[1:])

    def larger(work: Attention, growth: Growth, device: str) -> Call:
        grown = replace(work, shapes=[growth.of(shape) for shape in work.shapes])
        levels = Levels(grown.shapes, device)
        return levels.ours, grown.sample(levels)

    case = Case("ms_deform_attn", "encoder", PIXELS, partial(larger, small))
    yield from (case, case.deterministic())


BENCHMARK = Benchmark(tables, scaling_cases, runs_last=True)
