"""How the benchmarks measure. All times are medians, in microseconds."""

import math
import statistics
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]  # It returns a tensor, unless its Sample expects something else.
Steps = Mapping[str, Callable[[], object]]  # by contender

H100_BYTES_PER_MICROSECOND = 3.0e6


@dataclass
class Sample:
    """Arguments, and the gradient that comes in."""

    inputs: Sequence[Tensor]
    grad_output: Tensor

    def backward(self, output: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
        return torch.autograd.grad(output, leaves, self.grad_output)

    def step(self, function: Function) -> tuple[Tensor, ...]:
        output = function(*self.inputs)
        return (output.detach(), *self.backward(output))

    def in_float64(self) -> "Sample":
        inputs = [x.detach().double().requires_grad_(x.requires_grad) for x in self.inputs]
        return Sample(inputs, self.grad_output.double())

    def traffic_floor(self, backward_reads_inputs: bool = True) -> float:
        """The time to move the inputs, their gradients, the output and its gradient."""
        reads = 2 if backward_reads_inputs else 1
        moved = sum((reads + tensor.requires_grad) * tensor.nbytes for tensor in self.inputs)
        return (moved + 2 * self.grad_output.nbytes) / H100_BYTES_PER_MICROSECOND

    def peak_of_a_pass(self, function: Function) -> int:
        """In bytes, with the results of that pass."""
        forward = partial(function, *self.inputs)
        return max(peak_extra_bytes(forward), peak_extra_bytes(partial(self.backward, forward())))


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Without torch's filling of new tensors, which is no part of a kernel."""
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def rotation(make_sample: Callable[[], Sample]) -> list[Sample]:
    """Enough samples that none is still in the GPU's L2 cache when its turn comes again."""
    first = make_sample()
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    count = max(4, math.ceil(4 * cache_bytes / sum(tensor.nbytes for tensor in first.inputs)))
    return [first] + [make_sample() for _ in range(count - 1)]


def device_time(
    function: Function, samples: Sequence[Sample], replays: int = 30
) -> tuple[float, float]:
    """Forward and backward time on the GPU, by CUDA graph replay.

    All forward calls run before all backward calls, as in a deep network, so backward does not
    find its input in the cache. Every result has its own memory.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            samples[0].step(function)
    forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(forward, stream=stream):
        outputs = [function(*sample.inputs) for sample in samples]
    with torch.cuda.graph(backward, pool=forward.pool(), stream=stream):
        _gradients = [sample.backward(y) for sample, y in zip(samples, outputs, strict=True)]

    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(replays)]
    for start, middle, end in marks:
        start.record()
        forward.replay()
        middle.record()
        backward.replay()
        end.record()
    torch.cuda.synchronize()
    scale = 1000 / len(samples)
    return (
        scale * statistics.median(start.elapsed_time(middle) for start, middle, _ in marks),
        scale * statistics.median(middle.elapsed_time(end) for _, middle, end in marks),
    )


def queued_time(function: Function, samples: Sequence[Sample], rounds: int = 5) -> float:
    """Device time of both passes, for a peer that a graph cannot hold since it ignores the stream.

    The calls are queued behind a long kernel, so the GPU never waits for the host.
    """
    times = []
    for _ in range(rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(5_000_000 * len(samples))
        start.record()
        for sample in samples:
            sample.step(function)
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(samples))
    return statistics.median(times[1:])


def back_to_back_time(function: Function, samples: Sequence[Sample]) -> float:
    """Like the sum of device_time(), but each backward call follows its own forward call."""
    return _time_per_sample(lambda sample: sample.step(function), samples)


@torch.no_grad()
def forward_time(function: Function, samples: Sequence[Sample]) -> float:
    """Device time without autograd, so `function` may overwrite its arguments."""
    return _time_per_sample(lambda sample: function(*sample.inputs), samples)


def _time_per_sample(
    work: Callable[[Sample], object], samples: Sequence[Sample], replays: int = 30
) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _results = [work(sample) for sample in samples]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1000 / len(samples)


def wall_times(
    steps: Steps, device: str, calls: int, rounds: int, deterministic: Container[str] = ()
) -> dict[str, float]:
    """Eager time per call. The contenders take turns, so that drift affects them alike.

    A program turns deterministic algorithms on once, so the switch itself is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            with deterministic_algorithms() if name in deterministic else nullcontext():
                start = time.perf_counter()
                for _ in range(calls):
                    step()
                if device == "cuda":
                    torch.cuda.synchronize()
                times[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(after_warm_up) for name, (_, *after_warm_up) in times.items()}


def peak_extra_bytes(step: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def bytes_kept_for_backward(forward: Callable[[], object]) -> int:
    storages: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        forward()
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())


def check_results(
    functions: Mapping[str, Function], reference: Function, sample: Sample
) -> tuple[Tensor, ...]:
    """Raises unless each function's output and gradients match the reference in float64.

    Returns those of the reference.
    """
    expected = sample.in_float64().step(reference)
    for name, function in functions.items():
        check_against(name, sample.step(function), expected, sample.inputs[0].dtype)
    return expected


def check_against(
    name: str, results: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype
) -> None:
    tolerance = 2e-2 if dtype.itemsize == 2 else 2e-3
    for got, wanted in zip(results, expected, strict=True):
        error, size = float((got - wanted).norm()), float(wanted.norm())
        if not (error < tolerance * size or error == 0):
            raise AssertionError(
                f"{name} is wrong: an error of {error:.2g} in a norm of {size:.2g}"
            )
