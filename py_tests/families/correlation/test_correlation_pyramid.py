"""CorrelationPyramid, against the all-pairs volume of torchvision's RAFT."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torchvision.models.optical_flow import raft

from correlation_cases import local_problem
from encoding_ops.nn import CorrelationPyramid
from support import (
    assert_values,
    each_16_bit_dtype,
    each_layout,
    evaluate,
    needs_torchscript,
    peak_bytes,
)

SHAPE = (2, 24, 17, 19)


def ours(fmap1, fmap2, coords):
    return CorrelationPyramid(fmap1, fmap2, num_levels=3, radius=2)(coords)


def all_pairs(fmap1, fmap2, coords):
    block = raft.CorrBlock(num_levels=3, radius=2)
    block.build_pyramid(fmap1, fmap2)
    return block.index_pyramid(centroids_coords=coords)


def maps_and_coords(shape, device, dtype=torch.float32):
    """No position is whole on any level, since the slope jumps there."""
    tensors = local_problem(shape, device, dtype).tensors
    return tensors | {"coords": tensors["coords"] + 2**-11}


def with_pyramid(model):
    changed = copy.deepcopy(model)
    block = model.corr_block
    changed.corr_block = CorrelationPyramid(num_levels=block.num_levels, radius=block.radius)
    assert changed.corr_block.out_channels == block.out_channels
    return changed


def in_float64(model):
    """So that rounding flips no ReLU. RAFT makes its first coordinates in float32."""
    look_up = model.corr_block.index_pyramid
    model.corr_block.index_pyramid = lambda centroids_coords: look_up(centroids_coords.double())
    model.update_block.register_forward_pre_hook(
        lambda _, inputs: tuple(t.double() for t in inputs)
    )
    return model.double()


@each_layout
def test_equals_the_all_pairs_volume(device, layout):
    tensors = maps_and_coords(SHAPE, device, torch.float64)
    if layout == "channels_last":
        tensors = {key: t.to(memory_format=torch.channels_last) for key, t in tensors.items()}
    grad_output = torch.randn(2, 75, *SHAPE[2:], device=device, dtype=torch.float64)
    got, expected = (evaluate(block, tensors, grad_output) for block in (ours, all_pairs))
    assert_close(got, expected, rtol=1e-7, atol=1e-7)  # torchvision's √C is a float32
    assert got["output"].is_contiguous()
    with torch.no_grad():
        assert_close(ours(**tensors), got["output"], rtol=0, atol=0)


@pytest.mark.parametrize("build", [raft.raft_small, raft.raft_large], ids=["small", "large"])
def test_raft_gives_the_same_flow_and_gradients(device, build):
    model = build().to(device).eval()
    images = torch.rand(2, 1, 3, 128, 136, device=device, dtype=torch.float64)

    def step(network):
        flows = network(*images, num_flow_updates=3)
        loss = sum(flow.square().mean() for flow in flows)
        return flows, torch.autograd.grad(loss, list(network.parameters()))

    assert_close(
        step(in_float64(with_pyramid(model))), step(in_float64(model)), rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize("script", [False, pytest.param(True, marks=needs_torchscript)])
@torch.no_grad()
def test_raft_infers_the_same_flow_in_float32(script):
    model = raft.raft_small().eval()
    changed = torch.jit.script(with_pyramid(model)) if script else with_pyramid(model)
    images = torch.rand(2, 1, 3, 128, 128)
    assert_close(changed(*images, 2), model(*images, 2), rtol=1e-4, atol=1e-4)


def test_building_again_replaces_the_maps(device):
    *maps, coords = maps_and_coords(SHAPE, device).values()
    pyramid = CorrelationPyramid(*reversed(maps), num_levels=3, radius=2)
    pyramid.build_pyramid(*maps)
    assert_close(pyramid.index_pyramid(coords), ours(*maps, coords), rtol=0, atol=0)
    assert not pyramid.state_dict()


def test_level_may_be_one_pixel_high(device):
    ones = torch.ones(1, 4, 2, 4, device=device)
    windows = CorrelationPyramid(ones, ones, num_levels=2, radius=0)(ones[:, :2])
    assert_values(windows[..., 0, 0], [2, 1])  # half of the second level's lookup is outside


@each_16_bit_dtype
@pytest.mark.parametrize("channels", [64, 96])
def test_16_bit_maps_cost_one_more_rounding(device, dtype, channels):
    fmap1, fmap2, coords = maps_and_coords((1, channels, 17, 19), device, dtype).values()
    got, exact = ours(fmap1, fmap2, coords), ours(fmap1.double(), fmap2.double(), coords.double())
    assert got.dtype == dtype
    for level, wanted in zip(got.chunk(3, 1), exact.chunk(3, 1), strict=True):
        # Two independent roundings are off by √2 times as much as one.
        assert (level - wanted).norm() < 1.5 * (wanted.to(dtype) - wanted).norm()


def test_sums_may_be_beyond_float16(device):
    twenties = torch.full((1, 256, 2, 2), 20, device=device, dtype=torch.float16)
    pyramid = CorrelationPyramid(twenties, twenties, num_levels=2, radius=0)
    assert_values(pyramid(torch.zeros(1, 2, 2, 2, device=device)), [256 * 400 / 16] * 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(device, dtype):
    tensors = maps_and_coords(SHAPE, device, dtype)
    under_autocast = torch.autocast(device, torch.bfloat16)(ours)
    assert_close(under_autocast(**tensors), ours(**tensors), rtol=0, atol=0)


def test_no_images(device):
    assert ours(**maps_and_coords((0, *SHAPE[1:]), device)).shape == (0, 75, *SHAPE[2:])


@torch.no_grad()
def test_inference_at_1080p_needs_under_150_megabytes(device):
    fmap1, fmap2, coords = maps_and_coords((1, 256, 135, 240), device).values()
    assert peak_bytes(lambda: CorrelationPyramid(fmap1, fmap2)(coords), device) < 150e6


MAP = torch.ones(1, 2, 8, 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(CorrelationPyramid, num_levels=0), ValueError, "num_levels to be at least 1"),
        (partial(CorrelationPyramid, 4, 4), TypeError, "fmap1 and fmap2 to be two tensors"),
        (partial(CorrelationPyramid, MAP), TypeError, "fmap1 and fmap2 to be two tensors"),
        (partial(CorrelationPyramid, MAP, MAP[0]), ValueError, "fmap1 and fmap2 to be of 4 dim"),
        (partial(CorrelationPyramid, MAP, MAP), ValueError, "fmap2 to be at least 8 pixels"),
        (partial(CorrelationPyramid(), MAP), RuntimeError, "build_pyramid to be called first"),
    ],
)
def test_refusal(call, error, message):
    with pytest.raises(error, match=f"^CorrelationPyramid: expected {message}"):
        call()
