"""What encode, scaled_l2 and aggregate keep for backward, and what they allocate on the way."""

import os

import pytest
import torch

import timing
from encoding_cases import (
    GPU_SIZES,
    Size,
    each_innermost,
    each_operator,
    each_precision,
    random_arguments,
    random_gradient,
    with_innermost,
)
from support import compute_dtype, evaluate


@each_operator
@each_innermost
@each_precision("float32", "bfloat16_float32", "float64")
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_backward_keeps_the_arguments_and_at_most_one_table(
    name, device, innermost, precision, autocast
):
    size = Size(2, 50, 24, 5)
    arguments = with_innermost(name, random_arguments(name, size, device, precision), innermost)
    leaves = [tensor.requires_grad_() for tensor in arguments.values()]
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing),
        torch.autocast(device, enabled=autocast),
    ):
        getattr(torch.ops.encoding, name)(*leaves)

    addresses = [tensor.data_ptr() for tensor in leaves]
    extra = sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in addresses)
    table = size.images * size.positions * size.codewords * compute_dtype(leaves[0].dtype).itemsize
    assert arguments["x"].data_ptr() in [tensor.data_ptr() for tensor in saved]
    assert extra <= (table if name == "encode" else 0)


def peak_of_both_passes(name, arguments, autocast):
    function = torch.autocast("cuda", enabled=autocast)(getattr(torch.ops.encoding, name))
    grad_output = random_gradient(name, arguments, torch.float32 if autocast else None)
    return timing.peak_extra_bytes(lambda: evaluate(function, arguments, grad_output))


@pytest.mark.cuda
@each_operator
@each_innermost
@each_precision("float32", "float16", "bfloat16_float32")
def test_x_is_never_copied(name, innermost, precision):
    arguments = random_arguments(name, GPU_SIZES["encnet"], "cuda", precision)
    arguments = with_innermost(name, arguments, innermost)
    peak = peak_of_both_passes(name, arguments, autocast=precision == "bfloat16_float32")
    assert peak < 2 * arguments["x"].nbytes  # one of the two is its gradient


@pytest.mark.cuda
@each_innermost
@pytest.mark.parametrize("workload", ["encnet", "encnet_769"])
def test_encode_needs_its_gradient_and_a_quarter_of_x(innermost, workload):
    shared_kb = int(os.environ.get("ENCODING_OPS_SHARED_KB", "99"))
    if torch.cuda.get_device_capability() < (8, 0) or shared_kb < 99:
        pytest.skip("the fused kernel needs sm_80 and 99 KB of shared memory")
    arguments = random_arguments("encode", GPU_SIZES[workload], "cuda")
    arguments = with_innermost("encode", arguments, innermost)
    assert peak_of_both_passes("encode", arguments, autocast=False) <= 1.25 * arguments["x"].nbytes
