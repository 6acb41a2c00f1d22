"""encode, scaled_l2 and aggregate on values that are known by hand, or hard to get right."""

import math

import pytest
import torch
from torch.testing import assert_close

import encoding_references
from encoding_cases import (
    KERNEL_SIZES,
    Problem,
    each_innermost,
    each_kernel,
    each_precision,
    random_arguments,
    with_innermost,
)
from encoding_ops import functional
from encoding_ops.functional import aggregate, encode, scaled_l2
from support import assert_values, each_layout, in_layout, incoming_gradient

pytestmark = pytest.mark.portable

each_scaled_operator = pytest.mark.parametrize("name", ["encode", "scaled_l2"])


def leaves(device, *values):
    return [torch.tensor(v, dtype=torch.float32, device=device, requires_grad=True) for v in values]


def test_scaled_l2_by_hand(device):
    """PyTorch-Encoding's CPU gradient of the codewords has the wrong sign, and its gradient of a
    zero scale is NaN."""
    x, codewords, scale = leaves(device, [[[3, 4]]], [[0, 0], [1, 2]], [0, -2])
    logits = scaled_l2(x, codewords, scale)
    logits.sum().backward()
    assert_values(logits, [0, -16])
    assert_values(x.grad, [-8, -8])
    assert_values(codewords.grad, [0, 0, 8, 8])
    assert_values(scale.grad, [25, 8])


def test_aggregate_is_a_sum_with_any_weights(device):
    assignments, x, codewords = leaves(device, [[[2], [-3]]], [[[5], [7]]], [[1]])
    encoded = aggregate(assignments, x, codewords)
    encoded.sum().backward()
    assert_values(encoded, [2 * 4 - 3 * 6])
    assert_values(assignments.grad, [4, 6])
    assert_values(x.grad, [2, -3])
    assert_values(codewords.grad, [1])


def test_softmax_is_over_the_codewords(device):
    x, codewords, scale = leaves(device, [[[0, 0]]], [[-1], [1]], [0, -math.log(3)])
    assert_values(encode(x, codewords, scale), [2 * 0.75, 2 * -0.25])


def test_small_distance_between_large_values(device):
    assert_values(scaled_l2(*leaves(device, [[[3000.5]]], [[3000]], [1])), [0.25])


DISTANT = {
    "one": lambda codewords: codewords[-1].fill_(1e4),
    "half_alike": lambda codewords: codewords[::2].add_(1e4),
    "all_but_two": lambda codewords: codewords[2:].add_(1e4 * torch.randn_like(codewords[2:])),
    "at_the_origin": lambda codewords: codewords[1:-2].zero_(),
}


@pytest.mark.parametrize("name", ["encode", "scaled_l2", "aggregate"])
@pytest.mark.parametrize("move", DISTANT.values(), ids=DISTANT)
@pytest.mark.parametrize("offset", [0, -3000])
@each_kernel
@each_innermost
def test_distant_codewords_do_not_spoil_the_others(name, device, size, move, offset, innermost):
    arguments = random_arguments(name, size, device)
    arguments["x"] += offset
    arguments["codewords"] += offset
    before = arguments["codewords"].clone()
    move(arguments["codewords"])
    near = (arguments["codewords"] == before).all(1)
    if name == "encode":
        arguments["scale"].fill_(-0.1)

    def near_results(dtype):
        tensors = {key: tensor.to(dtype) for key, tensor in arguments.items()}
        tensors = with_innermost(name, tensors, innermost)
        leaves = [tensors[key].requires_grad_() for key in ("x", "codewords")]
        function = getattr(encoding_references if dtype == torch.float64 else functional, name)
        output = function(**tensors)
        output = output[..., near] if name == "scaled_l2" else output[:, near]
        return output, *torch.autograd.grad(output, leaves, incoming_gradient(output))

    for got, exact in zip(near_results(torch.float32), near_results(torch.float64), strict=True):
        assert (got - exact).abs().max() <= 2e-5 * exact.abs().max()


@each_kernel
@each_innermost
def test_distances_within_clusters_that_are_far_apart(device, size, innermost):
    x, codewords, scale = random_arguments("scaled_l2", size, device).values()
    codewords += 1e3 * torch.randn_like(codewords)
    x += codewords[torch.randint(size.codewords, x.shape[:2])]
    arguments = with_innermost(
        "scaled_l2", {"x": x, "codewords": codewords, "scale": scale}, innermost
    )
    exact = encoding_references.scaled_l2(x.double(), codewords.double(), scale.double())
    assert_close(scaled_l2(**arguments).double(), exact, rtol=1e-5, atol=0)


@each_kernel
def test_distances_are_never_negative(device, size):
    codewords = 100 * torch.randn(size.codewords, size.features, device=device)
    assert scaled_l2(codewords[None], codewords, codewords.new_ones(size.codewords)).min() >= 0


@each_scaled_operator
@each_kernel
@each_precision("float32", "float16_float32", "bfloat16_float32")
def test_scales_of_either_sign_and_zero(name, device, size, precision):
    arguments = random_arguments(name, size, device, precision)
    arguments["scale"] += 0.5
    arguments["scale"][::3] = 0
    Problem(name, arguments).check_both_layouts()


@each_kernel
@each_precision("float32", "float16_float32", "bfloat16_float32", "float64")
@pytest.mark.parametrize("sign", [1, -1], ids=["negative", "positive"])
def test_logits_in_the_thousands(device, size, precision, sign):
    arguments = random_arguments("encode", size, device, precision, spread=8)
    arguments["scale"] *= sign
    Problem("encode", arguments).check_both_layouts()


@each_kernel
@each_precision("float32", "bfloat16")
def test_logits_far_apart_give_everything_to_one_codeword(device, size, precision):
    x, codewords, scale = random_arguments("encode", size, device, precision).values()
    scale.fill_(-1e30)[2] = -1e20
    expected = x.new_zeros(size.images, *codewords.shape)
    expected[:, 2] = (x.double() - codewords[2, :, None]).sum(2)
    encoded = encode(x, codewords, scale)
    assert_close(encoded, expected, rtol=torch.finfo(x.dtype).eps, atol=1e-4)
    assert encoded.count_nonzero() == encoded[:, 2].count_nonzero()


@each_innermost
def test_bad_value_in_scaled_l2_stays_at_its_position(device, innermost):
    arguments = random_arguments("scaled_l2", KERNEL_SIZES["128"], device)
    arguments["x"][1, 5, 7] = math.nan
    spoiled = scaled_l2(**with_innermost("scaled_l2", arguments, innermost)).isnan()
    assert spoiled[1, 5].all()
    assert spoiled.sum() == spoiled.shape[2]


@pytest.mark.parametrize(("name", "dim"), [("scaled_l2", 2), ("aggregate", 1)])
def test_bad_codeword_leaves_the_others_alone(device, name, dim):
    arguments = random_arguments(name, KERNEL_SIZES["128"], device)
    arguments["codewords"][5, 7] = math.nan
    spoiled = getattr(torch.ops.encoding, name)(**arguments).isnan()
    assert spoiled.movedim(dim, 0).flatten(1).any(1).nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("positions", [(60,), (6, 10), (3, 4, 5), (60, 1)], ids=str)
@each_layout
def test_encode_takes_any_trailing_dimensions(device, positions, layout):
    size = KERNEL_SIZES["128"]._replace(positions=math.prod(positions))
    arguments = random_arguments("encode", size, device)
    x = in_layout(arguments["x"].unflatten(2, positions), layout)
    gradient = Problem("encode", arguments | {"x": x}).check()["x"]
    assert gradient.squeeze().stride() == x.squeeze().stride()


@each_layout
def test_encode_takes_a_crop(device, layout):
    arguments = random_arguments("encode", KERNEL_SIZES["128"], device)
    x = in_layout(arguments["x"].unflatten(2, (8, 9)), layout)
    for view in (x[:, :, 1:-1, 2:], x.mT):
        Problem("encode", arguments | {"x": view}).check()
