import math

import pytest
import torch
from torch.testing import assert_close

import deformable_references
from deformable_cases import levels_of
from encoding_ops.nn import DeformConv2d, MSDeformAttn

SHAPES = [(6, 7), (3, 4)]


def attention_and_inputs(device, coordinates):
    layer = MSDeformAttn(12, n_levels=2, n_heads=3, n_points=5).to(device, torch.float64)
    for parameter in layer.parameters():
        parameter.detach().normal_(0, 0.5)
    query, pixels = (torch.randn(2, count, 12, device=device).double() for count in (9, 54))
    reference = torch.rand(2, 9, 2, coordinates, device=device).double()
    padding = torch.rand(2, 54, device=device) < 0.3
    return layer, (query, reference, pixels, *levels_of(SHAPES, device).values(), padding)


@pytest.mark.parametrize("coordinates", [2, 4], ids=["points", "boxes"])
def test_attention_layer(device, coordinates):
    layer, inputs = attention_and_inputs(device, coordinates)
    query, reference, pixels, shapes, starts, padding = inputs
    value = (layer.value_proj(pixels) * ~padding[..., None]).view(2, 54, 3, 4)
    weights = layer.attention_weights(query).view(2, 9, 3, 10).softmax(3).view(2, 9, 3, 2, 5)
    locations = layer.sampling_offsets(query).view(2, 9, 3, 2, 5, 2).clone()
    for level, (height, width) in enumerate(SHAPES):
        own = reference[:, :, None, level, None]
        unit = own[..., 2:] / 10 if coordinates == 4 else own.new_tensor([1 / width, 1 / height])
        locations[:, :, :, level] = own[..., :2] + locations[:, :, :, level] * unit
    attended = deformable_references.ms_deform_attn(value, shapes, starts, locations, weights)
    assert_close(layer(*inputs), layer.output_proj(attended))


def test_attention_starts_with_equal_weights_on_rays():
    layer = MSDeformAttn()
    assert list(layer.state_dict()) == [
        f"{name}.{part}"
        for name in ("sampling_offsets", "attention_weights", "value_proj", "output_proj")
        for part in ("weight", "bias")
    ]
    rays = torch.tensor([(1.0, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    expected = rays[:, None, None] * torch.tensor([1, 2, 3, 4])[:, None]
    assert_close(layer.sampling_offsets.bias.view(8, 4, 4, 2), expected.expand(8, 4, 4, 2))
    nonzero = {name for name, parameter in layer.named_parameters() if parameter.any()}
    assert nonzero == {"sampling_offsets.bias", "value_proj.weight", "output_proj.weight"}


def test_attention_in_bfloat16_keeps_its_locations_in_float32(device):
    """In bfloat16, 0.75 + 1 / 1024 would be 0.75."""
    layer = MSDeformAttn(1, 1, 1, 1).to(device, torch.bfloat16)
    for linear in (layer.value_proj, layer.output_proj):
        linear.weight.detach().fill_(1)
    pixels = torch.zeros(1, 1024, 1, device=device, dtype=torch.bfloat16)
    pixels[0, 769] = 1
    reference = pixels.new_tensor([0.75, 0.5]).view(1, 1, 1, 2)
    assert layer(pixels[:, :1], reference, pixels, *levels_of([(1, 1024)], device).values()) == 0.5


def test_convolution_layer_takes_torchvisions_state(device):
    torchvision = pytest.importorskip("torchvision")
    arguments = (6, 4, (3, 2), (2, 1), (1, 0), (1, 2), 2)
    theirs, ours = torchvision.ops.DeformConv2d(*arguments), DeformConv2d(*arguments)
    assert ours.weight.abs().max().item() == pytest.approx(1 / math.sqrt(18), rel=0.1)
    ours.load_state_dict(theirs.state_dict())
    inputs = [
        torch.randn(2, *shape, device=device) for shape in ((6, 9, 8), (36, 5, 6), (18, 5, 6))
    ]
    assert_close(ours.to(device)(*inputs), theirs.to(device)(*inputs))
    assert list(DeformConv2d(1, 1, 1, bias=False).state_dict()) == ["weight"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MSDeformAttn(10, n_heads=4), "d_model to be a positive multiple of n_heads"),
        (lambda: DeformConv2d(4, 3, 1, groups=2), "out_channels to be a positive multiple of gr"),
        (lambda: DeformConv2d(4, 4, 1, groups=0), "in_channels to be a positive multiple of gro"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_bad_reference_points_are_refused():
    layer, inputs = attention_and_inputs("cpu", 3)
    with pytest.raises(ValueError, match=r"reference_points to be .*, got \[2, 9, 2, 3\]"):
        layer(*inputs)
