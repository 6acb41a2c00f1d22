"""What is particular to RFConv2d."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import encoding_references
from encoding_ops.nn import RFConv2d

SETTINGS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": 7, "padding": 3, "stride": 2, "bias": False},
    {"kernel_size": (3, 1), "padding": (2, 0), "dilation": (2, 1), "groups": 2},
    {"kernel_size": 3},
    *(
        {"kernel_size": 3, "padding": 1, "padding_mode": mode}
        for mode in ("reflect", "replicate", "circular")
    ),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("average", [False, True], ids=["rectify", "average"])
@pytest.mark.parametrize(
    ("shape", "out_channels"), [((2, 4, 9, 8), 6), ((4, 9, 8), 2)], ids=["widens", "unbatched"]
)
def test_is_a_convolution_then_rectify(device, settings, average, shape, out_channels):
    options = settings | {"device": device, "dtype": torch.float64}
    layer = RFConv2d(4, out_channels, **options, average_mode=average)
    plain = nn.Conv2d(4, out_channels, **options)
    plain.load_state_dict(layer.state_dict(), strict=True)
    x = torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)

    got = layer(x)
    geometry = (plain.kernel_size, plain.stride, plain.padding, plain.dilation)
    expected = encoding_references.rectify(plain(x), shape[-2:], *geometry, average)
    assert_close(got, expected)
    assert_close(
        torch.autograd.grad(got.square().sum(), [x, *layer.parameters()]),
        torch.autograd.grad(expected.square().sum(), [x, *plain.parameters()]),
    )


def test_arguments_are_those_of_torch_plus_average_mode():
    ours, theirs = (list(inspect.signature(cls).parameters) for cls in (RFConv2d, nn.Conv2d))
    assert ours == [*theirs[:-2], "average_mode", *theirs[-2:]]


@pytest.mark.parametrize(
    ("padding", "average", "rectifies"),
    [(0, False, False), ((0, 1), False, True), (0, True, True), ("valid", False, False)],
)
def test_attributes(padding, average, rectifies):
    layer = RFConv2d(1, 1, 3, padding=padding, average_mode=average)
    assert (layer.average, layer.rectify) == (average, rectifies)
    assert ("average_mode=True" in repr(layer)) == average


def test_follows_attributes_that_change_later():
    """Segmentation code dilates a backbone in this way."""
    layer, dilated = RFConv2d(2, 2, 3, 2, 1), RFConv2d(2, 2, 3, 1, 2, 2)
    dilated.load_state_dict(layer.state_dict())
    layer.stride, layer.padding, layer.dilation = (1, 1), (2, 2), (2, 2)
    x = torch.randn(1, 2, 8, 8)
    assert_close(layer(x), dilated(x))
    layer.rectify = False
    assert_close(layer(x), nn.Conv2d.forward(layer, x))


def test_same_padding_must_be_symmetric():
    assert RFConv2d(1, 1, (3, 5), padding="same", dilation=(3, 1)).padding == (3, 2)
    with pytest.raises(ValueError, match="RFConv2d: expected padding to be equal on both sides"):
        RFConv2d(1, 1, 2, padding="same")
