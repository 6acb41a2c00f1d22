"""What is particular to Encoding, EncodingDrop, EncodingCosine and ContextEncoding."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import encoding_references
from encoding_ops.nn import ContextEncoding, Encoding, EncodingCosine, EncodingDrop
from support import assert_values, each_layout, in_layout

each_class = pytest.mark.parametrize("layer_class", [Encoding, EncodingDrop, EncodingCosine])
each_softmax = pytest.mark.parametrize("softmax_dim", [1, 2])
each_rank = pytest.mark.parametrize("positions", [(7,), (4, 5)], ids=str)


def random_features(device, positions=(4, 5), layout="contiguous"):
    x = torch.randn(3, 6, *positions, device=device, dtype=torch.float64)
    return in_layout(x, layout).requires_grad_()


def assert_same_function(got, expected, leaves):
    incoming = torch.randn_like(got)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y, leaves, incoming) for y in (got, expected)))


@each_softmax
@each_rank
@each_layout
def test_encoding(device, softmax_dim, positions, layout):
    layer = Encoding(6, 4, device, torch.float64, softmax_dim=softmax_dim)
    x = random_features(device, positions, layout)
    leaves = [x, layer.codewords, layer.scale]
    assert_same_function(layer(x), encoding_references.encode(*leaves, softmax_dim), leaves)


@each_rank
@each_layout
def test_cosine_takes_plain_inner_products(device, positions, layout):
    layer = EncodingCosine(6, 4, device, torch.float64)
    x = random_features(device, positions, layout)
    rows = x.flatten(2).mT
    expected = encoding_references.aggregate(
        (rows @ layer.codewords.T).softmax(2), rows, layer.codewords
    )
    assert_same_function(layer(x), expected, [x, layer.codewords])


@each_softmax
def test_drop_differentiates_with_the_scales_of_each_call(device, softmax_dim):
    layer = EncodingDrop(6, 4, device, torch.float64, softmax_dim=softmax_dim)
    x = random_features(device)
    calls = [(layer(x), layer.scale.clone()) for _ in range(2)]
    assert (calls[0][1] != calls[1][1]).all()
    for encoded, scale in calls:
        expected = encoding_references.encode(x, layer.codewords, scale, softmax_dim)
        assert_same_function(encoded, expected, [x, *layer.parameters()])


def test_drop_draws_for_each_sample_of_vmap_and_stores_nothing(device):
    layer = EncodingDrop(6, 4, device, torch.float64)
    before = layer.scale.clone()
    x = random_features(device)
    twice = x.expand(2, *x.shape)
    assert not torch.equal(*torch.vmap(layer, randomness="different")(twice))
    assert_close(*torch.vmap(layer, randomness="same")(twice))
    assert_close(layer.scale, before)


def test_drop_ignores_its_stored_scales(device):
    layer = EncodingDrop(6, 1000, device, torch.float64)
    x = random_features(device)
    torch.nn.init.constant_(layer.scale, 7)
    layer(x)
    assert_values(torch.stack([*layer.scale.aminmax(), layer.scale.mean()]), [-1, 0, -0.5], 0.05)
    halves = torch.full_like(layer.scale, -0.5)
    assert_close(layer.eval()(x), encoding_references.encode(x, layer.codewords, halves))
    assert_close(layer.scale, halves)


@each_softmax
def test_half_layer_has_float32_logits(device, softmax_dim):
    layer = Encoding(128, 2, device, torch.float16, softmax_dim=softmax_dim)
    layer.load_state_dict(
        {"codewords": torch.arange(2.0)[:, None].expand(2, 128), "scale": -torch.ones(2)}
    )
    x = torch.full((1, 128, 1), 30, dtype=torch.float16, device=device)
    assert_values(layer(x)[0, :, 0], [30 if softmax_dim == 1 else 0, 29])


@each_class
def test_checkpoint_keys_and_printed_form(layer_class):
    layer = layer_class(D=512, K=32)
    expected = {"codewords": (32, 512)} | (
        {} if layer_class is EncodingCosine else {"scale": (32,)}
    )
    assert {key: tensor.shape for key, tensor in layer.state_dict().items()} == expected
    assert repr(layer) == f"{layer_class.__name__}(N x 512=>32x512)"
    assert (layer.D, layer.K) == (512, 32)


@each_class
def test_initial_values_follow_the_seed_as_in_the_original(layer_class):
    bound = 1 / math.sqrt(4 * 6)
    torch.manual_seed(1)
    expected = [torch.empty(4, 6).uniform_(-bound, bound), torch.empty(4).uniform_(-1, 0)]
    torch.manual_seed(1)
    fresh = layer_class(6, 4)
    redrawn = layer_class(6, 4)
    torch.manual_seed(1)
    redrawn.reset_params()
    for layer in (fresh, redrawn):
        parameters = list(layer.parameters())
        assert_close(parameters, expected[: len(parameters)], rtol=0, atol=0)


def test_unknown_softmax_dim_is_refused_at_once():
    with pytest.raises(ValueError, match=r"EncodingDrop: expected softmax_dim .* got 0"):
        EncodingDrop(6, 4, softmax_dim=0)


@each_rank
@pytest.mark.parametrize("separate_source", [False, True])
def test_context_encoding(device, positions, separate_source):
    layer = ContextEncoding(6, 4, device=device, dtype=torch.float64)
    x = random_features(device, positions)
    source = x[..., :3].tanh() if separate_source else x
    gated, context = layer(x, source) if separate_source else layer(x)

    encoded = encoding_references.encode(source, layer.encoding.codewords, layer.encoding.scale)
    normalized = F.batch_norm(encoded, None, None, layer.norm.weight, layer.norm.bias, True)
    expected_context = normalized.relu().mean(1)
    expected_gated = torch.einsum("bc...,bc->bc...", x, layer.gate(expected_context).sigmoid())
    assert_close((gated, context), (expected_gated, expected_context))
    leaves = [source, *layer.parameters()]
    assert_same_function(gated, expected_gated, leaves)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gating_keeps_dtype_and_layout_under_autocast(device, layout, dtype):
    x = random_features(device, layout=layout).to(dtype)
    with torch.autocast(device, torch.bfloat16):
        gated, context = ContextEncoding(6, 4, device=device)(x)
    assert (gated.dtype, gated.stride(), context.dtype) == (dtype, x.stride(), torch.float32)
