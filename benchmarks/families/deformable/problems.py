"""Random problems for the deformable family."""

from families.deformable.attention import Attention, Levels
from families.deformable.convolution import TORCHVISION, Convolution
from harness.draw import Draw
from harness.formats import label
from harness.grid_sample import GRID_SAMPLE
from harness.random_shapes import Maker, Problem

DEVIATIONS = (0.5, 2, 2, 8, 40)


def ms_deform_attn(draw: Draw) -> Problem:
    heads, channels = draw.choice([1, 4, 8, 8, 16]), draw.choice([4, 16, 32, 32, draw.size(1, 256)])
    count, points = draw.choice([1, 3, 4, 4]), draw.choice([1, 4, 4, 8])
    is_encoder = draw.random() < 0.5
    cost = count * points if is_encoder else 2
    batch, _, height, width = draw.shape(cost, heads * channels)
    most_queries = draw.budget / (batch * heads * channels * count * points)
    work = Attention(
        [(-(-height >> level), -(-width >> level)) for level in range(count)],
        batch,
        None if is_encoder else draw.size(1, min(most_queries, 40_000)),
        draw.form.dtype,
        heads,
        channels,
        points,
        draw.choice(DEVIATIONS),
        narrow_samples=False,
    )
    levels = Levels(work.shapes, draw.device)
    details = (
        f"{count} levels, {heads}×{channels} channels, {points} points within {work.deviation}"
    )
    return Problem(
        f"{label((batch, height, width))}, {work.label}, {details}",
        work.sample(levels).inputs,
        levels.ours,
        GRID_SAMPLE,
        levels.by_grid_sample,
        deterministic=draw.deterministic(),
    )


def deform_conv2d(draw: Draw) -> Problem:
    side = draw.choice([1, 3, 3, 3, 3, 5])
    channels = draw.choice([3, 32, 64, 64, 128, 256, 512, draw.size(1, 512)])
    outputs = draw.choice([channels, channels, draw.size(1, 512)])
    heads = draw.choice([n for n in (1, 1, 1, 2, 4, 8, 16) if channels % n == 0])
    groups = draw.choice(
        [n for n in (1, 1, 1, 1, 32, channels) if channels % n == outputs % n == 0]
    )
    shape = draw.shape(side * side * (1 + outputs / groups / 128), channels)
    stride, deviation = draw.choice([1, 1, 2]), draw.choice(DEVIATIONS)
    work = Convolution(shape, outputs, draw.form, heads, groups, side, stride, deviation)
    window = f"{side}×{side} by {work.stride} within {work.deviation}"
    return Problem(
        draw.describe(shape, f"to {outputs}", window, f"{groups} groups, {heads} offset groups"),
        work.sample(draw.device).inputs,
        work.ours,
        TORCHVISION,
        work.by_torchvision,
        deterministic=draw.deterministic(),
    )


PROBLEMS: dict[str, Maker] = {"ms_deform_attn": ms_deform_attn, "deform_conv2d": deform_conv2d}
