"""multiscale_roi_align: which level each roi reads."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from roi_cases import align_problem, pyramid_problem
from support import LAYOUTS, each_dtype, in_layout

multiscale_roi_align = torch.ops.encoding.multiscale_roi_align

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def levels_read(sides, device, dtype=torch.float32, scales=SCALES, **options):
    """For rois of these (width, height) around one point. A void roi gives -1."""
    features = [
        torch.full((1, 1, 2, 2), i + 1, device=device, dtype=dtype) for i in range(len(scales))
    ]
    halves = torch.tensor(sides, dtype=torch.float64) / 2
    rois = torch.cat([torch.zeros(len(sides), 1), -halves, halves], 1).to(device)
    output = multiscale_roi_align(features, rois, scales, 1, 1, 1, True, **options)
    return (output.flatten() - 1).tolist()


def squares(*sides):
    return [(side, side) for side in sides]


@pytest.mark.parametrize("levels", range(1, 9))
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True], ids=["legacy", "aligned"])
def test_numbers_of_levels(device, levels, sampling_ratio, aligned):
    options = {"levels": levels, "sampling_ratio": sampling_ratio, "aligned": aligned}
    problem = pyramid_problem(device, shape=(2, 8, 33, 45), count=40, **options)
    assert all(problem.exact[key].any() for key in problem.maps)
    problem.check_both_layouts()


@pytest.mark.parametrize("finest", [-2, 0, 5])
def test_first_scale_may_be_any_power_of_two(device, finest):
    pyramid_problem(device, finest=finest).check_both_layouts()


@each_dtype
def test_boundary_belongs_to_the_coarser_level(device, dtype):
    boundaries = [112, 224, 448]
    assert levels_read(squares(*boundaries), device, dtype) == [1, 2, 3]
    assert levels_read([(side / 4, side * 4) for side in boundaries], device, dtype) == [1, 2, 3]
    just_below = squares(*(side * (1 - 2e-5) for side in boundaries))
    assert levels_read(just_below, device, dtype) == [0, 1, 2]


def test_levels_are_clamped(device):
    assert levels_read(squares(1e-30, 1, 55, 900, 1e6), device) == [0, 0, 0, 3, 3]


def test_canonical_scale_and_level(device):
    options = {"canonical_scale": 10.0, "canonical_level": 3}
    assert levels_read(squares(9, 10, 19, 20, 40), device, **options) == [0, 1, 1, 2, 3]


def test_sign_of_the_area(device):
    sides = [(0, 500), (-500, 0), (0, 0), (-300, 300), (300, -300), (-300, -300), (torch.nan, 9)]
    assert levels_read(sides, device) == [0, 0, 0, -1, -1, 2, -1]


def test_roi_is_void_by_the_scale_of_its_own_level(device):
    assert levels_read(squares(2.0**26, 2.0**26 + 16), device) == [3, -1]


def test_one_level_is_roi_align_at_any_scale_and_area(device):
    problem = align_problem(device, spatial_scale=0.3, sampling_ratio=2, aligned=True)
    problem.regions[::3, [1, 3]] = problem.regions[::3, [3, 1]]
    input, rois = (tensor.to(device) for tensor in problem.tensors.values())
    output = multiscale_roi_align([input], rois, [0.3], 3, 4, 2, True)
    assert output[::3].any()
    assert_close(output, problem.run()["output"], rtol=0, atol=0)


def test_level_that_no_roi_chose_gets_a_zero_gradient(device, unwritten_memory_is_nan):
    problem = pyramid_problem(device)
    problem.regions[1::3, 0] = -1
    assert not problem.run()["features[1]"].any()
    problem.check_both_layouts()


@pytest.mark.parametrize("wanted", [[0], [1], [2], [0, 2], [1, 2]], ids=str)
def test_only_some_levels_require_grad(device, wanted):
    pyramid_problem(device).check_both_layouts([f"features[{level}]" for level in wanted])


@pytest.mark.parametrize(("first", "others"), [LAYOUTS, LAYOUTS[::-1]])
@pytest.mark.parametrize("count", [3, 90])
def test_first_level_sets_the_memory_format(device, first, others, count):
    problem = pyramid_problem(device, shape=(2, 24, 21, 27), count=count)
    changes = problem.in_layout(others) | {"features[0]": partial(in_layout, layout=first)}
    problem.check(changes)
    output = problem.run(changes)["output"]
    assert output.stride() == in_layout(output, first).stride()


def test_one_tensor_may_be_several_levels(device):
    problem = pyramid_problem(device, torch.float64, levels=2)
    problem.maps["features[1]"] = problem.features
    input = problem.features.to(device, copy=True).requires_grad_()
    output = multiscale_roi_align([input, input], problem.regions.to(device), **problem.options)
    output.backward(problem.grad_output.to(device))
    assert_close(input.grad.cpu(), problem.exact["features[0]"] + problem.exact["features[1]"])
