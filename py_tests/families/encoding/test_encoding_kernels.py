"""encode, scaled_l2 and aggregate against float64, on every path through their kernels."""

from functools import partial
from itertools import combinations

import pytest
import torch
from torch.testing import assert_close

import encoding_references
import matrix_forms
from encoding_cases import (
    ARGUMENTS,
    INNERMOST,
    SIZES,
    Problem,
    Size,
    each_kernel,
    each_operator,
    each_precision,
    each_size_and_precision,
    random_arguments,
    random_gradient,
    with_innermost,
)
from support import evaluate, thread_count

pytestmark = each_operator


def among_nans(tensor, offset, row_padding=0):
    """A copy with the same order of strides, where any read of its surroundings will show."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    *outer, length = tensor.permute(order).shape
    padded = torch.Size([*outer, length + row_padding])
    storage = tensor.new_full([padded.numel() + 2 * offset], torch.nan)
    view = storage[offset:-offset].view(padded)[..., :length]
    return view.movedim(tuple(range(tensor.dim())), order).copy_(tensor)


def test_the_two_references_agree(name):
    arguments = random_arguments(name, SIZES["odd_128"], "cpu", "float64")
    grad_output = random_gradient(name, arguments)
    assert_close(
        evaluate(getattr(matrix_forms, name), arguments, grad_output),
        evaluate(getattr(encoding_references, name), arguments, grad_output),
        rtol=0,
        atol=1e-12,
    )


@pytest.mark.portable
@each_size_and_precision
def test_sizes(name, device, size, precision):
    Problem(name, random_arguments(name, size, device, precision)).check_both_layouts()


@pytest.mark.portable
@each_precision("float32", "float64", "bfloat16")
def test_few_positions_on_the_cpu(name, precision):
    """Lanes are features in either layout, and several images share a partial sum."""
    problem = Problem(name, random_arguments(name, Size(43, 6, 523, 5), "cpu", precision))
    problem.check_both_layouts()


def test_cpu_results_do_not_depend_on_the_threads(name):
    arguments = random_arguments(name, Size(43, 6, 200, 32), "cpu", "float32")
    step = partial(
        evaluate, getattr(torch.ops.encoding, name), arguments, random_gradient(name, arguments)
    )
    assert_close(*(thread_count(count)(step)() for count in (1, 3)), rtol=0, atol=0)


@each_kernel
@each_precision("float32", "float16", "bfloat16_float32")
def test_every_subset_of_gradients(name, device, size, precision):
    problem = Problem(name, random_arguments(name, size, device, precision))
    for count in (1, 2):
        for wanted in combinations(ARGUMENTS[name], count):
            problem.check_both_layouts(wanted=wanted)


@each_kernel
@each_precision("float32", "float16", "bfloat16")
def test_views_into_larger_tensors(name, device, size, precision):
    problem = Problem(name, random_arguments(name, size, device, precision))
    for innermost in INNERMOST:
        dense = with_innermost(name, problem.arguments, innermost)
        for placement in [(1, 0), (2, 0), (8, 8), (8, 3)]:
            views = {key: among_nans(tensor, *placement) for key, tensor in dense.items()}
            problem.check(views, among_nans(problem.grad_output, *placement))


@each_kernel
@each_precision("float32", "bfloat16")
def test_strided_and_expanded_incoming_gradients(name, device, size, precision):
    arguments = random_arguments(name, size, device, precision)
    dense = random_gradient(name, arguments)
    problem = Problem(name, arguments, dense)
    problem.check(grad_output=dense.mT.contiguous().mT)
    problem.check(grad_output=dense.repeat_interleave(2, 2)[..., ::2])
    for part in (dense[:1], dense[:, :1], dense[..., :1]):
        Problem(name, arguments, part.expand_as(dense)).check()


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_expanded_arguments(name, device, dim):
    arguments = random_arguments(name, SIZES["odd_128"], device)
    expanded = {
        key: tensor.narrow(dim, 0, 1).expand_as(tensor) if tensor.dim() == 3 else tensor
        for key, tensor in arguments.items()
    }
    Problem(name, expanded).check()


@each_kernel
@each_precision("float32", "float16_float32", "bfloat16_float32", "float64")
def test_common_offset_does_not_cancel(name, device, size, precision):
    offset = 1000 if precision in ("float32", "float64") else 32  # 16 bits must still resolve x
    arguments = random_arguments(name, size, device, precision, offset=offset)
    Problem(name, arguments).check_both_layouts()


@each_kernel
@each_precision("float32", "bfloat16_float32")
def test_features_that_are_all_positive(name, device, size, precision):
    """As after a ReLU. Errors of one sign, such as a tensor core's truncation, then add up."""
    arguments = random_arguments(name, size, device, precision)
    positive = {key: t if key == "scale" else t.abs() for key, t in arguments.items()}
    Problem(name, positive).check_both_layouts()


@each_kernel
@each_precision("float32", "float16_float32", "bfloat16_float32")
@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30], ids=["tiny", "huge"])
def test_gradients_have_the_range_of_float32(name, device, size, precision, factor):
    """Loss scaling makes such gradients. That of a float16 x could not hold the result."""
    arguments = random_arguments(name, size, device, precision)
    grad_output = factor * random_gradient(name, arguments, torch.float32)
    Problem(name, arguments, grad_output).check(
        function=torch.autocast(device)(getattr(torch.ops.encoding, name)),
        wanted=[key for key, tensor in arguments.items() if tensor.dtype != torch.float16],
    )


@each_kernel
@each_precision("float32", "float16", "bfloat16")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_bad_values_stay_in_their_image(name, device, size, precision, bad):
    op = getattr(torch.ops.encoding, name)
    # With more tiles than blocks, a block meets a good image after a bad one.
    size = size._replace(images=301 if device == "cuda" else 5, positions=37)
    arguments = random_arguments(name, size, device, precision)
    grad_output = random_gradient(name, arguments)
    per_image = ["output", *(key for key, tensor in arguments.items() if tensor.dim() == 3)]
    for innermost in INNERMOST:
        good = with_innermost(name, arguments, innermost)
        spoiled = good | {"x": good["x"].clone()}
        spoiled["x"][1::2, 0, 0] = spoiled["x"][1::2, -1, -1] = bad
        expected, got = (evaluate(op, tensors, grad_output) for tensors in (good, spoiled))
        assert not got["output"][1::2].flatten(1).isfinite().all(1).any()
        for key in per_image:
            assert_close(got[key][::2], expected[key][::2], rtol=0, atol=0)


@pytest.mark.parametrize("empty", Size._fields)
@each_precision("float32", "bfloat16_float32", "float64")
def test_empty_sums_are_zero(name, device, empty, precision, unwritten_memory_is_nan):
    arguments = random_arguments(name, Size(2, 5, 4, 3)._replace(**{empty: 0}), device, precision)
    grad_output = random_gradient(name, arguments)
    got = evaluate(getattr(torch.ops.encoding, name), arguments, grad_output)
    like = {"output": grad_output, **arguments}
    assert_close(got, {key: torch.zeros_like(t) for key, t in like.items()}, rtol=0, atol=0)


@each_kernel
@each_precision("float32", "bfloat16")
def test_results_repeat_bit_for_bit(name, device, size, precision, unwritten_memory_is_nan):
    size = size._replace(images=7, positions=2001 if device == "cuda" else 201)
    arguments = random_arguments(name, size, device, precision)
    grad_output = random_gradient(name, arguments)
    for innermost in INNERMOST:
        tensors = with_innermost(name, arguments, innermost)
        first, *others = (
            evaluate(getattr(torch.ops.encoding, name), tensors, grad_output) for _ in range(3)
        )
        assert_close(others, [first] * len(others), rtol=0, atol=0)
