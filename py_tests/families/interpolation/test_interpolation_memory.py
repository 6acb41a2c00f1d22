"""What the interpolation family allocates on the way."""

from functools import partial

import pytest
import torch

from interpolation_cases import PROBLEMS, each_of, filter_problem, separable_problem, splat_problem
from support import LAYOUTS, deterministic_algorithms, peak_bytes

FRAME = (1, 3, 192, 256)
CASES = {label: partial(make, FRAME) for label, make in PROBLEMS.items()} | {
    "many_images": partial(splat_problem, (512, 3, 12, 16), mode="soft"),
    "all_to_one": partial(splat_problem, (2, 17, 96, 128), motion="converging", mode="soft"),
    "many_channels": partial(filter_problem, (1, 196, 48, 64)),
    "51_taps": partial(separable_problem, (1, 3, 96, 128), size=51),
}


@each_of(CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_a_pass_needs_at_most_its_results_and_two_float32_copies_of_the_inputs(
    device, make, dtype, deterministic
):
    """On the GPU, projections sum in scratch memory, and deterministic scatters sort pixels."""
    problem = make(device, dtype)
    copies = 2 * 4 * sum(tensor.numel() for tensor in problem.tensors.values())
    if device == "cuda" and "flow" in problem.tensors:
        per_pixel = 12 * problem.name.endswith("projection") + 24 * deterministic
        copies += per_pixel * problem.tensors["flow"][:, 0].numel()
    for layout in LAYOUTS:
        *leaves, grad_output = problem.in_layout(layout).values()
        forward = partial(problem.function, *(leaf.requires_grad_() for leaf in leaves))
        backward = partial(torch.autograd.grad, forward(), leaves, grad_output)
        with deterministic_algorithms(deterministic):
            extra = {
                "forward": peak_bytes(forward, device) - grad_output.nbytes,
                "backward": peak_bytes(backward, device) - sum(leaf.nbytes for leaf in leaves),
            }
        assert all(0 <= size <= copies for size in extra.values()), f"{layout}: {extra}, {copies}"


@pytest.mark.parametrize(
    ("make", "wanted", "largest"),
    [
        (partial(filter_problem, size=8), "input", "filter"),
        (partial(filter_problem, size=8), "flow", "filter"),
        (partial(separable_problem, size=51), "input", "vertical"),
    ],
    ids=["filter_input", "filter_flow", "separable_input"],
)
def test_no_memory_goes_to_a_gradient_that_is_not_wanted(device, make, wanted, largest):
    problem = make(FRAME, device)
    leaf = problem.tensors[wanted].requires_grad_()
    output = problem.function(**problem.tensors)
    backward = partial(torch.autograd.grad, output, leaf, problem.grad_output)
    assert peak_bytes(backward, device) < problem.tensors[largest].nbytes
