"""What the correlation family keeps for backward, and what it allocates on the way."""

from functools import partial

import pytest
import torch

import timing
from correlation_cases import correlation_problem, local_problem, norm_problem, resample_problem
from support import LAYOUTS, deterministic_algorithms, each_case, peak_bytes

PROBLEMS = {
    "correlation": partial(correlation_problem, (2, 64, 48, 64), patch_size=9),
    "dilated": partial(correlation_problem, (2, 64, 48, 64), patch_size=9, dilation_patch=2),
    "windows": partial(
        correlation_problem, (4, 64, 48, 64), patch_size=9, kernel_size=3, padding=1
    ),
    "small_result": partial(correlation_problem, (2, 8, 96, 128), patch_size=9, stride=4),
    "local_correlation": partial(local_problem, (1, 64, 55, 128)),
    "local_coarse": partial(local_problem, (1, 64, 55, 128), frame2=(6, 16)),
    "resample2d": partial(resample_problem, (2, 3, 192, 256)),
    "resample2d_converging": partial(resample_problem, (2, 64, 48, 64), motion="converging"),
    "channelnorm": partial(norm_problem, (2, 3, 192, 256)),
}
GPU_PROBLEMS = {
    "large": partial(correlation_problem, (1, 128, 270, 480), patch_size=9),
    "flownetc": partial(correlation_problem, (4, 256, 48, 64), patch_size=21, dilation_patch=2),
    "split_patch": partial(correlation_problem, (2, 256, 48, 64), patch_size=41),
    "split_patch_of_deep_maps": partial(correlation_problem, (4, 1024, 24, 32), patch_size=41),
    "resample2d_in_chunks": partial(resample_problem, (2, 256, 64, 96)),
    "local_1080p": partial(local_problem, (1, 256, 135, 240)),
    "local_random": partial(local_problem, (1, 256, 55, 128), motion="random"),
}


@each_case(PROBLEMS, GPU_PROBLEMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_a_pass_needs_at_most_the_output_and_two_copies_of_the_inputs(
    device, case, dtype, deterministic
):
    """Its own results included."""
    problem = case(device, dtype)
    limit = problem.grad_output.nbytes + 2 * sum(t.nbytes for t in problem.tensors.values())
    for layout in LAYOUTS:
        leaves = [
            t.requires_grad_() for t in (problem.tensors | problem.in_layout(layout)).values()
        ]
        forward = partial(problem.function, *leaves)
        backward = partial(torch.autograd.grad, forward(), leaves, problem.grad_output)
        with deterministic_algorithms(deterministic):
            peaks = {
                "forward": peak_bytes(forward, device),
                "backward": peak_bytes(backward, device),
            }
        assert peaks["forward"] >= problem.grad_output.nbytes
        assert max(peaks.values()) <= limit, f"{layout}: {peaks}"


def test_a_large_volume_makes_no_shifted_copies_on_the_cpu():
    """The GPU takes this size above."""
    first, second = torch.ones(2, 1, 128, 270, 480)
    peak = peak_bytes(partial(torch.ops.encoding.correlation, first, second, patch_size=9), "cpu")
    volume = 81 * first[:, 0].nbytes
    assert volume <= peak <= volume + 2 * (first.nbytes + second.nbytes)


@pytest.mark.parametrize("make", PROBLEMS.values(), ids=PROBLEMS)
def test_backward_keeps_only_the_arguments(device, make):
    problem = make(device)
    leaves = [tensor.requires_grad_() for tensor in problem.tensors.values()]
    kept = timing.bytes_kept_for_backward(partial(problem.function, *leaves))
    assert kept == sum(tensor.nbytes for tensor in leaves)
