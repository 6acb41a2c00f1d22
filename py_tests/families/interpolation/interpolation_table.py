"""The interpolation family's rows of the operator table, and the random problems that they name."""

import torch
from hypothesis import strategies as st

import interpolation_references
from interpolation_cases import (
    MODES,
    UNFILLED,
    WILD,
    centroid_problem,
    filter_problem,
    separable_problem,
    splat_problem,
    warp_problem,
)
from random_problems import check_maps, motions, shares_of_hostile_values, uncancelling
from samples import IMAGE, Sample
from strategies import images, sizes, spoilt
from support import whole

flow_motions = st.just("eighths") | motions


def check_problem(draw, dtype, make, choices):
    shape = draw(images(channels=20), label="shape")
    problem = make(shape, "cpu", dtype, **draw(st.fixed_dictionaries(choices), label="options"))
    if (flow := problem.tensors.get("flow")) is not None:
        flow.copy_(spoilt(flow, draw(shares_of_hostile_values, label="wild"), WILD))
    check_maps(draw, problem)


def check_projection(name, draw, dtype):
    choices = {"motion": flow_motions, "fill_holes": st.booleans()}
    check_problem(draw, dtype, UNFILLED[name], choices)


def check_filter(name, draw, dtype):
    choices = {"motion": flow_motions, "size": st.integers(1, 6), "draw": st.just(whole)}
    check_problem(draw, dtype, filter_problem, choices)


def check_warp(name, draw, dtype):
    check_problem(draw, dtype, warp_problem, {"motion": flow_motions, "draw": st.just(whole)})


def check_splat(name, draw, dtype):
    choices = {"motion": flow_motions, "mode": st.sampled_from(MODES)}
    check_problem(draw, dtype, splat_problem, choices)


def check_separable(name, draw, dtype):
    check_problem(draw, dtype, separable_problem, {"size": sizes(17), "draw": uncancelling})


def check_centroid(name, draw, dtype):
    check_problem(draw, dtype, centroid_problem, {"size": sizes(55), "draw": uncancelling})


def _row(name, label, check, arguments, scatters=True, terms=0, **options):
    """No pixel lands on a whole or half position, where a result may jump."""

    def tensors(batch, side, dtype):
        def planes(count, draw=torch.rand, side=side):
            return draw(batch, count, side, side)

        flow = (3 * planes(2) - 1.5).floor() + (2 * planes(2)).floor() / 2 + 0.25
        makers = {
            "input": lambda: planes(4, torch.randn, side + 2 * (name == "separable_conv")) / 2,
            "flow": lambda: flow + (planes(2) * 8).floor() / 32 - 0.125,
            "inv_depth": lambda: planes(1) + 0.5,
            "metric": lambda: planes(1) + 0.5,
            "filter": lambda: planes(16, torch.randn) / 2,
            "vertical": lambda: planes(3) + 0.25,
            "horizontal": lambda: planes(3) + 0.25,
        }
        return {key: makers[key]().to(dtype) for key in arguments}

    return Sample(
        name,
        label,
        tensors,
        arguments,
        getattr(interpolation_references, name),
        check,
        options,
        varying=dict.fromkeys(arguments, IMAGE),
        scatters=scatters,
        terms_per_pixel=terms,
    )


SAMPLES = [
    _row("flow_projection", "holes", check_projection, ("flow",)),
    _row(
        "depth_flow_projection", "filled", check_projection, ("flow", "inv_depth"), fill_holes=True
    ),
    _row(
        "min_depth_flow_projection",
        "holes",
        check_projection,
        ("flow", "inv_depth"),
        scatters=False,
    ),
    _row(
        "min_depth_flow_projection",
        "filled",
        check_projection,
        ("flow", "inv_depth"),
        fill_holes=True,
    ),
    _row("filter_interpolation", "4x4", check_filter, ("input", "flow", "filter"), terms=4 * 16),
    _row("flow_warp", "bilinear", check_warp, ("input", "flow")),
    _row(
        "separable_conv", "3x3", check_separable, ("input", "vertical", "horizontal"), terms=4 * 9
    ),
    _row("separable_conv_flow", "3x3", check_centroid, ("vertical", "horizontal"), scatters=False),
    _row("softsplat", "sum", check_splat, ("input", "flow")),
    _row("softsplat", "soft", check_splat, ("input", "flow", "metric"), mode="soft"),
]
