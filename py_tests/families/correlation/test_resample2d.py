"""resample2d."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from correlation_cases import MOTIONS, resample_problem
from flows import pixel_grid
from support import (
    assert_rounded_from,
    assert_values,
    deterministic_algorithms,
    each_16_bit_dtype,
    each_case,
    each_dtype,
    each_layout,
    each_non_finite,
    each_striding,
    in_layout,
    positive,
    thread_count,
    whole,
)

pytestmark = pytest.mark.portable

resample2d = torch.ops.encoding.resample2d

SIZES = {
    "image": (2, 3, 32, 64),
    "ragged": (2, 3, 37, 71),
    "one_channel": (2, 1, 19, 23),
    "whole_vectors": (2, 64, 12, 16),
    "odd_channels": (2, 37, 9, 13),
    "many_channels": (1, 600, 5, 7),
    "one_pixel": (3, 4, 1, 1),
    "one_row": (2, 4, 1, 300),
    "one_column": (2, 4, 300, 1),
    "many_images": (66_001, 2, 1, 2),
}
WORKLOADS = {
    "flownet2": (8, 3, 384, 512),
    "1080p": (1, 3, 1088, 1920),
    "feature_warp": (8, 64, 96, 128),
}
MODES = {
    "bilinear": {},
    "nearest": {"bilinear": False},
    "nearest_ignores_the_kernel": {"bilinear": False, "kernel_size": 3},
    "kernel_2": {"kernel_size": 2},
    "kernel_3": {"kernel_size": 3},
}
SHAPE = (2, 8, 21, 34)

each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture(params=[False, True], ids=["any_order", "deterministic"])
def each_order(request):
    """The GPU has a kernel for the input's gradient in either mode."""
    with deterministic_algorithms(request.param):
        yield


def shifted_row(values, flow_x, device, **options):
    row = torch.tensor(values, device=device).view(1, 1, 1, -1)
    flow = torch.tensor([flow_x, 0.0], device=device).view(1, 2, 1, 1).expand(1, 2, 1, len(values))
    return resample2d(row, flow, **options)


@each_case(SIZES, WORKLOADS)
@each_dtype
def test_sizes(device, case, dtype, each_order):
    resample_problem(case, device, dtype).check_both_layouts()


@pytest.mark.parametrize("motion", MOTIONS)
@pytest.mark.parametrize("bilinear", [True, False], ids=["bilinear", "nearest"])
@each_dtype
def test_motions(device, motion, bilinear, dtype, each_order):
    resample_problem(SHAPE, device, dtype, motion=motion, bilinear=bilinear).check_both_layouts()


@each_mode
@each_dtype
def test_modes(device, mode, dtype, each_order):
    resample_problem(SHAPE, device, dtype, **mode).check_both_layouts()


@each_dtype
def test_kernel_larger_than_the_frame(device, dtype, each_order):
    problem = resample_problem((2, 3, 4, 5), device, dtype, whole, "half_pixels", kernel_size=7)
    problem.check_both_layouts()


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1, 2, 270_001, 2), (1, 2, 1, 1_100_001), (1, 66_001, 2, 2)])
def test_sizes_beyond_a_grid_dimension(shape):
    resample_problem(shape, "cuda", draw=whole, motion="half_pixels").check_both_layouts()


@pytest.mark.cuda
@pytest.mark.parametrize("motion", ["smooth", "random", "converging"])
@pytest.mark.parametrize("channels", [1, 2, 4, 11, 83])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpu_kernels_for_each_depth(channels, dtype, motion, each_order):
    """From thin images to one that is cut into chunks, wide enough for flow to be far."""
    draw = whole if motion == "converging" else torch.randn
    problem = resample_problem((2, channels, 45, 301), "cuda", dtype, draw, motion)
    if motion == "converging":  # long sums of quarters are exact in any order
        problem.tensors["flow"].mul_(2).round_().div_(2)
    problem.check_both_layouts()
    problem.check_each_gradient_alone()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpu_chunks_of_a_large_frame(dtype, each_order):
    resample_problem((1, 19, 501, 450), "cuda", dtype).check()


@pytest.mark.cuda
@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpu_blocks_that_span_images(mode, dtype, each_order):
    for shape in [
        (70, 3, 2, 2),
        (9, 18, 5, 7),
        (1, 1024, 17, 23),
        (3, 200, 1300, 3),
        (2, 5, 1500, 3),
    ]:
        resample_problem(shape, "cuda", dtype, **mode).check_both_layouts()


@each_striding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides(device, striding, dtype, each_order):
    resample_problem(SHAPE, device, dtype).check_striding(striding)


@each_mode
def test_each_gradient_alone(device, mode, each_order):
    resample_problem(SHAPE, device, **mode).check_each_gradient_alone()


@each_layout
def test_keeps_the_memory_format(device, layout):
    problem = resample_problem(SHAPE, device)
    input = in_layout(problem.features, layout)
    results = problem.run({"input": input})
    assert results["output"].stride() == results["input"].stride() == input.stride()


def test_is_grid_sample_with_a_replicated_border(device):
    input, flow = resample_problem(SHAPE, device, torch.float64, motion="random").tensors.values()
    batch, _, height, width = SHAPE
    positions = (pixel_grid(batch, height, width, device) + flow).permute(0, 2, 3, 1)
    grid = 2 * positions / flow.new_tensor([width - 1, height - 1]) - 1
    expected = F.grid_sample(input, grid, padding_mode="border", align_corners=True)
    assert_close(resample2d(input, flow), expected)


@pytest.mark.parametrize(
    ("flow_x", "options", "expected"),
    [
        (0.25, {}, [1.25, 2.5, 5, 8]),
        (-1.5, {}, [1, 1, 1.5, 3]),
        (0.5, {"bilinear": False}, [2, 4, 8, 8]),
        (-0.5, {"bilinear": False}, [1, 2, 4, 8]),
        (0.49, {"bilinear": False}, [1, 2, 4, 8]),
        (0.0, {"kernel_size": 2}, [6, 12, 24, 32]),
        (-2.0, {"kernel_size": 2}, [6, 6, 6, 12]),
        (torch.inf, {"bilinear": False}, [8, 8, 8, 8]),
        (-torch.inf, {"bilinear": False}, [1, 1, 1, 1]),
        (torch.nan, {"bilinear": False}, [1, 1, 1, 1]),
    ],
)
def test_known_values(device, flow_x, options, expected):
    assert_values(shifted_row([1.0, 2, 4, 8], flow_x, device, **options), expected)


def test_position_is_one_rounded_addition(device):
    # From 2048 on, float32 has steps of 2^-12, and the position rounds to a half.
    nearest = shifted_row(list(map(float, range(4096))), 0.5 - 2**-14, device, bilinear=False)
    assert_values(nearest[..., [100, 3000]], [100, 3001])


def test_slope_is_the_forward_difference(device):
    row = torch.tensor([1.0, 2, 4, 8], device=device).view(1, 1, 1, 4)
    flow = row.new_zeros(1, 2, 1, 4).requires_grad_()
    resample2d(row, flow).sum().backward()
    assert_values(flow.grad, [1, 2, 4, 0] + [0] * 4)


@pytest.mark.parametrize("far", [1e4, 2.0**31, -(2.0**31), 2.0**32 + 512, 1e30, -3e38])
@each_mode
def test_far_flow_reads_the_border(device, far, mode, each_order):
    problem = resample_problem((2, 4, 9, 11), device, draw=whole, motion="half_pixels", **mode)
    flow = problem.tensors["flow"]
    flow[0, 0, 3, 4] = flow[0, 1, 6, ::2] = flow[1] = far
    problem.check_both_layouts()


@each_non_finite
@each_layout
@pytest.mark.parametrize("axis", [0, 1], ids=["x", "y"])
def test_non_finite_flow_spoils_only_its_pixel(device, value, layout, axis, each_order):
    problem = resample_problem(SHAPE, device)
    exact = problem.exact
    flow = problem.tensors["flow"].clone()
    flow[0, axis, 5, 6] = value
    got = problem.run(problem.in_layout(layout) | {"flow": flow})

    assert got["output"][0, :, 5, 6].isnan().all()
    for results in (got, exact):
        results["input"][0] = 0  # unspecified, like the pixel's own gradient
        results["output"][0, :, 5, 6] = results["flow"][0, :, 5, 6] = 0
    for key in got:
        assert_rounded_from(got[key], exact[key])


@each_dtype
@each_non_finite
@pytest.mark.parametrize("key", ["input", "grad_output"])
def test_non_finite_value_reaches_only_what_uses_it(device, dtype, value, key, each_order):
    resample_problem(SHAPE, device, dtype, positive, "jitter").check_with_one(value, key)


def test_opposite_infinite_gradients_meet_as_nan(device, each_order):
    problem = resample_problem(SHAPE, device, draw=positive, motion="converging")
    problem.grad_output[0, 0, 0, :2] = problem.grad_output.new_tensor([torch.inf, -torch.inf])
    assert problem.exact["input"].isnan().sum() == 4
    problem.check_both_layouts()


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.float32, 0.0),
        (torch.float32, 2.0**-110),
        (torch.float32, 2.0**115),
        (torch.bfloat16, 2.0**-110),
        (torch.float16, 2.0**-18),
        (torch.float16, 2.0**7),
        (torch.float64, 2.0**-900),
        (torch.float64, 2.0**900),
    ],
    ids=str,
)
@pytest.mark.parametrize("motion", ["smooth", "converging"])
def test_gradient_magnitudes(device, dtype, factor, motion, each_order):
    problem = resample_problem(SHAPE, device, dtype, motion=motion)
    problem.grad_output *= factor
    problem.check_both_layouts()


def test_huge_gradient_costs_other_images_no_precision(device, each_order):
    problem = resample_problem(SHAPE, device)
    problem.grad_output[0] *= 1e20
    assert_rounded_from(problem.run()["input"][1], problem.exact["input"][1])


@each_16_bit_dtype
@each_layout
def test_sums_are_not_kept_in_16_bits(device, dtype, layout, each_order):
    input = in_layout(torch.ones(1, 8, 256, 128, device=device, dtype=dtype), layout)
    to_the_origin = -pixel_grid(1, 256, 128, device)
    resample2d(input.requires_grad_(), to_the_origin).sum().backward()
    assert_values(input.grad[..., 0, 0], [256 * 128] * 8)
    assert input.grad.count_nonzero() == 8


@pytest.mark.parametrize("motion", ["random", "converging"])
@each_dtype
def test_repeats_when_asked(device, motion, dtype):
    with deterministic_algorithms():
        resample_problem((2, 5, 90, 110), device, dtype, motion=motion).check_repeats()


def test_no_channels(device, unwritten_memory_is_nan):
    results = resample_problem((2, 0, 4, 5), device).run()
    assert results["output"].shape == results["input"].shape == (2, 0, 4, 5)
    assert_close(results["flow"], torch.zeros(2, 2, 4, 5, device=device))


@pytest.mark.cuda
@each_dtype
def test_each_replay_of_a_cuda_graph_starts_its_sums_afresh(dtype):
    problem = resample_problem(SHAPE, "cuda", dtype)
    problem.check()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = problem.run()
    for _ in range(2):
        graph.replay()
    assert_rounded_from(results["input"], problem.exact["input"])


@each_dtype
@pytest.mark.parametrize("channels", [1, 2, 4, 9])
def test_cpu_runs_that_cover_several_rows_and_images(dtype, channels):
    for images, height, width in [(70, 2, 2), (23, 4, 3), (2, 30, 23)]:
        resample_problem((images, channels, height, width), "cpu", dtype).check_both_layouts()


@each_striding
@pytest.mark.parametrize("kernel_size", [1, 2])
def test_strides_of_tiny_images_on_the_cpu(striding, kernel_size):
    resample_problem((30, 3, 3, 4), "cpu", kernel_size=kernel_size).check_striding(striding)


def test_cpu_results_do_not_depend_on_the_threads():
    for shape in [(1, 3, 700, 23), (900, 3, 3, 5)]:
        problem = resample_problem(shape, "cpu", motion="random")
        problem.check()
        first, *others = (thread_count(count)(problem.run)() for count in (1, 2, 5))
        assert_close(others, [first] * len(others), rtol=0, atol=0)
