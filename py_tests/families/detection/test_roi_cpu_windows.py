"""The CPU poolers' windows: each size of block, copied and in place."""

import pytest
import torch
from torch.testing import assert_close

from roi_cases import crop_problem, each_pooler, pool_problem
from support import STRIDINGS, each_dtype, positive, thread_count, whole

pytestmark = pytest.mark.portable

# Few enough taps that a float32 or float64 map is not copied.
SPARSE = {"count": 2, "bins": (2, 2), "placement": "interior"}


@each_pooler()
@each_dtype
def test_each_size_of_block(make, dtype):
    """The second size of bins has more than a run of roi_crop's points."""
    for channels, bins in [(1, (15, 19)), (2, (15, 19)), (7, (3, 3)), (13, (3, 3))]:
        make("cpu", dtype, (2, channels, 9, 21), count=4, bins=bins).check_both_layouts()


@each_pooler()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_few_taps_on_a_large_map(make, dtype, unwritten_memory_is_nan):
    for channels in (1, 3, 18):
        problem = make("cpu", dtype, (2, channels, 60, 70), **SPARSE)
        problem.check_both_layouts()
        for striding in STRIDINGS.values():
            problem.check(dict.fromkeys(problem.maps, striding))


@each_pooler()
def test_long_sums_in_place(make):
    """So many bins meet that the sums are flushed, yet they are few beside the map's pixels."""
    problem = make("cpu", torch.float32, (1, 2, 420, 420), 4, (100, 100), "one_spot", positive)
    problem.check_both_layouts(wanted=list(problem.maps), allowance=1e-4)


@each_pooler()
def test_results_in_place_do_not_depend_on_the_threads(make):
    problem = make("cpu", shape=(2, 40, 120, 130), count=30, bins=(4, 4), placement="one_spot")
    first, second = (thread_count(count)(problem.run)() for count in (1, 3))
    assert_close(first, second, rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize("channels", [1, 3])
def test_first_of_equal_maxima_wins_in_a_large_bin(dtype, channels):
    """Lanes then run along the bin's rows, and each finds a maximum of its own."""
    rois = [[0, 0, 0, 44, 36], [1, 3, 2, 33, 29], [1, 20, 5, 70, 60]]
    options = {"bins": (2, 3), "draw": whole, "rois": rois, "spatial_scale": 1.0}
    pool_problem("cpu", dtype, (2, channels, 37, 45), **options).check_both_layouts()


def test_strided_grids():
    problem = crop_problem("cpu", shape=(2, 3, 9, 11), count=2, bins=(15, 19))
    for dim in (1, 3):
        problem.check(
            {"grid": lambda grid, dim=dim: grid.movedim(dim, 2).contiguous().movedim(2, dim)}
        )
