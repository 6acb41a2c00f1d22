"""encode, scaled_l2 and aggregate with tensors of several dtypes, with and without autocast."""

from itertools import product

import pytest
import torch

from encoding_cases import SIZES, Problem, each_operator, random_arguments, random_gradient
from encoding_ops.functional import aggregate, encode, scaled_l2
from support import assert_values

NARROW = [torch.float16, torch.bfloat16]


def in_dtypes(arguments, dtypes):
    return {key: t.to(dtype) for (key, t), dtype in zip(arguments.items(), dtypes, strict=True)}


@each_operator
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_any_one_argument_may_be_float32_beside_a_16_bit_x(name, device, dtype):
    arguments = random_arguments(name, SIZES["odd_128"], device)
    for wide in arguments.keys() - {"x"}:
        dtypes = [torch.float32 if key == wide else dtype for key in arguments]
        Problem(name, in_dtypes(arguments, dtypes)).check()


@each_operator
@pytest.mark.parametrize("first", [*NARROW, torch.float32], ids=str)
def test_autocast_takes_any_mix_and_gives_float32(name, device, first):
    arguments = random_arguments(name, SIZES["odd_128"], device)
    grad_output = random_gradient(name, arguments)
    function = torch.autocast(device)(getattr(torch.ops.encoding, name))
    for others in product([*NARROW, torch.float32], repeat=2):
        Problem(name, in_dtypes(arguments, [first, *others]), grad_output).check(function=function)


@each_operator
def test_autocast_leaves_float64_alone(name, device):
    problem = Problem(name, random_arguments(name, SIZES["odd_128"], device, "float64"))
    problem.check(function=torch.autocast(device)(getattr(torch.ops.encoding, name)))


def test_distances_beyond_float16(device):
    x = torch.full((1, 1, 128), 30, dtype=torch.float16, device=device)
    codewords = torch.arange(2.0, device=device)[:, None].repeat(1, 128)
    scale = torch.full((2,), -1.0, device=device)
    with torch.autocast(device, torch.float16):
        logits = scaled_l2(x, codewords, scale)
        results = [aggregate(logits.softmax(2), x, codewords), encode(x.mT, codewords, scale)]
    results.append(encode(x.mT, codewords.half(), scale.half()))
    assert_values(logits, [-128 * 30**2, -128 * 29**2], atol=0.1)
    for encoded in results:
        assert_values(encoded, [0] * 128 + [29] * 128)


def test_sums_beyond_float16(device):
    x = torch.full((1, 10_000, 1), 8, dtype=torch.float16, device=device)
    codewords, scale = x.new_zeros(1, 1), x.new_ones(1)
    with torch.autocast(device, torch.float16):
        assert_values(encode(x.mT, codewords, scale), [80_000])
        assert_values(aggregate(torch.ones_like(x), x, codewords), [80_000])
