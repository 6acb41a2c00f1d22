"""What the operators of the interpolation family have in common, on every tuned path."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from correlation_cases import MOTIONS
from flows import pixel_grid
from interpolation_cases import (
    PROBLEMS,
    SHAPE,
    SPLATS,
    UNFILLED,
    WARPS,
    WILD,
    WITH_CHANNELS,
    WITH_FLOW,
    each_of,
    filter_problem,
    splat_problem,
)
from support import (
    assert_rounded_from,
    deterministic_algorithms,
    each_layout,
    each_non_finite,
    each_striding,
    in_layout,
    positive,
    thread_count,
)

pytestmark = pytest.mark.each_order

SIZES = {
    "one_pixel": (9, 3, 1, 1),
    "one_row": (2, 3, 1, 300),
    "one_column": (2, 3, 300, 1),
    "two_by_two": (9, 3, 2, 2),
    "ragged": (3, 3, 67, 131),
}


def assert_same(got, expected):
    assert_close(got, expected, rtol=0, atol=0)


def assert_repeats(got, expected):
    """Bit for bit, unless the order of a sum may vary."""
    if torch.are_deterministic_algorithms_enabled():
        assert_same(got, expected)
    else:
        assert_close(got, expected, rtol=1e-4, atol=1e-4)


@each_of(PROBLEMS)
@pytest.mark.parametrize("shape", SIZES.values(), ids=SIZES)
def test_sizes(device, make, shape):
    make(shape, device).check_both_layouts()


@pytest.mark.portable
@each_of(PROBLEMS)
def test_widths(device, make):
    for width in (3, 7, 8, 9, 16, 17, 255, 256, 257, 264, 515):
        make((2, 3, 5, width), device).check_both_layouts()


@pytest.mark.portable
@each_of(WITH_CHANNELS)
def test_channels(device, make):
    for channels in (1, 2, 4, 5, 8, 9, 16, 17, 20, 24, 35):
        make((2, channels, 6, 19), device).check_both_layouts()
    make((1, 196, 4, 259), device).check_both_layouts()


@pytest.mark.portable
@each_of(PROBLEMS)
def test_cpu_runs_that_cover_several_rows_and_images(make):
    """The last shape has rows for several threads, which cut its runs short."""
    for shape in [(70, 1, 2, 2), (23, 2, 4, 3), (9, 18, 5, 7), (1, 4, 700, 23)]:
        with thread_count(3):
            make(shape, "cpu").check_both_layouts()


@pytest.mark.portable
@each_of(WARPS)
def test_16_bit_images_of_few_channels_on_the_cpu(make):
    for channels in (1, 2, 4):
        make((5, channels, 6, 11), "cpu", torch.float16).check_both_layouts()


@each_of(PROBLEMS)
@each_striding
def test_strides_of_tiny_images_on_the_cpu(make, striding):
    problem = make((30, 3, 3, 4), "cpu")
    problem.check({key: striding(problem.tensor(key)) for key in [*problem.tensors, "grad_output"]})


@each_of(PROBLEMS)
def test_many_small_images(device, make):
    """More than a round of the CPU kernels, and than a dimension of a GPU's grid."""
    problem = make((13, 3, 3, 3), device)
    copies = 66_001 // 13 * 2

    def repeated(tensor):
        return tensor.repeat(copies, 1, 1, 1)

    problem.check()
    got = problem.run({key: repeated(t) for key, t in problem.in_layout("contiguous").items()})
    for key, expected in problem.run().items():
        assert_repeats(got[key], repeated(expected))


@each_of(WITH_FLOW)
@pytest.mark.parametrize("motion", MOTIONS)
def test_motions(device, make, motion):
    make(SHAPE, device, motion=motion).check_both_layouts()


@each_of(WARPS | SPLATS)
@pytest.mark.parametrize("motion", MOTIONS)
def test_motions_of_channels_that_fill_vectors(device, make, motion):
    make((1, 12, 27, 45), device, motion=motion).check_both_layouts()


@each_of(WARPS | SPLATS)
def test_zooms(device, make):
    """Around the largest bounding box of a tile of 8 x 32 pixels that fits shared memory."""
    shape = (1, 5, 70, 72)
    from_centre = pixel_grid(1, *shape[2:], device) - 40
    zooms = [(zoom / 16, zoom / 16) for zoom in (4, 22, 23, 24, 31, 32, 33)]
    for zoom in [*zooms, (1, 2.375), (1, 2.5), (1, 2.625), (3.5, 0), (0, 3.5), (-1, -1)]:
        problem = make(shape, device)
        slopes = from_centre.new_tensor(zoom).view(1, 2, 1, 1) - 1
        problem.tensors["flow"].copy_(slopes * from_centre + 0.125)
        problem.check()


@pytest.mark.cuda
@each_of(WITH_FLOW)
def test_repeatable_results_of_an_image_do_not_depend_on_its_batch(make):
    """Three of these are more than the GPU sorts at once."""
    problem = make((3, 2, 1700, 1900), "cuda", motion="jitter")
    tensors = problem.in_layout("contiguous")
    with deterministic_algorithms():
        together = problem.run()
        for image in (slice(0, 1), slice(1, 2), slice(2, 3)):
            alone = problem.run({key: tensor[image] for key, tensor in tensors.items()})
            assert_same({key: result[image] for key, result in together.items()}, alone)


@each_of(PROBLEMS)
@each_striding
def test_strides(device, make, striding):
    """The incoming gradient's too: `torch.cat` sends back a slice of channels."""
    make((2, 5, 7, 19), device).check_striding(striding)


@each_of(PROBLEMS)
def test_expanded_arguments(device, make):
    for dim in range(4):
        problem = make((3, 5, 7, 19), device)

        def expanded(tensor, dim=dim):
            return tensor.narrow(dim, 0, 1).expand_as(tensor)

        problem.tensors = {key: expanded(tensor) for key, tensor in problem.tensors.items()}
        problem.features = next(iter(problem.tensors.values()))
        problem.grad_output = expanded(problem.grad_output)
        problem.check()


@each_of(PROBLEMS)
@each_layout
def test_memory_format_follows_the_first_argument(device, make, layout):
    problem = make(SHAPE, device)
    other = "contiguous" if layout == "channels_last" else "channels_last"
    first = {next(iter(problem.tensors)): in_layout(problem.features, layout)}
    output = problem.run(problem.in_layout(other) | first)["output"]
    expected = "contiguous" if problem.name == "separable_conv_flow" else layout
    assert output.stride() == in_layout(output, expected).stride()


@each_of(PROBLEMS)
def test_any_choice_of_gradients(device, make):
    problem = make(SHAPE, device)
    problem.check_each_gradient_alone()
    if len(problem.tensors) == 3:
        for key in problem.tensors:
            problem.check_both_layouts(wanted=problem.tensors.keys() - {key})


@each_of(PROBLEMS)
def test_arguments_are_not_written(device, make):
    problem = make(SHAPE, device)
    tensors = problem.in_layout("contiguous")
    before = {key: tensor.clone() for key, tensor in tensors.items()}
    problem.run(tensors)
    assert_same(tensors, before)


def assert_empty_with_zero_gradients(problem):
    results = problem.run()
    assert results.pop("output").shape == problem.grad_output.shape
    assert_same(results, {key: torch.zeros_like(t) for key, t in problem.tensors.items()})


@each_of(PROBLEMS)
@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)], ids=str)
def test_no_pixels(device, make, shape):
    assert_empty_with_zero_gradients(make(shape, device))


@each_of(WITH_CHANNELS)
def test_no_channels(device, make):
    assert_empty_with_zero_gradients(make((2, 0, 4, 5), device))


@each_of(PROBLEMS)
def test_cpu_results_do_not_depend_on_the_threads(make):
    for shape in [(1, 3, 150, 270), (3, 17, 40, 50), (300, 3, 6, 9)]:
        problem = make(shape, "cpu")
        if "flow" in problem.tensors:  # from any row to any other, and no sum is exact
            flow = problem.tensors["flow"]
            flow += torch.randn_like(flow) * shape[2] / 4
        first, *others = (thread_count(count)(problem.run)() for count in (1, 2, 5))
        assert_same(others, [first] * len(others))


@each_of(WITH_FLOW)
@pytest.mark.parametrize("threads", [1, 5])
def test_far_motion_crosses_the_rows_of_every_thread(make, threads):
    with thread_count(threads):
        make((1, 3, 90, 270), "cpu", motion="random").check()


@pytest.mark.portable
@each_of(WITH_FLOW)
def test_wild_flow_is_like_any_that_leaves_the_frame(device, make):
    problem = make(SHAPE, device)
    flow = problem.tensors["flow"]
    spoilt = torch.rand_like(flow) < 0.1
    spoilt[1, :, 3] = True  # whole vectors too
    flow[spoilt] = 1000
    problem.check()
    expected = problem.run()
    for value in WILD:
        assert_repeats(problem.run({"flow": flow.masked_fill(spoilt, value)}), expected)


@each_of(WITH_FLOW)
def test_any_bits_as_flow_give_finite_results(device, make):
    problem = make(SHAPE, device)
    bits = torch.randint(-(2**31), 2**31, problem.tensors["flow"].shape, device=device)
    flow = bits.int().view(torch.float32)
    flow = flow.where(~(flow.abs() < 2**-10), 0)  # a tiny weight alone has a huge inverse
    assert all(result.isfinite().all() for result in problem.run({"flow": flow}).values())


@each_of(WITH_CHANNELS)
@each_non_finite
@pytest.mark.parametrize("key", ["input", "grad_output"])
def test_non_finite_value_reaches_only_what_uses_it(device, make, value, key):
    """No tap has weight 0, for which this is unspecified."""
    motion = {} if make is PROBLEMS["separable_conv"] else {"motion": "jitter"}
    make(SHAPE, device, draw=positive, **motion).check_with_one(value, key)


@each_of(WITH_FLOW)
@pytest.mark.parametrize("offset", [-(2.0**-22), 2.0**-22], ids=["below", "above"])
def test_landing_is_one_rounded_addition(device, make, offset):
    """From 9 on, float32 rounds the offset away, also at the last row and column."""
    problem = make(SHAPE, device, motion="whole_pixels")
    flow = problem.tensors["flow"].clone()
    flow[..., 11:, 11:] += offset
    assert (flow != flow.round())[..., 11:, 11:].all()
    problem.check({"flow": flow})

    in_float64 = make(SHAPE, device, torch.float64, motion="whole_pixels")
    in_float64.tensors["flow"] += offset
    in_float64.check()


@each_of(
    UNFILLED
    | WARPS
    | {"filter_interpolation": partial(filter_problem, size=1), "softsplat": splat_problem}
)
@pytest.mark.parametrize("extra", [1, 4], ids=["width_rounds_down", "last_column_rounds_up"])
def test_frame_wider_than_float32_counts(device, make, extra):
    """The last 16 of 2^24 + `extra` columns behave as a frame of their own."""
    problem = make((1, 1, 1, 16), device)
    margin, origin = 2**24 + extra - 16, 16 - extra
    flow = problem.tensors["flow"].fill_(torch.nan)
    # Even columns and their even landings are exact: 2^24 - 2, 2^24, 2^24 + 2 and 2^24 + 4.
    for source, u in [(-6, 4), (-4, 4), (-2, 4), (0, 4)]:
        flow[0, :, 0, origin + source] = flow.new_tensor([u, 0])

    with deterministic_algorithms(False):
        wide = {
            key: F.pad(tensor, (margin, 0), value=torch.nan if key == "flow" else 0)
            for key, tensor in problem.in_layout("contiguous").items()
        }
        for key, got in problem.run(wide).items():
            assert_rounded_from(got[..., margin:], problem.exact[key], problem.magnitudes.get(key))
            assert got[..., :margin].count_nonzero() == 0
