"""The deformable family's rows of the operator table, and the random problems that they name."""

import torch
from hypothesis import strategies as st

import deformable_references
from deformable_cases import (
    POSITIONS,
    SPREADS,
    WILD,
    attention_problem,
    convolution_problem,
    levels_of,
)
from random_problems import at_least, at_random_strides, shares_of_hostile_values, window_settings
from samples import IMAGE, Sample
from strategies import sizes, some_of, spoilt

spreads = st.sampled_from(SPREADS)


def check_problem(draw, problem):
    positions = problem.tensors[POSITIONS[problem.name]]
    positions.copy_(spoilt(positions, draw(shares_of_hostile_values, label="wild"), WILD))
    tensors = problem.tensors | {"grad_output": problem.grad_output}
    strided = at_random_strides(draw, tensors)
    problem.check(strided, draw(some_of(problem.tensors), label="wanted"))


def check_attention(name, draw, dtype):
    choices = {
        "shapes": st.lists(st.tuples(sizes(17), sizes(17)), min_size=1, max_size=4),
        "batch": sizes(3),
        "queries": st.none() | sizes(70),
        "heads": sizes(3),
        "channels": st.just(32) | sizes(40) | sizes(140),
        "points": sizes(5),
        "spread": spreads,
        "narrow_samples": st.booleans(),
    }
    options = draw(st.fixed_dictionaries(choices), label="options")
    check_problem(draw, attention_problem("cpu", dtype, **options))


def check_convolution(name, draw, dtype):
    settings, least = window_settings(draw)
    groups, heads = draw(st.tuples(*[st.sampled_from([1, 1, 2, 3])] * 2), label="groups, heads")
    channels = groups * heads * draw(st.sampled_from([8, 16]) | sizes(12), label="channels")
    shape = draw(st.tuples(sizes(3), st.just(channels), sizes(20), sizes(20)), label="shape")
    choices = {
        "outputs": (sizes(20) | sizes(70)).map(lambda count: groups * count),
        "spread": spreads,
        **dict.fromkeys(["has_mask", "has_bias", "narrow_samples"], st.booleans()),
    }
    options = draw(st.fixed_dictionaries(choices), label="options") | settings
    problem = convolution_problem(
        "cpu", dtype, at_least(shape, least), groups=groups, heads=heads, **options
    )
    check_problem(draw, problem)


def off_the_pixels(shape):
    """Positions in pixels that even bfloat16 holds, away from where the gradient jumps."""
    return torch.randint(-2, 2, shape) + torch.randint(2, 7, shape) / 8


def attention_tensors(batch, side, dtype):
    levels = levels_of([(side, side), (min(side, 1), side)], "cpu")
    samples = (batch, side * side, 2, 2, 2)
    sides = levels["spatial_shapes"].flip(1)[:, None].clamp(min=1)
    pixels = (torch.rand(*samples, 2) * (sides + 1)).floor() + off_the_pixels((*samples, 2)) % 1
    return {
        "value": (torch.randn(batch, side * side + side, 2, 4) / 8).to(dtype),
        **levels,
        "sampling_locations": ((pixels - 0.5) / sides).to(dtype),
        "attention_weights": torch.rand(samples).to(dtype),
    }


def convolution_tensors(batch, side, dtype):
    tensors = {
        "input": torch.randn(batch, 4, side, side) / 2,
        "offset": off_the_pixels((batch, 18, side, side)),
        "weight": torch.randn(3, 4, 3, 3) / 4,
        "bias": torch.randn(3),
        "mask": torch.rand(batch, 9, side, side),
    }
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


ATTENTION = ("value", "sampling_locations", "attention_weights")
SAMPLES = [
    Sample(
        "ms_deform_attn",
        "two_levels",
        attention_tensors,
        ATTENTION,
        deformable_references.ms_deform_attn,
        check_attention,
        varying=dict.fromkeys(ATTENTION, (0, 1)),
        scatters=True,
        terms_per_pixel=2 * 2,
    ),
    Sample(
        "deform_conv2d",
        "modulated",
        convolution_tensors,
        ("input", "offset", "weight", "bias", "mask"),
        deformable_references.deform_conv2d,
        check_convolution,
        {"padding": [1, 1]},
        varying=dict.fromkeys(("input", "offset", "mask"), IMAGE),
        convolves=True,
        needs_pixels=True,
        scatters=True,
        terms_per_pixel=3 * 4 * 9,
    ),
]
