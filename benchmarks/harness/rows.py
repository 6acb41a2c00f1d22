"""The measurements that every family makes, as rows of a table."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from harness import timing
from harness.table import OURS, Row
from harness.timing import Function, Sample, Steps


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def device_row(name: str, functions: Mapping[str, Function], samples: list[Sample]) -> Row:
    times = {name: timing.device_time(function, samples) for name, function in functions.items()}
    forward, backward = times[OURS]
    totals = {name: sum(passes) for name, passes in times.items()}
    row = Row(name, totals, {"our forward": forward, "our backward": backward})
    if "torch.compile" in functions:
        for contender in (OURS, "torch.compile"):
            time = timing.back_to_back_time(functions[contender], samples)
            row.context[f"{contender}, back to back"] = time
    return row


def cpu_row(name: str, functions: Mapping[str, Function], sample: Sample, rounds: int = 15) -> Row:
    steps = {name: partial(sample.step, function) for name, function in functions.items()}
    return steps_row(name, steps, rounds)


def steps_row(name: str, steps: Steps, rounds: int = 15) -> Row:
    """On the CPU, in milliseconds."""
    return synchronised_row(name, steps, "cpu", rounds)


def synchronised_row(name: str, steps: Steps, device: str, rounds: int) -> Row:
    """Wall times in milliseconds, waiting for the device after every call."""
    times = timing.wall_times(steps, device, calls=1, rounds=rounds)
    return Row(name, {name: time / 1000 for name, time in times.items()})


def layer_rows(layers: Mapping[str, nn.Module], x: Tensor, grad_output: Tensor) -> list[Row]:
    """Eager wall times, which for a small input are mostly the host's."""

    def both_passes(layer: nn.Module, inputs: list[Tensor]) -> None:
        torch.autograd.grad(layer(x), inputs, grad_output)

    forward = {name: partial(layer, x) for name, layer in layers.items()}
    both = {
        name: partial(both_passes, layer, [x, *layer.parameters()])
        for name, layer in layers.items()
    }
    measure = partial(timing.wall_times, device=x.device.type, calls=200, rounds=15)
    return [Row("forward", measure(forward)), Row("forward and backward", measure(both))]
