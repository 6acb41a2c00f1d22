from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from deformable_cases import SPREADS, WILD, convolution_problem
from encoding_ops.functional import deform_conv2d
from support import (
    assert_rounded_from,
    each_16_bit_dtype,
    each_case,
    each_dtype,
    each_layout,
    in_layout,
    peak_bytes,
)

WINDOW = {"kernel_size": (2, 5), "stride": (2, 1), "padding": (3, 1), "dilation": (3, 2)}
CASES = {
    "one_head": {"shape": (2, 64, 9, 21), "outputs": 64},
    "wide_tiles": {"shape": (1, 128, 7, 19), "outputs": 136},
    "head_spans_tiles": {"shape": (1, 256, 5, 6), "outputs": 24, "kernel_size": (1, 3)},
    "small_heads": {"shape": (2, 32, 9, 17), "heads": 4},
    "head_is_no_power_of_two": {"shape": (1, 48, 6, 35), "heads": 2, "outputs": 70},
    "padded_heads": {"shape": (2, 6, 9, 13), "heads": 2, "outputs": 5},
    "head_has_several_groups": {"shape": (2, 64, 6, 7), "groups": 4, "outputs": 12},
    "group_has_several_heads": {"shape": (2, 64, 6, 7), "groups": 2, "heads": 4},
    "groups_cross_heads": {"shape": (1, 48, 6, 7), "groups": 3, "heads": 2, "outputs": 9},
    "depthwise": {"shape": (2, 12, 9, 13), "groups": 12, "heads": 3, "outputs": 24},
    "window": WINDOW | {"has_mask": False, "has_bias": False},
    "one_point": {"kernel_size": (1, 1), "padding": (0, 0)},
    "tiny_images": {"shape": (50, 8, 2, 3), "outputs": 1},
    "many_pixels": {"shape": (1, 64, 50, 43), "outputs": 8},
}
GPU_CASES = {
    "resnet": {"shape": (2, 256, 25, 38), "outputs": 256},
    "edvr": {"shape": (4, 64, 64, 64), "outputs": 64, "heads": 8},
    "several_chunks": {"shape": (1, 32, 200, 300), "outputs": 16, "stride": (1, 2)},
}


@pytest.mark.portable
@each_dtype
@each_case(CASES, GPU_CASES)
def test_sizes(device, case, dtype):
    convolution_problem(device, dtype, **case).check()


@pytest.mark.each_order
@each_dtype
@pytest.mark.parametrize("spread", SPREADS)
def test_spreads(device, dtype, spread):
    narrow = spread != "near"
    convolution_problem(device, dtype, (1, 8, 30, 37), spread=spread, narrow_samples=narrow).check()


@pytest.mark.parametrize("spread", ["anywhere", "sixteenths"])
@pytest.mark.parametrize("case", ["groups_cross_heads", "window", "small_heads"])
def test_matches_torchvision_also_on_pixels_and_edges(device, case, spread):
    torchvision = pytest.importorskip("torchvision")
    problem = convolution_problem(device, torch.float64, spread=spread, **CASES[case])
    assert_close(problem.results(), problem.results(torchvision.ops.deform_conv2d))


def test_without_offsets_it_is_conv2d(device):
    problem = convolution_problem(device, torch.float64, groups=2, has_mask=False, **WINDOW)
    problem.tensors["offset"].zero_()

    def plain(offset, **arguments):
        return F.conv2d(**arguments, groups=2)

    wanted = ["input", "weight", "bias"]
    assert_close(problem.results(wanted=wanted), problem.results(plain, wanted=wanted))


@pytest.mark.each_order
def test_wild_offsets_count_as_zero(device):
    problem = convolution_problem(device, shape=(2, 8, 5, len(WILD)), has_bias=False)
    offset = problem.tensors["offset"]
    offset[0, ::2] = offset[1, 1::2] = torch.tensor(WILD, device=device)
    assert not any(result.any() for result in problem.results().values())


def test_a_nan_reaches_only_the_pixels_that_sample_it(device):
    problem = convolution_problem(device, spread="anywhere")
    problem.tensors["input"][0, 3, :, -1] = torch.nan
    got, exact = problem.results(), problem.exact()
    for key in ("output", "input", "offset", "mask", "weight"):
        assert torch.equal(got[key].isnan(), exact[key].isnan()), key


@each_layout
@each_dtype
def test_results_keep_the_memory_format(device, layout, dtype):
    problem = convolution_problem(device, dtype)
    given = {k: in_layout(t, layout) for k, t in problem.tensors.items() if t.dim() == 4}
    for key, result in problem.check(given).items():
        assert key == "bias" or result.stride() == in_layout(result, layout).stride(), key


def test_an_input_without_pixels_leaves_the_bias(device):
    problem = convolution_problem(device, shape=(2, 8, 0, 5), padding=(2, 1))
    results = problem.results()
    assert_close(results["output"], problem.tensors["bias"][:, None, None].expand(2, -1, 2, 5))
    assert_close(results["bias"], problem.grad_output.sum((0, 2, 3)))
    assert not any(results[key].any() for key in ("offset", "weight", "mask"))


@each_16_bit_dtype
def test_on_the_cpu_16_bits_are_rounded_once(dtype):
    problem = convolution_problem("cpu", dtype)
    exact = problem.exact()
    for key, got in problem.results().items():
        assert_rounded_from(got, exact[key])


@each_16_bit_dtype
def test_autocast_narrows_all_but_the_positions_and_the_mask(device, dtype):
    problem = convolution_problem(device)
    narrow = {key: problem.tensors[key].to(dtype) for key in ("input", "weight", "bias")}
    expected = problem.op(**problem.arguments | narrow)
    with torch.autocast(device, dtype):
        assert_close(problem.op(**problem.arguments), expected, rtol=0, atol=0)
        results = problem.results(tensors={"grad_output": problem.grad_output.to(dtype)})
    exact = problem.exact(narrow | {"grad_output": problem.grad_output.to(dtype)})
    assert_rounded_from(results["offset"], exact["offset"])


def test_autocast_leaves_float64(device):
    problem = convolution_problem(device, torch.float64)
    with torch.autocast(device, torch.bfloat16):
        problem.check()


@pytest.mark.cuda
def test_tf32_only_if_it_is_allowed():
    problem = convolution_problem("cuda", shape=(2, 128, 20, 20), outputs=64)
    exact = problem.exact()

    def errors():
        results = problem.results()
        return [
            (results[key] - exact[key]).norm() / exact[key].norm() for key in exact if key != "bias"
        ]

    assert max(errors()) < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        rounded = errors()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert max(rounded) < 1e-3
    assert min(rounded) > 1e-5 or torch.cuda.get_device_capability() < (8, 0)


@pytest.mark.each_order
def test_a_whole_frame_on_one_pixel_does_not_drift(device):
    side = 512 if device == "cpu" else 2048
    input = torch.zeros(1, 8, side, side, device=device, requires_grad=True)
    grid = torch.meshgrid(*[torch.arange(side, device=device)] * 2, indexing="ij")
    weight = torch.full((1, 8, 1, 1), 0.1, device=device)
    output = deform_conv2d(input, 0.5 - torch.stack(grid)[None], weight)
    corners = torch.autograd.grad(output.sum(), input)[0][..., :2, :2]
    assert_close(corners, torch.full_like(corners, side * side * 0.025), rtol=2e-4, atol=0)


@pytest.mark.each_order
def test_the_columns_never_exist_whole(device):
    side = 128 if device == "cpu" else 512
    window = {"kernel_size": (7, 7), "padding": (3, 3), "has_mask": False}
    problem = convolution_problem(device, shape=(1, 32, side, side), outputs=8, **window)
    columns = 49 * problem.tensors["input"].nbytes
    assert peak_bytes(partial(problem.results), device) < columns / 3
