"""Random batch normalization problems, and their comparison with the float64 reference."""

import math

import pytest
import torch

import syncbn_references
from support import assert_rounded_from, compute_dtype, in_layout

# Named for what they reach in the kernels.
SHAPES = {
    "vectors": (37, 24),
    "odd_channels": (130, 19),
    "many_channels": (9, 20000),
    "one_channel": (5, 1, 4001),
    "rows_of_two": (33, 5, 2, 1),
    "odd_short_rows": (9, 150, 7, 7),
    "strips": (17, 1056, 7, 7),
    "strips_of_vector_sized_rows": (33, 1064, 3, 3),
    "narrowed_slices": (32, 72, 7, 7),
    "five_dimensions": (3, 8, 4, 5, 6),
    "odd_long_rows": (2, 12, 97, 97),
    "split_channels": (6, 3, 120, 128),
    "ragged_last_slice": (4, 88, 40, 40),
}
# Beyond a GPU's shared memory, and slow on a CPU.
GPU_SHAPES = {
    "several_rounds": (16, 70, 112, 112),
    "channel_overflows_shared_memory": (3, 2, 2049, 2049),
    "wide_and_tall": (8, 520, 63, 63),
    "block_per_channel": (2, 300, 97, 97),
    "folded_with_rows_left_over": (7, 19, 101, 103),
    "folded_to_fill_slices": (32, 96, 56, 56),
    "folded_into_many_slices": (301, 4099),
}
each_shape = pytest.mark.parametrize(
    ("device", "shape"),
    [pytest.param("cpu", shape, id=f"cpu-{name}") for name, shape in SHAPES.items()]
    + [
        pytest.param("cuda", shape, id=f"cuda-{name}", marks=pytest.mark.cuda)
        for name, shape in (SHAPES | GPU_SHAPES).items()
    ],
)


def random_input(shape, dtype, device, layout="contiguous"):
    """Each channel has its own mean and spread, so that mixing channels up shows."""
    per_channel = (shape[1], *[1] * (len(shape) - 2))
    mean, spread = torch.randn(per_channel, device=device), torch.rand(per_channel, device=device)
    values = torch.randn(shape, device=device, dtype=compute_dtype(dtype))
    return in_layout((values * (spread + 0.5) + mean).to(dtype), layout)


def random_arguments(shape, dtype, device, layout="contiguous", residual=False):
    options = {"dtype": compute_dtype(dtype), "device": device}
    channels = shape[1]
    sign = torch.randn(channels, **options).sign()
    return {
        "input": random_input(shape, dtype, device, layout),
        "weight": sign * (torch.rand(channels, **options) + 0.5),
        "bias": torch.randn(channels, **options) / 2,
        "running_mean": torch.randn(channels, **options),
        "running_var": torch.rand(channels, **options) + 0.5,
    } | ({"residual": random_input(shape, dtype, device, layout)} if residual else {})


def run(function, arguments, grad_output, dtype=None, **options):
    """The output, gradients and running tensors by name. `arguments` are left as they are."""
    tensors = {name: t if t is None else t.to(dtype, copy=True) for name, t in arguments.items()}
    leaves = {
        n: t.requires_grad_() for n, t in tensors.items() if t is not None and "running" not in n
    }
    output = function(**tensors | {"input": tensors["input"].clone()}, **options)
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output.to(output.dtype))
    running = {name: t for name, t in tensors.items() if t is not None and "running" in name}
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True)), **running}


def safe_gradient(arguments, **options):
    """A random incoming gradient, zero where rounding could move z across the activation's kink."""
    copies = {name: t if t is None else t.clone() for name, t in arguments.items()}
    z = syncbn_references.syncbn_forward(**copies, **options | {"activation": "none"})
    return torch.randn_like(arguments["input"]) * (z.abs() > 1e-3)


def check_against_reference(function, arguments, **options):
    grad_output = safe_gradient(arguments, **options)
    got = run(function, arguments, grad_output, **options)
    exact = run(syncbn_references.syncbn_forward, arguments, grad_output, torch.float64, **options)
    assert_matches(got, exact)
    return got


def assert_matches(got, exact, select=lambda tensor: tensor):
    """`select` takes the part of an exact result that `got` holds."""
    assert got.keys() == exact.keys()
    # A sum's error goes with its terms, not with the result, which may cancel.
    terms = math.sqrt(exact["output"].numel() / exact["output"].shape[1])
    for name, tensor in got.items():
        magnitude = 4 * terms if name in ("weight", "bias") else float(exact[name].abs().max())
        try:
            assert_rounded_from(tensor, select(exact[name]), magnitude)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
