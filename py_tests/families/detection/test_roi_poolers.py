"""What all five poolers share, at sizes that reach each path of their kernels."""

import pytest
import torch
from torch.testing import assert_close

from roi_cases import each_backward, each_pooler
from support import (
    LAYOUTS,
    assert_matches,
    deterministic_algorithms,
    each_16_bit_dtype,
    each_dtype,
    each_layout,
    each_non_finite,
    each_striding,
    in_layout,
    positive,
)

# The kernels read a contiguous map in place for few rois, and copy it to channels-last for many.
DENSITIES = {
    "few_rois": {"shape": (2, 24, 37, 45), "count": 2},
    "many_rois": {"shape": (2, 24, 9, 11), "count": 60},
}
VOID_IMAGES = [-1, -0.5, 2, 1e6, 2.0**32, -1e30, torch.nan, torch.inf, -torch.inf]
VOID_COORDINATES = [torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 2.0**31]

each_density = pytest.mark.parametrize("density", DENSITIES.values(), ids=DENSITIES)
each_width = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.mark.portable
@each_pooler()
@each_dtype
@pytest.mark.parametrize("channels", [1, 3, 4, 8, 20, 36, 130, 264])
def test_channels(device, make, dtype, channels):
    make(device, dtype, shape=(2, channels, 9, 11)).check_both_layouts()


@each_pooler()
@each_dtype
@each_density
def test_few_rois_and_many(device, make, dtype, density):
    make(device, dtype, **density).check_both_layouts()


@pytest.mark.portable
@each_pooler()
@each_width
@pytest.mark.parametrize("bins", [(2, 2), (7, 7), (14, 14), (17, 19), (40, 60), (2, 300)], ids=str)
@each_backward(20)
def test_bins(device, channels, make, dtype, bins):
    make(device, dtype, shape=(2, channels, 13, 19), count=4, bins=bins).check_both_layouts()


@each_pooler("roi_sample")
@each_width
@pytest.mark.parametrize("bins", [(1, 1), (1, 5), (5, 1)], ids=str)
def test_one_bin_on_an_axis(device, make, dtype, bins):
    make(device, dtype, bins=bins).check_both_layouts()


@each_pooler()
@pytest.mark.parametrize(
    "frame", [(2, 2), (16, 32), (17, 33), (50, 76), (3, 301), (301, 3)], ids=str
)
@each_backward(16)
def test_frames(device, channels, make, frame):
    make(device, shape=(2, channels, *frame), bins=(7, 7)).check_both_layouts()


@each_pooler("roi_sample")
@pytest.mark.parametrize("frame", [(1, 1), (1, 21), (21, 1)], ids=str)
@each_backward(16)
def test_frames_of_one_pixel_on_an_axis(device, channels, make, frame):
    make(device, shape=(2, channels, *frame)).check_both_layouts()


@each_pooler()
@pytest.mark.parametrize("count", [1, 32, 33, 1024, 1100, 2100])
@pytest.mark.parametrize("batch", [1, 3])
@each_backward(4)
def test_counts(device, channels, make, count, batch):
    """The GPU's gather searches the rois in groups of 32 and 1024."""
    make(device, shape=(batch, channels, 10, 18), count=count, bins=(2, 3)).check_both_layouts()


@each_pooler()
@each_width
def test_hundreds_of_rois_on_one_spot(device, make, dtype):
    make(device, dtype, count=700, placement="one_spot").check_both_layouts()


@each_pooler()
@each_backward(4)
def test_many_images(device, channels, make):
    make(device, shape=(70, channels, 5, 6), count=100).check_both_layouts()


@each_pooler()
@each_width
@pytest.mark.parametrize("sizes", [(600, 5, 6), (2, 2100, 3), (2, 3, 2100)], ids=str)
@each_backward(4)
def test_over_256_tiles_on_an_axis(device, channels, make, dtype, sizes):
    """The GPU's gather then finds rois that are only near a tile."""
    make(device, dtype, shape=(sizes[0], channels, *sizes[1:]), count=200).check_both_layouts()


@each_pooler()
def test_more_images_and_rois_than_a_grid_dimension(device, make):
    problem = make(device, shape=(1, 2, 3, 4), count=1, bins=(2, 2), placement="one_spot")
    copies = 66_001

    def repeated(tensor):
        return tensor.repeat(copies, *[1] * (tensor.dim() - 1))

    def in_each_image(rois):
        return torch.cat([torch.arange(copies).to(rois)[:, None], repeated(rois[:, 1:])], 1)

    changes = dict.fromkeys([*problem.tensors, "grad_output"], repeated)
    if "rois" in changes:
        changes["rois"] = in_each_image
    for key, got in problem.run(changes).items():
        assert_close(got.cpu(), repeated(problem.exact[key]).to(got.dtype))


@each_pooler()
@each_striding
@each_width
@each_density
def test_strides(device, make, striding, dtype, density):
    problem = make(device, dtype, **density)
    for keys in (problem.maps, ["grad_output"], [*problem.maps, "grad_output"]):
        problem.check(dict.fromkeys(keys, striding))


@each_pooler()
@each_density
@pytest.mark.parametrize("dim", range(4))
def test_expanded_tensors(device, make, density, dim):
    def expanded(tensor):
        return tensor.narrow(dim, 0, 1).expand_as(tensor)

    problem = make(device, **density)
    for tensor in (*problem.maps.values(), problem.grad_output):
        tensor.copy_(expanded(tensor).clone())
    problem.check(dict.fromkeys([*problem.maps, "grad_output"], expanded))


@each_pooler()
@each_layout
@each_density
@pytest.mark.parametrize("incoming", LAYOUTS)
def test_results_keep_the_memory_format_of_the_input(device, make, layout, density, incoming):
    problem = make(device, **density)
    changes = problem.in_layout(layout) | {"grad_output": lambda t: in_layout(t, incoming)}
    results = problem.run(changes, wanted=list(problem.maps))
    for key, result in results.items():
        assert result.stride() == in_layout(result, layout).stride(), key


@each_pooler()
@each_dtype
@pytest.mark.parametrize("other", [torch.float32, torch.float64], ids=str)
def test_coordinates_may_have_another_dtype(device, make, dtype, other):
    problem = make(device, dtype)
    problem.regions = problem.regions.to(other)
    problem.check(wanted=list(problem.maps))


@each_pooler("roi_align_adaptive")
@each_16_bit_dtype
def test_16_bit_coordinates_are_widened(device, make, dtype):
    problem = make(device)
    problem.regions = problem.regions.to(dtype)
    with deterministic_algorithms(problem.may_scatter):
        widened = problem.run({problem.regions_key: torch.Tensor.float}, list(problem.maps))
        assert_close(problem.run(wanted=list(problem.maps)), widened, rtol=0, atol=0)


@each_pooler()
@each_16_bit_dtype
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_coordinates_are_never_narrowed(device, make, dtype, autocast):
    """Beyond column 2048, no 16-bit type holds a fraction of a pixel."""
    problem = make(device, dtype, shape=(1, 2, 4, 4098), placement="one_spot")
    with torch.autocast(device, dtype, enabled=autocast):
        problem.check_both_layouts()


@each_pooler()
@each_16_bit_dtype
@each_backward(4)
def test_sums_are_not_kept_in_16_bits(device, channels, make, dtype):
    problem = make(device, dtype, (1, channels, 8, 8), 3000, (2, 2), "one_spot", positive)
    assert problem.exact[next(iter(problem.maps))].max() > 1024
    problem.check_both_layouts(wanted=list(problem.maps))


@each_pooler("roi_crop")
@each_dtype
@each_backward(8)
def test_void_rois_give_zeros_and_disturb_no_others(
    device, channels, make, dtype, unwritten_memory_is_nan
):
    faults = [(0, image) for image in VOID_IMAGES]
    faults += [(column, value) for column in range(1, 5) for value in VOID_COORDINATES]
    problem = make(device, dtype, (2, channels, 13, 19), count=2 * len(faults))
    for row, (column, value) in enumerate(faults):
        problem.regions[2 * row, column] = value
    assert not problem.exact["output"][::2].any()
    problem.check_both_layouts()
    ignored = problem.run(
        {
            "grad_output": lambda t: t.index_fill(
                0, torch.arange(0, len(t), 2, device=device), torch.nan
            )
        }
    )
    assert not ignored["output"][::2].any()
    assert_close(ignored, problem.run(), rtol=0, atol=0)


@each_pooler("roi_crop")
@each_backward(8)
def test_long_runs_of_padding(device, channels, make):
    problem = make(device, shape=(2, channels, 13, 19), count=2200, bins=(2, 2))
    problem.regions[5:2190, 0] = -1
    problem.check_both_layouts()


@each_pooler("roi_crop")
def test_image_index_is_rounded_down(device, make):
    problem = make(device)
    fractions = torch.tensor([-0.0, 0.5, 0.999, 1.0, 1.5, 1.999]).repeat(2)
    problem.regions[:, 0] = fractions.floor()
    problem.check({"rois": lambda rois: torch.cat([fractions.to(rois)[:, None], rois[:, 1:]], 1)})


@each_pooler("roi_crop")
def test_rois_get_no_gradient(device, make):
    problem = make(device)
    maps = [tensor.to(device).requires_grad_() for tensor in problem.maps.values()]
    rois = problem.regions.to(device).requires_grad_()
    operator = getattr(torch.ops.encoding, problem.name)
    outputs = operator(maps[0] if len(maps) == 1 else maps, rois, **problem.options)
    (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    assert rois.grad is None
    assert maps[0].grad.any()


def one_in_the_middle(tensor):
    index = (0, tensor.shape[1] // 2, *(size // 2 for size in tensor.shape[2:]))
    marker = torch.zeros_like(tensor)
    marker[index] = 1
    return marker


def assert_reaches_only_the_weighted(got, clean, weights, value):
    assert 0 < weights.count_nonzero() < weights.numel()
    assert_matches(got.cpu(), clean.where(weights == 0, value))


@each_pooler("roi_pool")
@each_width
@each_non_finite
def test_non_finite_pixel_reaches_only_the_outputs_that_weight_it(device, make, dtype, value):
    problem = make(device, dtype, (1, 20, 13, 19), count=200)
    key, marker = next(iter(problem.maps)), one_in_the_middle(problem.features)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in problem.maps.items()}
    weights = problem.reference(zeros | {key: marker}, problem.grad_output)["output"]
    clean = problem.exact["output"]
    problem.features.masked_fill_(marker.bool(), value)
    for layout in LAYOUTS:
        got = problem.run(problem.in_layout(layout))["output"]
        assert_reaches_only_the_weighted(got, clean, weights, value)


@each_pooler()
@each_width
@each_non_finite
@each_backward(20)
def test_non_finite_gradient_reaches_only_its_taps(device, channels, make, dtype, value):
    problem = make(device, dtype, (1, channels, 13, 19), placement="interior")
    key, marker = next(iter(problem.maps)), one_in_the_middle(problem.grad_output)
    weights, clean = problem.reference(problem.maps, marker)[key], problem.exact[key]
    problem.grad_output.masked_fill_(marker.bool(), value)
    for layout in LAYOUTS:
        got = problem.run(problem.in_layout(layout))[key]
        assert_reaches_only_the_weighted(got, clean, weights, value)


@each_pooler()
@pytest.mark.parametrize(
    ("batch", "channels", "count"),
    [(2, 8, 0), (0, 8, 0), (0, 8, 6), (2, 0, 6)],
    ids=["no_rois", "no_images", "rois_without_images", "no_channels"],
)
def test_empty(device, make, batch, channels, count, unwritten_memory_is_nan):
    problem = make(device, shape=(batch, channels, 5, 6), count=count)
    results = {key: result.cpu() for key, result in problem.run().items()}
    expected = {key: torch.zeros_like(problem.tensors[key]) for key in problem.differentiable}
    expected["output"] = torch.zeros_like(problem.grad_output)
    if "argmax" in results:
        expected["argmax"] = torch.full_like(problem.grad_output, -1, dtype=torch.int32)
    assert_close(results, expected, rtol=0, atol=0)


@each_pooler()
@each_backward(8)
def test_equal_rois_repeat_bit_for_bit(device, channels, make):
    problem = make(device, shape=(2, channels, 13, 19), count=1000, placement="one_spot")
    problem.regions[1:] = problem.regions[0]
    with deterministic_algorithms(problem.may_scatter):
        first, *others = (problem.run() for _ in range(20))
    assert_close(others, [first] * len(others), rtol=0, atol=0)


@each_pooler()
def test_cpu_results_do_not_depend_on_the_threads(make):
    problem = make("cpu", shape=(2, 36, 30, 40), count=200, bins=(7, 7))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(problem.run())
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=0, atol=0)
