"""Helpers for all test files."""

import gc
import io
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "channels_last"]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_non_finite = pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf], ids=str)
each_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no jit.script")


def compute_dtype(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def in_layout(tensor, layout):
    if layout == "contiguous":
        return tensor.contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def each_case(cases, gpu_cases):
    """Parametrizes `device` and `case`. The `gpu_cases` would be slow on a CPU."""
    on_cpu = [pytest.param("cpu", case, id=f"cpu-{label}") for label, case in cases.items()]
    on_gpu = [
        pytest.param("cuda", case, id=f"cuda-{label}", marks=pytest.mark.cuda)
        for label, case in (cases | gpu_cases).items()
    ]
    return pytest.mark.parametrize(("device", "case"), on_cpu + on_gpu)


def _padded_rows(tensor):
    return F.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2]


def _channel_slice(tensor, layout, margin):
    batch, channels, *frame = tensor.shape
    whole = in_layout(tensor.new_full((batch, channels + 2 * margin, *frame), torch.nan), layout)
    return whole[:, margin:-margin].copy_(tensor)


# The same values at other strides. The slices lie between NaNs, which show a read beyond them.
STRIDINGS = {
    "channels_last": partial(in_layout, layout="channels_last"),
    "channel_slice": partial(_channel_slice, layout="contiguous", margin=1),
    "channels_last_slice": partial(_channel_slice, layout="channels_last", margin=8),
    "channels_last_unaligned": partial(_channel_slice, layout="channels_last", margin=1),
    "padded_rows": _padded_rows,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
}
each_striding = pytest.mark.parametrize("striding", STRIDINGS.values(), ids=STRIDINGS)


def positive(shape, **options):
    """Sums of these do not cancel, so a bias shows in them, and an Inf stays one."""
    return torch.rand(shape, **options) + 0.5


def whole(shape, **options):
    """Sums of these are exact in any order, however many of them meet in one pixel."""
    return torch.randint(-3, 4, shape, **options)


def incoming_gradient(output):
    values = torch.arange(output.numel(), device=output.device) % 7 / 4 - 0.5  # exact in 16 bits
    return values.reshape(output.shape).to(output.dtype)


def evaluate(function, arguments, grad_output, wanted=None, dtype=None):
    """The output, and the gradients of the `wanted` arguments (by default all), by name."""
    tensors = {key: tensor.detach().to(dtype) for key, tensor in arguments.items()}
    leaves = {key: tensors[key].requires_grad_() for key in wanted or tensors}
    output = function(**tensors)
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output.to(dtype))
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


@contextmanager
def waiting_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def deterministic_algorithms(enabled=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def peak_bytes(work, device):
    """The most memory that `work` holds at once from torch's allocator, its result included."""
    if device == "cuda":
        # Autograd's thread for the GPU may hold the last call's gradients until its next task.
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros(0, device=device, requires_grad=True)
            torch.autograd.grad(-leaf, leaf, leaf.detach())
        gc.disable()  # freeing an earlier test's tensors would hide as much
        try:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            work()
        finally:
            gc.enable()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    # Each thread has scratch memory of its own.
    with thread_count(2), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def assert_rounded_from(got, exact, magnitude=None, allowance=0.0):
    """`got` must be `exact`, computed in the compute dtype and rounded once to its own.

    The error of computing is relative to `magnitude`, by default that of the largest value.
    As a tensor, it gives each element its own.
    `allowance` is what an ill-conditioned computation may add to it.
    """
    if magnitude is None:
        magnitude = float(exact.detach().abs().max()) if exact.numel() else 0.0
    info = torch.finfo(got.dtype)
    computing = 32 * torch.finfo(compute_dtype(got.dtype)).eps * magnitude + allowance
    subnormal_spacing = info.tiny * info.eps
    got = got.double()
    if torch.is_tensor(computing):  # assert_close takes one tolerance for all
        within = (got - exact).abs() <= computing + info.eps / 2 * exact.abs() + subnormal_spacing
        got, computing = exact.where(within & computing.isfinite(), got), 0.0
    torch.testing.assert_close(got, exact, rtol=info.eps / 2, atol=computing + subnormal_spacing)


def assert_matches(got, exact, magnitude=None, allowance=0.0):
    """As assert_rounded_from, but with every NaN and Inf in its place."""
    finite = exact.isfinite()
    torch.testing.assert_close(
        got.double().where(~finite, 0), exact.where(~finite, 0), equal_nan=True
    )
    assert_rounded_from(got.where(finite, 0), exact.where(finite, 0), magnitude, allowance)


def assert_values(tensor, expected, atol=1e-3):
    wanted = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(tensor.detach().flatten().cpu().double(), wanted, rtol=0, atol=atol)


def column(values, device):
    """The values as the one channel of an (N, 1) tensor."""
    return torch.tensor(values, dtype=torch.float32, device=device).reshape(-1, 1)


def saved_and_loaded(scripted):
    buffer = io.BytesIO()
    torch.jit.save(scripted, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def program_saved_and_loaded(program):
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return torch.export.load(io.BytesIO(buffer.getvalue()))


def attempt(*command, cwd=None, timeout=1800, **environment):
    """Runs a command. A variable that is None is taken out of its environment."""
    variables = os.environ | environment
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run(*command, **keywords):
    result = attempt(*command, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments, **keywords):
    return run(sys.executable, *arguments, **keywords)


def failure_of(*command, **keywords):
    """The error output of a command that must fail, but not crash."""
    result = attempt(*command, **keywords)
    assert result.returncode > 0, result.stdout + result.stderr
    return result.stderr
