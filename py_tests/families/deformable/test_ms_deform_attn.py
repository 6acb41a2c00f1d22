import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from deformable_cases import SPREADS, WILD, attention_problem, levels_of
from encoding_ops.functional import ms_deform_attn
from support import assert_rounded_from, assert_values, each_case, each_dtype

PYRAMID = ((23, 37), (12, 19), (6, 10), (3, 5))
CASES = {
    "encoder": {"shapes": PYRAMID, "batch": 1},
    "decoder": {"shapes": PYRAMID, "queries": 300, "heads": 3},
    "one_channel": {"channels": 1, "points": 1},
    "lanes_to_spare": {"channels": 40, "points": 3},
    "several_vectors_per_lane": {"channels": 328, "queries": 9},
    "several_rounds": {"channels": 8, "points": 37, "queries": 11},
    "images_share_a_block": {"batch": 70, "queries": 3, "shapes": ((2, 3),)},
    "few_samples_in_slices": {"shapes": PYRAMID, "queries": 40, "channels": 72, "points": 3},
    "few_samples_of_many_points": {"shapes": ((30, 41),), "queries": 5, "points": 130},
    "one_column": {"shapes": ((40, 1), (1, 1), (1, 40))},
    "keys_collide": {"shapes": ((70, 150),), "queries": 600, "channels": 8, "spread": "anywhere"},
}
GPU_CASES = {
    "detr": {"shapes": ((50, 76), (25, 38), (13, 19), (7, 10)), "heads": 8},
    "dino": {"shapes": ((50, 76), (25, 38), (13, 19), (7, 10)), "heads": 8, "queries": 900},
    "most_hits": {"shapes": ((2, 4100),), "queries": 2048, "batch": 1},
}


@pytest.mark.portable
@each_dtype
@each_case(CASES, GPU_CASES)
def test_sizes(device, case, dtype):
    attention_problem(device, dtype, **case).check()


@pytest.mark.each_order
@each_dtype
@pytest.mark.parametrize("spread", SPREADS)
def test_spreads(device, dtype, spread):
    attention_problem(device, dtype, spread=spread, narrow_samples=spread == "anywhere").check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spread", SPREADS)
def test_spreads_of_few_samples(device, dtype, spread):
    """The GPU has a kernel for these. The small levels give it several batches of hits."""
    shapes = ((70, 61), (18, 15), (4, 5), (1, 2))
    attention_problem(
        device, dtype, shapes, 1, 270, spread=spread, narrow_samples=dtype == torch.float16
    ).check()


def by_grid_sample(value, spatial_shapes, level_start_index, sampling_locations, attention_weights):
    """The form that the projects fall back to."""
    planes = value.permute(0, 2, 3, 1).flatten(0, 1).split(spatial_shapes.prod(1).tolist(), 2)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        F.grid_sample(plane.unflatten(2, shape), grid, align_corners=False)
        for plane, shape, grid in zip(planes, spatial_shapes.tolist(), grids, strict=True)
    ]
    by_head = torch.stack(samples, 3).unflatten(0, (len(value), -1))
    return torch.einsum("bmdqlp,bqmlp->bqmd", by_head, attention_weights).flatten(2)


@pytest.mark.parametrize("spread", ["anywhere", "sixteenths"])
def test_matches_grid_sample_also_on_pixels_and_edges(device, spread):
    problem = attention_problem(device, torch.float64, shapes=((8, 16), (4, 8)), spread=spread)
    assert_close(problem.results(), problem.results(by_grid_sample))


def sample_one_level(image, locations):
    """At (x, y) pairs, with weights of 1."""
    locations = torch.tensor(locations, device=image.device).reshape(1, -1, 1, 1, 1, 2)
    levels = levels_of([image.shape], image.device).values()
    weights = torch.ones_like(locations[..., 0])
    return ms_deform_attn(image.reshape(1, -1, 1, 1), *levels, locations, weights)


def test_by_hand(device):
    image = torch.tensor([[1.0, 2], [3, 4]], device=device)
    locations = [(0.25, 0.25), (0.75, 0.25), (0.5, 0.5), (0, 0), (1, 0.5), (1.25, 0.5)]
    assert_values(sample_one_level(image, locations), [1, 2, 2.5, 0.25, 1.5, 0])


def test_a_corner_outside_reads_no_pixel(device):
    """By its number, it would be at the other end of a neighbouring row."""
    image = torch.tensor([[1, 0, torch.nan], [2, 0, torch.inf]], device=device)
    assert_values(sample_one_level(image, [(0, 0.5)]), [0.75])
    assert_values(sample_one_level(image.flip(1), [(1, 0.5)]), [0.75])


def test_a_wide_level_keeps_the_fraction_of_a_position(device):
    problem = attention_problem(device, shapes=((1, 100_003),), queries=500, channels=1, heads=1)
    assert_rounded_from(problem.results()["output"], problem.exact()["output"])


def test_a_tall_level_loses_no_sample_to_rounding(device):
    shapes = ((100_003, 1),)
    attention_problem(device, torch.float16, shapes, 1, 1000, 1, 16).check(wanted=["value"])


@pytest.mark.each_order
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wild_locations_count_as_zero(device, dtype):
    problem = attention_problem(device, dtype, queries=len(WILD), points=2)
    locations = problem.tensors["sampling_locations"]
    locations[0, ..., 0] = locations[1, ..., 1] = torch.tensor(WILD).reshape(-1, 1, 1, 1)
    assert not any(result.any() for result in problem.results().values())


LEVELS = {
    "past_the_end": ([[9, 13], [5, 8]], [0, 117]),
    "negative_start": ([[9, 13], [5, 7]], [-1, 117]),
    "negative_sides": ([[-9, -13], [5, 7]], [0, 117]),
    "product_wraps": ([[2**32, 2**32], [5, 7]], [0, 117]),
    "start_wraps": ([[9, 13], [5, 7]], [2**32, 2**63 - 1]),
    "empty": ([[0, 13], [5, 0]], [0, 0]),
    "overlapping": ([[9, 13], [11, 11]], [20, 5]),
    "reversed_with_a_gap": ([[9, 12], [5, 7]], [44, 0]),
}


@pytest.mark.each_order
@pytest.mark.parametrize("levels", LEVELS.values(), ids=LEVELS)
@pytest.mark.parametrize(("dtype", "queries"), [(torch.float32, None), (torch.bfloat16, 19)])
def test_levels_may_lie_anywhere_and_count_only_if_they_fit(device, levels, dtype, queries):
    problem = attention_problem(device, dtype, queries=queries)
    for key, values in zip(problem.constants, levels, strict=True):
        problem.constants[key] = torch.tensor(values, device=device)
    problem.check()


def test_levels_may_be_int32(device):
    problem = attention_problem(device)
    problem.constants = {key: tensor.int() for key, tensor in problem.constants.items()}
    problem.check()


@pytest.mark.each_order
def test_a_million_samples_of_one_pixel_do_not_drift(device):
    count = 2**20 if device == "cpu" else 2**23
    value = torch.zeros(1, 4, 1, 8, device=device, requires_grad=True)
    locations = torch.full((1, count, 1, 1, 1, 2), 0.5, device=device)
    levels = levels_of([(2, 2)], device).values()
    output = ms_deform_attn(value, *levels, locations, locations[..., 0] * 0 + 0.1)
    (gradient,) = torch.autograd.grad(output.sum(), value)
    assert_close(gradient, torch.full_like(value, count * 0.025), rtol=5e-5, atol=0)


def test_vmap_over_levels(device):
    problem = attention_problem(device, torch.float64, queries=5)
    value, locations, weights = problem.tensors.values()
    shapes, starts = problem.constants.values()

    def attend(shapes):
        return ms_deform_attn(value, shapes, starts, locations, weights)

    both = torch.stack([shapes, shapes.flip(1)])
    assert_close(torch.vmap(attend)(both), torch.stack([attend(each) for each in both]))
