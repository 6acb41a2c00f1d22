"""The correlation family with tensors of several dtypes, with and without autocast."""

from functools import partial
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

from correlation_cases import (
    correlation_problem,
    flownet_options,
    flownet_problem,
    local_problem,
    resample_problem,
)
from flows import pixel_grid
from support import (
    DTYPES,
    assert_rounded_from,
    assert_values,
    compute_dtype,
    each_16_bit_dtype,
    each_dtype,
)

SHAPE = (2, 8, 9, 11)
WITH_TWO_MAPS = {
    "correlation": partial(correlation_problem, patch_size=3),
    "flownet_correlation": partial(flownet_problem, **flownet_options(2, 1, 2, 1, 1)),
    "local_correlation": local_problem,
}
each_with_two_maps = pytest.mark.parametrize("make", WITH_TWO_MAPS.values(), ids=WITH_TWO_MAPS)
each_autocast = pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])


@pytest.mark.parametrize(("make", "key"), [(local_problem, "coords"), (resample_problem, "flow")])
@each_dtype
@each_autocast
def test_positions_may_have_any_dtype(device, make, key, dtype, autocast):
    for position_dtype in DTYPES:
        problem = make(SHAPE, device, dtype)
        problem.tensors[key] = ((8 * problem.tensors[key]).round() / 8).to(position_dtype)
        problem.function = torch.autocast(device, enabled=autocast)(problem.function)
        problem.check(wanted=problem.tensors.keys() - {key})

        slopes = problem.run()[key]
        assert slopes.dtype == position_dtype
        if position_dtype == torch.float64:  # they are only as exact as they were computed
            slopes = slopes.to(compute_dtype(dtype))
        assert_rounded_from(slopes, problem.exact[key])


@each_16_bit_dtype
@each_autocast
def test_positions_are_not_narrowed(device, dtype, autocast):
    grid = pixel_grid(1, 2, 4096, device)
    stripes = (grid[:, :1] % 2).to(dtype)
    flow = grid.new_tensor([0.25, 0]).view(1, 2, 1, 1).expand_as(grid)
    with torch.autocast(device, dtype, enabled=autocast):
        results = [
            torch.ops.encoding.resample2d(stripes, flow),
            torch.ops.encoding.resample2d(stripes, flow.to(dtype)),
            torch.ops.encoding.local_correlation(torch.ones_like(stripes), stripes, grid + flow, 0),
        ]
    for result in results:
        assert_values(result[0, 0, 0, 3000:3002], [0.25, 0.75])


@each_with_two_maps
@each_dtype
def test_autocast_leaves_maps_of_one_dtype_alone(device, make, dtype):
    problem = make(SHAPE, device, dtype)
    expected = problem.run()
    problem.function = torch.autocast(device)(problem.function)
    assert_close(problem.run(), expected, rtol=0, atol=0)


@each_with_two_maps
def test_autocast_promotes_maps_of_two_dtypes(device, make):
    for dtypes in permutations([torch.float16, torch.bfloat16, torch.float32], 2):
        problem = make(SHAPE, device)
        for key, dtype in zip(problem.tensors, dtypes, strict=False):
            problem.tensors[key] = problem.tensors[key].to(dtype)
        problem.function = torch.autocast(device)(problem.function)
        problem.check()  # which expects a float32 result


@each_with_two_maps
def test_maps_of_two_dtypes_are_refused_without_autocast(device, make):
    problem = make(SHAPE, device)
    second = list(problem.tensors)[1]
    message = f"^{problem.name}: expected {second} to be float32, got float16"
    with pytest.raises(RuntimeError, match=message):
        problem.run({second: problem.tensors[second].half()})
