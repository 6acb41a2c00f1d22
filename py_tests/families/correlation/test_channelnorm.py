"""channelnorm."""

import pytest
import torch
from torch.testing import assert_close

from correlation_cases import norm_problem
from support import assert_values, each_case, each_dtype, each_non_finite, each_striding

pytestmark = pytest.mark.portable

channelnorm = torch.ops.encoding.channelnorm

SIZES = {
    "image": (2, 3, 32, 64),
    "flow": (2, 2, 32, 64),
    "odd": (3, 3, 37, 71),
    "pairs_of_pixels": (3, 5, 7, 10),
    "one_channel": (2, 1, 19, 23),
    "four_channels": (2, 4, 16, 24),
    "whole_vectors": (2, 64, 12, 16),
    "odd_channels": (2, 37, 9, 13),
    "many_channels": (2, 600, 5, 7),
    "one_pixel": (3, 20, 1, 1),
    "one_pixel_in_many_images": (300, 2, 1, 1),
    "many_images": (66_001, 2, 1, 2),
}
WORKLOADS = {
    "image_error": (8, 3, 384, 512),
    "flow_magnitude": (8, 2, 384, 512),
    "1080p_odd": (1, 3, 1087, 1919),
    "features": (4, 256, 48, 64),
    "splits_of_vectors": (2, 65_536, 2, 2),
    "several_warps_for_each_pixel": (3, 1100, 7, 9),
    "splits_of_odd_maps": (2, 9001, 7, 7),
    "crops": (473, 128, 11, 14),
}
each_shape = pytest.mark.parametrize("shape", [(2, 3, 12, 16), (2, 40, 5, 7)], ids=str)
each_degree = pytest.mark.parametrize("norm_deg", [1, 2, 3, 6])


@each_case(SIZES, WORKLOADS)
@each_dtype
def test_sizes(device, case, dtype, unwritten_memory_is_nan):
    norm_problem(case, device, dtype).check_both_layouts()


@each_shape
@each_degree
@each_dtype
def test_degrees_and_zeros(device, shape, norm_deg, dtype):
    problem = norm_problem(shape, device, dtype, norm_deg=norm_deg)
    problem.features[0, :, 2] = problem.features[1, 1] = 0
    problem.check_both_layouts()


@each_shape
@each_striding
@each_dtype
def test_strides(device, shape, striding, dtype):
    norm_problem(shape, device, dtype).check_striding(striding)


@each_shape
@each_dtype
@each_non_finite
@pytest.mark.parametrize("key", ["input", "grad_output"])
def test_non_finite_value_reaches_only_its_pixel(device, shape, dtype, value, key):
    norm_problem(shape, device, dtype).check_with_one(value, key)


@each_degree
def test_zero_has_gradient_zero(device, norm_deg):
    results = norm_problem((1, 2, 1, 1), device, draw=torch.ones, norm_deg=norm_deg).run(
        {"input": torch.zeros(1, 2, 1, 1, device=device)}
    )
    assert_values(results["output"], [0], atol=0)
    assert_values(results["input"], [0, 0], atol=0)


@pytest.mark.parametrize("scale", [1e-9, 1e-15, 1e15])
def test_gradient_does_not_depend_on_the_scale(device, scale):
    pixel = (scale * torch.tensor([3.0, -4.0], device=device)).view(1, 2, 1, 1).requires_grad_()
    channelnorm(pixel).backward()
    assert_values(pixel.grad, [0.6, -0.8], atol=1e-6)


@pytest.mark.parametrize(("norm_deg", "scale"), [(2, 1e30), (2, 1e-30), (20, 1e3), (20, 1e-3)])
@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (1, 40, 3, 3)], ids=str)
def test_powers_may_be_beyond_float32(device, norm_deg, scale, shape):
    x = torch.randn(shape, device=device)
    x[..., 1] *= scale
    exact = x.double().requires_grad_()
    norms = [channelnorm(x.requires_grad_(), norm_deg), exact.norm(norm_deg, 1, keepdim=True)]
    assert_close(*norms, rtol=1e-5, atol=0, check_dtype=False)
    torch.autograd.backward([norm.sum() for norm in norms])
    assert_close(x.grad, exact.grad, rtol=0, atol=1e-5, check_dtype=False)


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [3, 40, 1000, 9000])
@pytest.mark.parametrize("height", [3, 4])
def test_zeros_beside_a_tiny_value_on_the_gpu(channels, height):
    problem = norm_problem((2, channels, height, 6), "cuda")
    problem.features[0, :, 1] = 0
    problem.features[0, -1, 1, 2] = 1e-30
    problem.check_both_layouts()
    assert_values(problem.run()["output"][0, 0, 1] * 1e30, [0, 0, 1, 0, 0, 0], atol=1e-6)


def test_squares_may_be_beyond_float16(device):
    pixel = torch.full((1, 2, 1, 1), 300, device=device, dtype=torch.float16)
    assert_values(channelnorm(pixel), [424.25])


def test_no_channels(device, unwritten_memory_is_nan):
    results = norm_problem((2, 0, 4, 5), device).run()
    assert_close(results["output"], torch.zeros(2, 1, 4, 5, device=device))
    assert results["input"].shape == (2, 0, 4, 5)
