"""The correlation family's rows of the operator table, and the random problems that they name."""

import torch
from hypothesis import strategies as st

import correlation_cases
import correlation_references
from random_problems import (
    at_least,
    check_maps,
    motions,
    shares_of_hostile_values,
    uncancelling,
    window_settings,
)
from samples import IMAGE, Sample, image
from strategies import images, pairs, spoilt
from support import compute_dtype, positive, whole


def check_correlation(name, draw, dtype):
    plain = draw(st.booleans(), label="plain")
    settings, least = ({}, (1, 1)) if plain else window_settings(draw)
    settings["patch_size"] = draw(pairs(1, 7), label="patch_size")
    settings["dilation_patch"] = draw(pairs(1, 3), label="dilation_patch")
    shape = at_least(draw(images(channels=70, side=26), label="shape"), least)
    make = correlation_cases.correlation_problem
    check_maps(draw, make(shape, "cpu", dtype, draw(uncancelling), **settings))


def check_flownet_correlation(name, draw, dtype):
    ranges = [(0, 6), (1, 4), (0, 4), (1, 3), (1, 3)]
    values = draw(st.tuples(*(st.integers(*bounds) for bounds in ranges)), label="settings")
    pad_size, kernel_size, max_displacement, *_ = values
    least = 2 * (max_displacement + (kernel_size - 1) // 2 - pad_size) + 1
    shape = at_least(draw(images(channels=70, side=26), label="shape"), (least, least))
    settings = correlation_cases.flownet_options(*values)
    make = correlation_cases.flownet_problem
    check_maps(draw, make(shape, "cpu", dtype, positive, **settings))


def move_some_far_away(draw, positions):
    """The gradients that a position which is not finite touches are unspecified."""
    far = [2.0**31, -(2.0**31), 2.0**32, 1e30, -1e30]
    positions.copy_(spoilt(positions, draw(shares_of_hostile_values, label="far"), far))


def check_local_correlation(name, draw, dtype):
    shape = draw(images(channels=70, side=20), label="shape")
    choices = {"motion": motions, "frame2": st.none() | pairs(1, 30), "radius": st.integers(0, 5)}
    options = draw(st.fixed_dictionaries(choices), label="options")
    problem = correlation_cases.local_problem(shape, "cpu", dtype, whole, **options)
    move_some_far_away(draw, problem.tensors["coords"])
    check_maps(draw, problem)


def check_resample2d(name, draw, dtype):
    choices = {"motion": motions, "kernel_size": st.integers(1, 3), "bilinear": st.booleans()}
    shape, options = (
        draw(images(), label="shape"),
        draw(st.fixed_dictionaries(choices), label="options"),
    )
    problem = correlation_cases.resample_problem(shape, "cpu", dtype, whole, **options)
    flow = problem.tensors["flow"]
    flow.copy_((8 * flow).round() / 8)  # the border's long sums then stay exact
    move_some_far_away(draw, flow)
    check_maps(draw, problem)


def check_channelnorm(name, draw, dtype):
    shape, degree = (
        draw(images(channels=70), label="shape"),
        draw(st.integers(1, 4), label="norm_deg"),
    )
    check_maps(draw, correlation_cases.norm_problem(shape, "cpu", dtype, norm_deg=degree))


def _row(name, label, check, arguments, options, **traits):
    def tensors(batch, side, dtype):
        planes = torch.rand(batch, 2, side, side, dtype=compute_dtype(dtype))
        positions = {"coords": planes * (side + 2) - 1, "flow": 4 * planes - 2}
        return {key: positions.get(key, image(batch, side, dtype) / 2) for key in arguments}

    reference = getattr(correlation_references, name)
    varying = dict.fromkeys(arguments, IMAGE)
    return Sample(
        name, label, tensors, arguments, reference, check, options, varying=varying, **traits
    )


def _cost_volume(name, label, check, terms, **options):
    maps = ("input1", "input2")
    return _row(name, label, check, maps, options, needs_pixels=True, terms_per_pixel=terms)


SAMPLES = [
    _cost_volume(
        "correlation", "patch", check_correlation, 6 * 4, patch_size=[3, 2], dilation_patch=[1, 2]
    ),
    _cost_volume(
        "correlation",
        "windows",
        check_correlation,
        3 * 4 * 4,
        patch_size=[1, 3],
        kernel_size=[2, 2],
        stride=[2, 1],
    ),
    _cost_volume(
        "flownet_correlation",
        "plain",
        check_flownet_correlation,
        9 * 4,
        **correlation_cases.flownet_options(1, 1, 1, 1, 1),
    ),
    _row(
        "local_correlation",
        "random",
        check_local_correlation,
        ("fmap1", "fmap2", "coords"),
        {"radius": 1},
        terms_per_pixel=16 * 4,
    ),
    _row("resample2d", "bilinear", check_resample2d, ("input", "flow"), {}, scatters=True),
    _row("channelnorm", "euclidean", check_channelnorm, ("input",), {}),
]
