"""Sums stay accurate when a whole frame lands on a few pixels."""

import pytest
import torch
from torch.testing import assert_close

from encoding_ops import functional
from flows import pixel_grid
from support import each_layout, in_layout, thread_count

pytestmark = pytest.mark.each_order

# Plain float32 sums are off by 0.3% to 10% at these sizes.
FRAMES = {"cpu": (1080, 1920), "cuda": (2160, 3840)}
TARGETS = {"one": [(100, 100)], "two_far_apart": [(100, 100), (900, 1500)]}
each_target = pytest.mark.parametrize("targets", TARGETS.values(), ids=TARGETS)


def collapsing(device, targets, fraction=0.25):
    """Neighbours go to the targets in turn."""
    grid = pixel_grid(1, *FRAMES[device], device)
    places = grid.new_tensor(targets).flip(1).T + fraction
    return places[:, grid[0, 0].long() % len(targets)][None] - grid


def constant(device, channels=1, value=0.7):
    return torch.full((1, channels, *FRAMES[device]), value, device=device)


def assert_accurate(got, exact):
    assert exact.any()
    assert_close(got.double(), exact, rtol=1e-3, atol=0)


@each_target
@pytest.mark.parametrize("mode", ["sum", "avg", "linear", "soft"])
def test_softsplat(device, targets, mode):
    metric = constant(device, value=0.3) if mode in ("linear", "soft") else None
    result = functional.softsplat(constant(device), collapsing(device, targets), metric, mode)
    count = result.numel() / len(targets)
    for y, x in targets:
        weights = torch.tensor([[9.0, 3], [3, 1]], dtype=torch.float64, device=device) / 16
        exact = 0.7 * (count * weights if mode == "sum" else weights.sign())
        assert_accurate(result[0, 0, y : y + 2, x : x + 2], exact)


def test_softsplat_of_a_constant_has_no_gradient_by_its_metric(device):
    metric = constant(device, value=0.3).requires_grad_()
    result = functional.softsplat(
        constant(device), collapsing(device, TARGETS["one"]), metric, "soft"
    )
    result[0, 0, 100, 100].backward()
    assert metric.grad.abs().sum() < 1e-3


@each_target
@pytest.mark.parametrize("name", ["flow_projection", "depth_flow_projection"])
def test_projections(device, targets, name):
    tensors = [collapsing(device, targets), constant(device)][: 2 if "depth" in name else 1]
    project = getattr(functional, name)
    exact = project(*(tensor.double() for tensor in tensors))
    assert_accurate(project(*tensors), exact)


WARPS = {
    "flow_warp": functional.flow_warp,
    "resample2d": functional.resample2d,
    "resample2d_nearest": lambda *tensors: functional.resample2d(*tensors, bilinear=False),
    "resample2d_kernel_2": lambda *tensors: functional.resample2d(*tensors, kernel_size=2),
}


def input_gradient(warp, image, *others):
    image = image.detach().requires_grad_()
    return torch.autograd.grad(warp(image, *others), image, image.detach())[0]


@each_target
@each_layout
@pytest.mark.parametrize("warp", WARPS.values(), ids=WARPS)
def test_gradients_of_the_warps(device, targets, layout, warp):
    channels = 8 if layout == "channels_last" else 1  # enough for the kernels that take vectors
    image, flow = in_layout(constant(device, channels), layout), collapsing(device, targets)
    exact = input_gradient(warp, image[:, :1].double(), flow.double())
    assert_accurate(input_gradient(warp, image, flow), exact.expand_as(image))


def test_gradient_of_filter_interpolation(device):
    """Only pixels within half a frame of the target take part."""
    height, width = FRAMES[device]
    flow = collapsing(device, [(height // 2, width // 2)])
    tensors = constant(device), flow, constant(device, 4, 0.3)
    exact = input_gradient(functional.filter_interpolation, *(t.double() for t in tensors))
    assert_accurate(input_gradient(functional.filter_interpolation, *tensors), exact)


def lookup_gradient(features, coords):
    """By the second map, whose own values do not matter."""
    second = torch.zeros_like(features[..., :64, :64]).requires_grad_()
    output = functional.local_correlation(features, second, coords, radius=1)
    return torch.autograd.grad(output, second, torch.full_like(output, 0.7))[0]


def looking_at(device, targets):
    return collapsing(device, targets) + pixel_grid(1, *FRAMES[device], device)


@pytest.mark.parametrize("targets", [[(3, 3)], [(0, 63), (8, 8), (9, 9), (40, 17)]], ids=str)
def test_gradient_of_local_correlation(device, targets):
    features, coords = constant(device, 2), looking_at(device, targets)
    exact = lookup_gradient(features.double(), coords.double())
    assert_accurate(lookup_gradient(features, coords), exact)


POOLERS = {
    "roi_align": lambda image, rois: functional.roi_align(image, rois, 7, 1.0, 2),
    "roi_pool": lambda image, rois: functional.roi_pool(image, rois, 7),
    "roi_crop": lambda image, rois: functional.roi_crop(
        image, image.new_full((1, len(rois) // 50, 2000, 2), 0.1)
    ),
}


@each_layout
@pytest.mark.parametrize("pooler", POOLERS.values(), ids=POOLERS)
def test_gradients_of_the_poolers(device, layout, pooler):
    def gradient(dtype):
        image = torch.ones(1, 8, 8, 8, dtype=dtype, device=device)
        image = in_layout(image, layout).requires_grad_()
        output = pooler(image, torch.zeros(50_000, 5, device=device))
        return torch.autograd.grad(output, image, torch.full_like(output, 0.7))[0]

    assert_accurate(gradient(torch.float32), gradient(torch.float64))


@pytest.mark.parametrize("points", [(1, 1_000_000), (1000, 1000)], ids=str)
def test_gradient_of_roi_crop_with_outliers(device, points):
    """The outliers stretch the grid's footprint over the whole map."""

    def gradient(dtype):
        image = torch.ones(1, 8, 512, 512, dtype=dtype, device=device, requires_grad=True)
        grid = torch.full((1, *points, 2), 0.125, dtype=dtype, device=device)
        grid[:, :, 0], grid[:, :, -1] = -1, 1
        output = functional.roi_crop(image, grid)
        return torch.autograd.grad(output, image, torch.full_like(output, 0.7))[0]

    assert_accurate(gradient(torch.float32), gradient(torch.float64))


def test_results_on_the_cpu_do_not_depend_on_the_threads():
    flow = collapsing("cpu", [(539, 100), (360, 7), (720, 1500)])
    image = constant("cpu") + torch.rand(FRAMES["cpu"]) / 100
    coords = looking_at("cpu", [(20, 5), (22, 6), (31, 9), (43, 60)])
    results = []
    for threads in (1, 2, 3):
        with thread_count(threads):
            splatted, projected = (
                functional.softsplat(image, flow),
                functional.flow_projection(flow),
            )
            resampled = input_gradient(functional.resample2d, image, flow)
            results.append([splatted, projected, resampled, lookup_gradient(image, coords)])
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
