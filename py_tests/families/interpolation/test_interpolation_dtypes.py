"""The interpolation family with tensors of several dtypes, with and without autocast."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close

from flows import pixel_grid
from interpolation_cases import PROBLEMS, PROJECTIONS, each_of
from support import assert_values, each_16_bit_dtype, each_dtype

pytestmark = pytest.mark.each_order

ops = torch.ops.encoding
MIXABLE = [torch.float32, torch.float16, torch.bfloat16]
each_autocast = pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])


@pytest.mark.portable
@each_of(PROBLEMS)
@each_dtype
def test_one_dtype(device, make, dtype):
    for shape in [(2, 3, 5, 267), (2, 8, 6, 8), (2, 19, 9, 21)]:
        make(shape, device, dtype).check_both_layouts()


@each_of(PROBLEMS)
def test_any_mix_of_float32_and_16_bits(device, make):
    """The references take the values as they are, so a narrowed argument would show."""
    for dtypes in product(MIXABLE, repeat=len(make((1, 1, 1, 1), device).tensors)):
        problem = make((2, 5, 6, 19), device, dtypes[0])
        for key, dtype in zip(problem.tensors, dtypes, strict=True):
            tensor = problem.tensors[key]
            if tensor is not problem.features or key == "flow":
                fine = torch.randint_like(tensor, 2, dtype=torch.float32) / 2**12
                problem.tensors[key] = (tensor + fine * (tensor.frac() != 0)).to(dtype)
        problem.check()
        results = problem.run()
        assert [results[key].dtype for key in problem.tensors] == list(dtypes)
        problem.function = torch.autocast(device)(problem.function)
        problem.check()


@each_of({label: make for label, make in PROBLEMS.items() if not label.startswith("flow_proj")})
@pytest.mark.parametrize("dtype", MIXABLE, ids=str)
@each_autocast
def test_float64_mixes_with_nothing(device, make, dtype, autocast):
    for usual, odd in [(dtype, torch.float64), (torch.float64, dtype)]:
        problem = make((1, 3, 4, 5), device, usual)
        for key in list(problem.tensors)[1:]:
            message = f"^{problem.name}: expected {key} to be .+, got {str(odd)[6:]}"
            with (
                torch.autocast(device, enabled=autocast),
                pytest.raises(RuntimeError, match=message),
            ):
                problem.function(**problem.tensors | {key: problem.tensors[key].to(odd)})


@each_16_bit_dtype
@each_autocast
@pytest.mark.parametrize("narrow_flow", [False, True], ids=["float32_flow", "16_bit_flow"])
def test_positions_are_not_narrowed(device, dtype, autocast, narrow_flow):
    grid = pixel_grid(1, 2, 4096, device)
    stripes = (grid[:, :1] % 2).to(dtype)
    flow = grid.new_tensor([0.25, 0]).view(1, 2, 1, 1).expand_as(grid)
    flow = flow.to(dtype) if narrow_flow else flow
    with torch.autocast(device, dtype, enabled=autocast):
        results = [
            ops.flow_warp(stripes, flow),
            ops.filter_interpolation(stripes, flow, stripes.new_ones(1, 4, 2, 4096)),
            ops.softsplat(stripes, flow),
            ops.softsplat(stripes, flow, mode="avg"),
        ]
    for result in results:
        assert_values(result[0, 0, 0, 3000:3002], [0.25, 0.75], atol=0)


@each_16_bit_dtype
@pytest.mark.parametrize("name", PROJECTIONS)
def test_projections_do_not_land_in_16_bits(device, dtype, name):
    flow = torch.full((1, 2, 1, 4096), torch.inf, device=device, dtype=dtype)
    flow[0, :, 0, 3001] = flow.new_tensor([1.75, 0])
    depth = [] if name == "flow_projection" else [torch.ones_like(flow[:, :1])]
    second_vote = 0 if name == "min_depth_flow_projection" else -1.75
    result = getattr(ops, name)(flow, *depth)
    assert_values(result[0, 0, 0, 3001:3005], [0, -1.75, second_vote, 0], atol=0)


@each_16_bit_dtype
def test_sums_are_not_kept_in_16_bits(device, dtype):
    """All pixels go to one."""
    ones = torch.ones(1, 3, 256, 128, device=device, dtype=dtype)
    to_the_origin = -pixel_grid(1, 256, 128, device)
    expected = torch.zeros_like(ones)
    expected[..., 0, 0] = 256 * 128
    assert_close(ops.softsplat(ones, to_the_origin), expected, rtol=0, atol=0)
    means = ops.softsplat(300 * ones, to_the_origin, 300 * ones[:, :1], "linear")
    assert_values(means[..., 0, 0], [300] * 3, atol=0)

    ops.flow_warp(ones.requires_grad_(), to_the_origin).sum().backward()
    assert_close(ones.grad, expected, rtol=0, atol=0)
    means = ops.flow_projection(to_the_origin.to(dtype))
    assert_values(means[..., 0, 0], [63.5, 127.5], atol=0)


@each_16_bit_dtype
def test_filter_sums_are_not_kept_in_16_bits(device, dtype):
    taps = torch.ones(1, 64, 1, 9, device=device, dtype=dtype)
    image = taps.new_ones(1, 1, 64, 72)
    assert_values(ops.separable_conv(image, taps, taps), [4096] * 9, atol=0)
    assert_values(ops.separable_conv_flow(2048 * taps, 2048 * taps), [0] * 18, atol=0)
