"""How the GPU divides the work when frames are tiny, channels are many, or pixels crowd."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from correlation_cases import MOTIONS
from flows import pixel_grid
from interpolation_cases import SPLATS, UNFILLED, WARPS, each_of, filter_problem, warp_problem
from support import deterministic_algorithms, whole

pytestmark = pytest.mark.cuda

MOVERS = WARPS | {name: SPLATS[name] for name in ("softsplat_sum", "softsplat_soft")}
FILTERS = {f"filter_of_{size}": partial(filter_problem, size=size) for size in (1, 3, 6)}
SCATTERS = MOVERS | FILTERS | {"depth_flow_projection": UNFILLED["depth_flow_projection"]}

each_order = pytest.mark.parametrize("repeatable", [False, True], ids=["any_order", "repeatable"])


def gather_in_blocks(problem, block, offset):
    """Each block of pixels lands on one: its first, or in the last row and column its last."""
    flow = problem.tensors["flow"]
    grid = pixel_grid(len(flow), *flow.shape[2:], "cuda")
    size, last = grid.new_tensor(block[::-1]).view(2, 1, 1), grid.amax((2, 3), keepdim=True)
    first = grid // size * size
    flow.copy_((first + offset).where(first + size <= last, last) - grid)


@each_of(SCATTERS)
@pytest.mark.parametrize("block", [(1, 31), (4, 8), (3, 11), (12, 23), (35, 44)], ids=str)
def test_crowded_cells(make, block):
    """Just under a split, a whole one, one with a remainder, several, and more than a warp has."""
    for channels, offset in [(3, 0.25), (37, 0)]:
        problem = make((2, channels, 75, 99), "cuda")
        gather_in_blocks(problem, block, offset)
        with deterministic_algorithms():
            problem.check_both_layouts()


@each_of(SCATTERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_crowded_cells_in_other_dtypes(make, dtype):
    with deterministic_algorithms():
        make((2, 19, 50, 70), "cuda", dtype, motion="converging").check_both_layouts()


@each_of(SCATTERS)
@pytest.mark.parametrize("frame", [(9, 11), (40, 51), (150, 200), (250, 300)], ids=str)
def test_splits_and_sorts_do_not_depend_on_the_batch(make, frame):
    """No splits; two images in a band; several bands; the radix sort, but only in the batch."""
    problem = make((3, 5, *frame), "cuda")
    gather_in_blocks(problem, (7, 10), 0.25)
    problem.tensors["flow"][0, :, 1, 1::3] = 1e4
    with deterministic_algorithms():
        problem.check()
        together = problem.run()
        alone = problem.run({key: t[2:] for key, t in problem.in_layout("contiguous").items()})
    assert_close({key: result[2:] for key, result in together.items()}, alone, rtol=0, atol=0)


@each_of(MOVERS | FILTERS)
@each_order
def test_blocks_that_span_images(make, repeatable):
    for shape in [(70, 1, 2, 2), (23, 8, 4, 3), (9, 18, 5, 7), (2, 530, 3, 5), (2, 5, 1500, 3)]:
        with deterministic_algorithms(repeatable):
            make(shape, "cuda").check_both_layouts()


@pytest.mark.parametrize("channels", [1, 5, 10, 18, 35, 131])
@pytest.mark.parametrize("motion", ["smooth", "random", "converging"])
@each_order
def test_flow_warp_in_whole_tiles(channels, motion, repeatable):
    """Enough pixels that NCHW needs no sub-warps. The deepest is cut into chunks."""
    draw = whole if motion == "converging" else torch.randn  # long sums are then exact in any order
    problem = warp_problem((3, channels, 95, 125), "cuda", draw=draw, motion=motion)
    with deterministic_algorithms(repeatable):
        problem.check_both_layouts()


@pytest.mark.parametrize(
    "shape", [(2, 70, 101, 150), (3, 200, 1300, 3), (1, 19, 501, 450)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_flow_warp_in_chunks(shape, dtype):
    problem = warp_problem(shape, "cuda", dtype)
    problem.check()
    problem.check(wanted=["input"])


@pytest.mark.parametrize("motion", MOTIONS)
@each_order
def test_flow_warp_of_one_channel(motion, repeatable):
    with deterministic_algorithms(repeatable):
        warp_problem((2, 1, 23, 61), "cuda", motion=motion).check_each_gradient_alone()
