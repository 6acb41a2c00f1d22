"""Tensors of over 2^31 elements."""

import os

import pytest
import torch
from torch.testing import assert_close

import references
from encoding_ops.functional import aggregate, encode, moments, scaled_l2, syncbn_forward_
from support import assert_values, each_layout

NEEDED_BYTES = 15e9


@pytest.fixture(autouse=True)
def _enough_memory(device):
    if device == "cuda":
        available = torch.cuda.mem_get_info()[0]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - 4e9
    if available < NEEDED_BYTES:
        pytest.skip(f"needs {NEEDED_BYTES / 1e9:.0f} GB of memory")
    yield
    torch.cuda.empty_cache()  # for other test processes on this GPU


def extremes(tensor):
    return [float(tensor.amin()), float(tensor.amax())]


@pytest.mark.parametrize(
    "shape",
    [(2, 8, 2**27 + 3), (2, 1, 2**30 + 3), (2**25 + 2, 64)],
    ids=["planar", "one_channel", "rows"],
)
def test_syncbn(device, shape):
    # Half of each channel is 1 and half is 5.
    x = torch.ones(shape, dtype=torch.bfloat16, device=device)
    half = len(x) // 2
    x[half:] = 5
    ones = torch.ones(shape[1], device=device)
    assert_close(moments(x), (3 * ones, 13 * ones))

    weight = ones.clone().requires_grad_()
    y = syncbn_forward_(x, weight, None, None, None)
    assert [extremes(part) for part in y.detach().split(half)] == [[-1, -1], [1, 1]]
    y.backward(y.detach())
    assert_close(weight.grad, ones * (y.numel() // shape[1]), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("images", "positions", "innermost"),
    [
        (1, 2**24 + 2**18 + 3, "positions"),
        (1, 2**24 + 3, "features"),
        (2**12 + 1, 2**12, "positions"),
    ],
    ids=["one_planar_image", "one_image_of_rows", "many_images"],
)
def test_encode(device, images, positions, innermost):
    shape = (images, 128, positions) if innermost == "positions" else (images, positions, 128)
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    x = x if innermost == "positions" else x.mT
    # The last position belongs wholly to the last codeword, and all others lie on the middle one.
    x[-1, :, -1] = 3
    codewords = torch.tensor([[-2.0], [0.0], [2.0]], device=device).repeat(1, 128)

    encoded = encode(x.requires_grad_(), codewords, -torch.ones(3, device=device))
    expected = torch.zeros_like(encoded)
    expected[-1, -1] = 1
    assert_close(encoded, expected)

    (gradient,) = torch.autograd.grad(encoded, x, (codewords + 5).expand_as(encoded))
    assert extremes(gradient[-1, :, -1]) == [7, 7]
    gradient[-1, :, -1] = 5
    assert extremes(gradient) == [5, 5]


@pytest.mark.parametrize(
    ("features", "codewords"), [(128, 2), (2, 32)], ids=["large_x", "large_table"]
)
def test_scaled_l2_and_aggregate(device, features, codewords):
    positions = 2**31 // max(features, codewords) + 3
    x = torch.zeros(1, positions, features, dtype=torch.bfloat16, device=device)
    x[0, -1] = 2
    origins = x.new_zeros(codewords, features)

    # Each logit is the mean square of its position.
    table = scaled_l2(x.requires_grad_(), origins, x.new_full([codewords], 1 / features))
    assert [extremes(part) for part in table.detach().split(positions - 1, 1)] == [[0, 0], [4, 4]]
    last = torch.autograd.grad(table, x, table.detach())[0][0, -1].clone()
    assert_values(last, [2 * 4 * 2 * codewords / features] * features)

    table = table.detach().requires_grad_()
    encoded = aggregate(table, x, origins)
    assert extremes(encoded.detach()) == [8, 8]
    table_gradient, x_gradient = torch.autograd.grad(encoded, [table, x], torch.ones_like(encoded))
    assert_values(table_gradient[0, -2:], [0] * codewords + [2 * features] * codewords)
    assert_values(x_gradient[0, -2:], [0] * features + [4 * codewords] * features)


@each_layout
def test_rectify(device, layout):
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    shape = (2**11 + 1, 64, 128, 128)
    output = torch.empty(shape, dtype=torch.bfloat16, device=device, memory_format=memory_format)
    convolution = (shape[2:], [3, 3], [1, 1], [1, 1], [1, 1])
    expected = references.rectify(output[0].fill_(1), *convolution).bfloat16()

    for rectify in (torch.ops.encoding.rectify, torch.ops.encoding._rectify_):
        ends = rectify(output.fill_(1), *convolution)[[0, -2, -1]]
        assert_close(ends, expected.expand_as(ends), rtol=0, atol=0)
