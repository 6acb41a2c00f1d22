"""Absurd options and sizes get a quick error or a right result, from inner operators too.

Nothing here is timed: what these tests look for would take years, or all memory.
"""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from calls import OursOn, assert_like_meta, each_operator
from operator_table import OPERATORS
from recording import each_sample, public_call, valid_calls
from support import assert_values

INTEGERS = [0, -1, 2**29 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 5e-324, 1e-30, 1e30, 1e300, math.inf, -math.inf, math.nan]
STRINGS = ["", "none", "relu", "leaky_relu", "elu", "silu", "sum", "avg", "linear", "soft"]
ABSURD = {"int": INTEGERS, "float": FLOATS, "str": STRINGS, "bool": [False, True]}
# Each is within some operator's limits, where products of two or three overflow.
LARGE = [1, 2, 3, 2**12, 2**14 - 1, 2**16, 2**24, 2**28 - 1, 2**29 - 1, 2**31 - 1]

SMALL = 2**18  # elements
BEYOND_ANY_MEMORY = 2**48


def absurd_values(kind, valid):
    """For an argument of that type in a schema."""
    if kind.startswith("Optional["):
        return [None, *absurd_values(kind.removeprefix("Optional[")[:-1], valid)]
    if kind == "List[bool]":
        return list(itertools.product([False, True], repeat=len(valid)))
    if not kind.startswith("List["):
        return ABSURD.get(kind, [])
    values = ABSURD.get(kind.removeprefix("List[")[:-1], [])
    # Each value takes one place in turn, and then all of them.
    places = itertools.cycle(range(len(valid)))
    one_changed = [[*valid[:i], v, *valid[i + 1 :]] for v, i in zip(values, places, strict=False)]
    all_changed = [[value] * len(valid) for value in values]
    return [[], valid[:-1], valid + valid[-1:], valid * 9, *one_changed, *all_changed]


def with_each_absurd_option(call):
    for argument in call.op._schema.arguments:
        for value in absurd_values(str(argument.type), call.arguments[argument.name]):
            yield call.with_({argument.name: value})


def is_merely_large(call):
    """A valid call, which needs as much time and memory as it asks for."""
    results = [] if call.name == "nms" else call.attempt("meta")
    if results is None:
        return False
    largest = max(tensor.numel() for tensor in [*results, *call.tensors.values()])
    return SMALL < largest < BEYOND_ANY_MEMORY


@each_operator
@pytest.mark.parametrize("batch", [6, 0])
def test_each_absurd_option(device, name, batch):
    for valid in valid_calls(name, batch=batch):
        for call in with_each_absurd_option(valid):
            if not is_merely_large(call):
                assert_like_meta(call, device)


@each_sample
def test_an_absurd_option_that_is_accepted_is_obeyed(device, sample):
    for call in with_each_absurd_option(public_call(sample, sample.make("cpu", torch.float64))):
        if is_merely_large(call) or (got := call.attempt(device)) is None:
            continue
        arguments = call.on("cpu").arguments
        arguments.pop("group", None)
        expected = sample.reference(**arguments)
        expected = expected if isinstance(expected, tuple) else (expected,)
        assert_close(
            got[: len(expected)], expected, equal_nan=True, msg=lambda text, c=call: f"{c}: {text}"
        )


def integer_options(name):
    arguments = getattr(torch.ops.encoding, name).default._schema.arguments
    return [argument.name for argument in arguments if "int" in str(argument.type)]


@pytest.mark.parametrize(
    "name", [name for name in OPERATORS if name[0] != "_" and integer_options(name)]
)
@given(data=st.data(), batch=st.sampled_from([6, 0]))
def test_large_options_together(device, name, data, batch):
    """Such as a kernel and a padding that cancel, so that the result stays small."""
    call = valid_calls(name, batch=batch)[0]
    large = st.sampled_from(data.draw(st.lists(st.sampled_from(LARGE), min_size=1, max_size=3)))
    for key in integer_options(name):
        valid = call.arguments[key]
        values = st.lists(large, min_size=2, max_size=2) if isinstance(valid, list) else large
        call = call.with_({key: data.draw(st.just(valid) | values, label=key)})
    if is_merely_large(call) or assert_like_meta(call, device) is None:
        return
    call = call.on("cpu")
    leaf = next(iter(call.tensors.values())).requires_grad_()
    with OursOn(device):
        output = tree_leaves(call.op(**call.arguments))[0]
        assert not torch.autograd.grad(output, leaf, torch.ones_like(output))[0].isnan().any()


def test_time_does_not_grow_with_a_kernel_that_lies_in_the_padding(device):
    """Along each axis, the three windows hold none, five and four of the pixels."""
    ones = torch.ones(1, 1, 5, 5, device=device, requires_grad=True)
    window = {"kernel_size": 2**29 - 1, "padding": 2**29 - 1, "stride": 2**28}
    output = torch.ops.encoding.correlation(ones, ones.detach(), **window)
    output.sum().backward()
    assert_values(output, [0, 0, 0, 0, 25, 20, 0, 20, 16])
    assert output.sum() == ones.grad.sum()


def with_sizes(call, sizes):
    """Every size that is a key of `sizes` becomes its value, with all strides 0."""

    def expanded(tensor):
        return tensor.new_zeros(()).expand([sizes.get(size, size) for size in tensor.shape])

    lists = call.arguments.keys() & {"input_size", "input_sizes"}
    changes = {key: [sizes.get(size, size) for size in call.arguments[key]] for key in lists}
    return call.map(expanded).with_(changes)


def resized_calls(valid, *new_sizes):
    """The call with each choice of its sizes changed to those, wherever they occur."""
    sizes = sorted({size for tensor in valid.tensors.values() for size in tensor.shape})
    for chosen in itertools.permutations(sizes, len(new_sizes)):
        try:
            yield with_sizes(valid, dict(zip(chosen, new_sizes, strict=True)))
        except RuntimeError:
            continue  # torch cannot count that many elements


@each_operator
@pytest.mark.parametrize("size", [2**14, 2**27, 2**31, 2**40, 2**62])
def test_empty_tensors_of_absurd_size(device, name, size):
    for valid in valid_calls(name):
        for call in resized_calls(valid, 0, size):
            if not is_merely_large(call):
                assert_like_meta(call, device)


@each_operator
def test_expanded_tensors_of_absurd_size_are_refused(device, name):
    for valid in valid_calls(name):
        for size in (2**24, BEYOND_ANY_MEMORY):
            for call in resized_calls(valid, size):
                if max(tensor.numel() for tensor in call.tensors.values()) >= BEYOND_ANY_MEMORY:
                    assert call.attempt(device) is None, str(call)
