"""Times each operator on random problems, to find the shapes on which it loses."""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness import timing
from harness.baselines import in_one_line
from harness.draw import Draw
from harness.saved import FAMILIES, MODELS
from harness.sizes import capped
from harness.table import OURS, Row, Table, wall_time_table
from harness.timing import Function, Sample, Steps

PROBLEMS_PER_OPERATOR = 10
REFERENCE = "torch"  # a chain of stock operators, and so no peer
ROUND_SECONDS = {"cpu": 0.02, "cuda": 0.004}


@dataclass(frozen=True)
class Problem:
    label: str
    inputs: Sequence[Tensor]
    ours: Function
    baseline_name: str
    baseline: Function
    baseline_inputs: Sequence[Tensor] | None = None  # if it needs them in another form
    exact: Function | None = None  # for `inputs` in float64, if the baseline will not do
    # For an operator without a gradient: raises unless our result is right.
    check: Callable[[Any], None] | None = None
    deterministic: bool = False  # for our side only, since most peers would refuse


Maker = Callable[[Draw], Problem]


def in_float32(function: Function) -> Function:
    """As autocast runs an operator whose coordinates need the precision."""

    def widened(*inputs: Tensor) -> Tensor:
        wide = torch.promote_types(inputs[0].dtype, torch.float32)
        result: Tensor = function(*(x.to(wide) for x in inputs))
        return result.to(inputs[0].dtype)

    return widened


def makers() -> dict[str, Maker]:
    """By operator, from each family's problems.py."""
    families = [family for family in FAMILIES if family != MODELS]
    modules = [importlib.import_module(f"families.{family}.problems") for family in families]
    return {name: make for module in modules for name, make in module.PROBLEMS.items()}


def tables(device: str, operators: Sequence[str] = ()) -> Iterator[Table]:
    for operator, make in makers().items():
        if operators and operator not in operators:
            continue
        table = wall_time_table(f"`{operator}`", f"{operator}: eager wall time (ms)", [])
        for index in range(capped(PROBLEMS_PER_OPERATOR, 3)):
            problem = make(Draw(f"{operator} {index}", device))
            try:
                table.rows.append(row_of(problem, device))
            except (AssertionError, RuntimeError) as error:
                table.notes.append(f"{problem.label} failed: {in_one_line(error)}")
        yield table


def row_of(problem: Problem, device: str) -> Row:
    steps = checked_steps(problem)
    deterministic = [OURS] * problem.deterministic
    start = time.perf_counter()
    timing.wall_times(steps, device, calls=1, rounds=1, deterministic=deterministic)
    calls = min(int(ROUND_SECONDS[device] / (time.perf_counter() - start) * 4) + 1, 50)
    times = timing.wall_times(steps, device, calls, rounds=5, deterministic=deterministic)
    label = problem.label + ", deterministic" * problem.deterministic
    row = Row(label, {name: each / 1000 for name, each in times.items()})
    return row.mark_references(REFERENCE)


def checked_steps(problem: Problem) -> Steps:
    inputs, name = problem.inputs, problem.baseline_name
    their_inputs = problem.baseline_inputs or inputs
    if problem.check is not None:
        problem.check(problem.ours(*inputs))
        return {
            OURS: partial(problem.ours, *inputs),
            name: partial(problem.baseline, *their_inputs),
        }
    output = problem.ours(*inputs)
    sample = Sample(inputs, torch.randn_like(output))
    with timing.deterministic_algorithms() if problem.deterministic else nullcontext():
        results = sample.step(problem.ours)
    exact = sample.in_float64().step(problem.exact or problem.baseline)
    timing.check_against(OURS, results, exact, inputs[0].dtype)
    theirs = Sample(their_inputs, sample.grad_output)
    return {OURS: partial(sample.step, problem.ours), name: partial(theirs.step, problem.baseline)}
