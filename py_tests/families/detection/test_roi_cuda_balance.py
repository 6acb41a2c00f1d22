"""The poolers on the GPU, at the sizes where they divide their work otherwise.

The gradient of up to 16 channels is scattered in fixed point. With more, that of a small map is
gathered.
"""

import pytest
import torch
from torch.testing import assert_close

from roi_cases import align_problem, each_pooler, pool_problem, pyramid_problem
from support import deterministic_algorithms, each_dtype, positive, whole

pytestmark = pytest.mark.cuda


@each_pooler("roi_align", "roi_sample", "roi_crop", "multiscale_roi_align")
@each_dtype
@pytest.mark.parametrize("side", [12, 16, 24, 32, 70])
def test_2_to_32_lanes_share_a_bin(make, dtype, side):
    """Whole numbers, so that maxima tie between lanes."""
    make("cuda", dtype, (2, 5, side, side + 1), 25, (2, 2), draw=whole).check_both_layouts()


def test_lanes_share_the_bins_of_a_pyramid():
    pyramid_problem("cuda", sampling_ratio=8).check_both_layouts()


@each_pooler()
@each_dtype
@pytest.mark.parametrize("channels", [37, 264])
def test_crowded_strips(make, dtype, channels):
    """The largest takes several chunks of channels in each dtype."""
    make("cuda", dtype, (2, channels, 13, 19), 500, placement="one_spot").check_both_layouts()


@each_pooler()
@pytest.mark.parametrize("count", [90, 130, 400, 800, 1500, 3500])
def test_any_number_of_slices(make, count):
    """One strip has nearly all bins, and a slice for every 256."""
    make("cuda", shape=(1, 40, 4, 8), count=count, placement="one_spot").check_both_layouts()


@each_pooler()
def test_crowded_strips_among_others(make):
    problem = make("cuda", shape=(3, 40, 30, 50), count=1200)
    problem.regions[300:900] = problem.regions[:2].repeat(300, *[1] * (problem.regions.dim() - 1))
    problem.check_both_layouts()


@each_pooler()
def test_slices_divide_one_large_roi(make):
    make("cuda", shape=(1, 40, 6, 7), count=1, bins=(75, 70)).check_both_layouts()


def test_more_terms_in_one_slice_than_are_added_plainly():
    """A row of bins is never divided."""
    problem = pool_problem("cuda", shape=(1, 40, 4, 4), rois=[[0, 4, 4, 4, 4]], bins=(1, 20_000))
    problem.grad_output = whole(problem.grad_output.shape, dtype=torch.float32)
    problem.check_both_layouts()


@each_pooler()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 700, 701), (2, 24, 300, 401)], ids=str)
def test_scatter_clears_only_what_it_touches_of_a_large_map(make, dtype, shape):
    make("cuda", dtype, shape, count=6, bins=(7, 7)).check_both_layouts()


@pytest.mark.parametrize("sampling_ratio", [-1, 2, 7])
@pytest.mark.parametrize("bins", [(2, 2), (19, 3)], ids=str)
def test_threads_share_the_pixels_of_large_bins(sampling_ratio, bins):
    options = {"bins": bins, "sampling_ratio": sampling_ratio}
    align_problem("cuda", shape=(2, 3, 150, 90), **options).check_both_layouts()


@each_pooler()
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float32, -135), (torch.float32, 110), (torch.float64, -900), (torch.float64, 900)],
    ids=str,
)
def test_fixed_point_follows_the_size_of_the_gradient(make, dtype, exponent):
    problem = make("cuda", dtype, (2, 3, 13, 19), count=4, placement="interior")
    problem.grad_output *= 2.0**exponent
    key = next(iter(problem.maps))
    with deterministic_algorithms():
        got = problem.run(wanted=[key])[key].cpu().double()
    info = torch.finfo(dtype)
    rounding = 32 * info.eps * (problem.magnitudes[key] + info.tiny)
    assert_close(got, problem.exact[key], rtol=0, atol=rounding)


def test_huge_gradient_costs_distant_pixels_no_precision():
    rois = [[0, 2.25, 2.25, 10.25, 10.25], [0, 2.25, 22.25, 10.25, 30.25]]
    options = {"rois": rois, "spatial_scale": 1.0, "bins": (4, 4), "draw": positive}
    problem = align_problem("cuda", shape=(1, 3, 40, 20), **options)
    problem.grad_output[0] *= 1e30
    assert_close(problem.run()["input"].cpu(), problem.exact["input"].float(), rtol=1e-6, atol=0)


def test_roi_pool_scatters_many_bins_of_few_small_channels():
    """The kernel that sums a channel in shared memory would have three blocks."""
    pool_problem("cuda", shape=(1, 3, 20, 30), count=400, bins=(7, 7)).check_both_layouts()
