"""Random shapes, options, strides and dtypes against float64, with the families' own tolerances.

Those are relative to a result's largest value. A tiny result may cancel as a whole, so the data
of a plain sum is positive, or whole numbers. Problems and references stay on the CPU: their many
small kernels would cost a GPU far more time than ours, above all under compute-sanitizer.
"""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import box_cases
import correlation_cases
import detection_references
import encoding_cases
import encoding_references
import interpolation_cases
import roi_cases
import syncbn_cases
import syncbn_references
from calls import OPERATORS, OursOn
from strategies import (
    dtypes,
    images,
    pairs,
    seeds,
    sizes,
    some_of,
    spoilt,
    stridings,
    stridings_for,
)
from support import assert_rounded_from, compute_dtype, evaluate, positive, whole

pytestmark = pytest.mark.each_order

CHECKS = {}  # operator -> function(name, draw, dtype)

uncancelling = st.sampled_from([positive, whole])
motions = st.sampled_from(list(correlation_cases.MOTIONS))
shares_of_hostile_values = st.sampled_from([0, 0, 0.05])


def checks(*names):
    def register(function):
        CHECKS.update(dict.fromkeys(names, function))
        return function

    return register


def at_random_strides(draw, tensors):
    chosen = draw(stridings_for(list(tensors)), label="strides")
    return {key: None if t is None else chosen[key](t) for key, t in tensors.items()}


def channel_shapes(least_per_channel):
    shapes = st.tuples(sizes(9), sizes(70), st.lists(sizes(17), max_size=3))
    enough = shapes.map(lambda s: (max(s[0], -(-least_per_channel // math.prod(s[2]))), *s[1:]))
    return enough.map(lambda s: (s[0], s[1], *s[2]))


def with_strides(function, chosen):
    """`function`, with its tensors moved to other strides inside the autograd graph."""

    def call(**arguments):
        moved = {key: chosen[key](t) for key, t in arguments.items() if torch.is_tensor(t)}
        result = function(**arguments | moved)
        for key in moved.keys() & {"running_mean", "running_var"}:
            arguments[key].copy_(moved[key])
        return result

    return call


@checks("syncbn_forward", "syncbn_forward_")
def check_syncbn(name, draw, dtype):
    in_place = name.endswith("_")
    # The variance of a few values can be next to nothing, and then amplifies every rounding.
    shape = draw(channel_shapes(least_per_channel=32), label="shape")
    residual = not in_place and draw(st.booleans(), label="residual")
    arguments = syncbn_cases.random_arguments(shape, dtype, "cpu", residual=residual)
    arguments["running_mean"] += 8  # so that its update does not cancel
    activations = ["none", "leaky_relu"] + ([] if in_place else ["relu", "elu", "silu"])
    choices = {
        "training": st.booleans(),
        "momentum": st.sampled_from([0.1, 0.0, 0.25]),
        "eps": st.sampled_from([1e-5, 0.0, 0.5]),
        "activation": st.sampled_from(activations),
        "slope": st.sampled_from([0.5, 2.0] + ([] if in_place else [None, 0.0, -0.5])),
        "unbiased": st.booleans(),
    }
    options = draw(st.fixed_dictionaries(choices), label="options")
    optional = [["weight"], ["bias"], ["running_mean", "running_var"] * options["training"]]
    for keys in draw(st.lists(st.sampled_from(optional), max_size=2), label="absent"):
        arguments |= dict.fromkeys(keys)
    if not options["training"]:
        arguments["running_mean"] -= 8

    chosen = draw(stridings_for(list(arguments)), label="strides")
    function = with_strides(getattr(torch.ops.encoding, name), chosen)
    grad_output = syncbn_cases.safe_gradient(arguments, **options)
    run = partial(syncbn_cases.run, arguments=arguments, grad_output=grad_output, **options)
    got, exact = run(function), run(syncbn_references.syncbn_forward, dtype=torch.float64)
    # These gradients come from the rounded output, so they carry its error.
    if in_place or (residual and options["activation"] == "elu"):
        for key in got.keys() & {"input", "weight", "bias", "residual"}:
            error, wanted = got.pop(key) - exact[key], exact.pop(key)
            terms = max(wanted.norm(), grad_output.double().norm())
            assert error.norm() < 8 * torch.finfo(dtype).eps * terms, key
    syncbn_cases.assert_matches(got, exact)


@checks("moments")
def check_moments(name, draw, dtype):
    x = positive(draw(channel_shapes(least_per_channel=1), label="shape"), dtype=dtype)
    incoming = positive((2, x.shape[1]), dtype=compute_dtype(dtype))

    def results(function, input):
        stacked = torch.stack(function(input.requires_grad_()))
        return stacked.detach(), *torch.autograd.grad(stacked, input, incoming.to(stacked))

    exact = results(syncbn_references.moments, x.double().clone())
    got = results(torch.ops.encoding.moments, draw(stridings, label="strides")(x))
    for ours, expected in zip(got, exact, strict=True):
        assert_rounded_from(ours, expected)


@checks(*encoding_cases.ARGUMENTS)
def check_encoding(name, draw, dtype):
    features = sizes(40) | sizes(520)
    size = draw(
        st.builds(encoding_cases.Size, sizes(4), sizes(70), features, sizes(40)), label="size"
    )
    precisions = [key for key, (of_x, _) in encoding_cases.PRECISIONS.items() if of_x == dtype]
    precision = draw(st.sampled_from(precisions), label="precision")
    arguments = encoding_cases.random_arguments(name, size, "cpu", precision)
    problem = encoding_cases.Problem(name, arguments)
    strided = at_random_strides(draw, arguments | {"grad_output": problem.grad_output})
    grad_output = strided.pop("grad_output")
    problem.check(strided, grad_output, draw(some_of(arguments), label="wanted"))


def window_settings(draw):
    """Of a convolution, with the sides that its input needs at least."""
    choices = {
        "kernel_size": pairs(1, 4),
        "stride": pairs(1, 3),
        "padding": pairs(0, 4),
        "dilation": pairs(1, 3),
    }
    settings = draw(st.fixed_dictionaries(choices), label="window")
    axes = zip(*(settings[key] for key in choices), strict=True)
    return settings, [d * (k - 1) + 1 - 2 * p for k, _, p, d in axes]


def at_least(shape, sides):
    return (*shape[:2], *map(max, shape[2:], sides))


@checks("rectify")
def check_rectify(name, draw, dtype):
    settings, least = window_settings(draw)
    *planes, height, width = at_least(draw(images(), label="shape"), least)
    axes = zip((height, width), least, settings["stride"], strict=True)
    shape = (*planes[draw(st.integers(0, 1)) :], *((size - n) // s + 1 for size, n, s in axes))
    settings |= {"input_size": (height, width), "average": draw(st.booleans(), label="average")}
    tensors = {key: torch.randn(shape, dtype=dtype) for key in ("output", "grad")}
    output, grad_output = at_random_strides(draw, tensors).values()

    def results(function, dtype=None):
        bound = partial(function, **settings)
        return evaluate(lambda x: bound(x), {"x": output}, grad_output, dtype=dtype)

    exact = results(encoding_references.rectify, torch.float64)
    for key, got in results(torch.ops.encoding.rectify).items():
        assert_rounded_from(got, exact[key])


def check_maps(draw, problem):
    """For the problems of the correlation and interpolation families."""
    # Which memory format arbitrary strides stand for is torch's guess, and no promise of ours.
    problem.check_format = lambda output, first: None
    tensors = problem.tensors | {"grad_output": problem.grad_output}
    problem.check(at_random_strides(draw, tensors), draw(some_of(problem.tensors), label="wanted"))


@checks("correlation")
def check_correlation(name, draw, dtype):
    plain = draw(st.booleans(), label="plain")
    settings, least = ({}, (1, 1)) if plain else window_settings(draw)
    settings["patch_size"] = draw(pairs(1, 7), label="patch_size")
    settings["dilation_patch"] = draw(pairs(1, 3), label="dilation_patch")
    shape = at_least(draw(images(channels=70, side=26), label="shape"), least)
    make = correlation_cases.correlation_problem
    check_maps(draw, make(shape, "cpu", dtype, draw(uncancelling), **settings))


@checks("flownet_correlation")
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


@checks("local_correlation")
def check_local_correlation(name, draw, dtype):
    shape = draw(images(channels=70, side=20), label="shape")
    choices = {"motion": motions, "frame2": st.none() | pairs(1, 30), "radius": st.integers(0, 5)}
    options = draw(st.fixed_dictionaries(choices), label="options")
    problem = correlation_cases.local_problem(shape, "cpu", dtype, whole, **options)
    move_some_far_away(draw, problem.tensors["coords"])
    check_maps(draw, problem)


@checks("resample2d")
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


@checks("channelnorm")
def check_channelnorm(name, draw, dtype):
    shape, degree = (
        draw(images(channels=70), label="shape"),
        draw(st.integers(1, 4), label="norm_deg"),
    )
    check_maps(draw, correlation_cases.norm_problem(shape, "cpu", dtype, norm_deg=degree))


POOLER_OPTIONS = {
    "roi_align": {"sampling_ratio": st.integers(-1, 5), "aligned": st.booleans()},
    "multiscale_roi_align": {
        "sampling_ratio": st.integers(-1, 3),
        "aligned": st.booleans(),
        "levels": st.integers(1, 5),
        "finest": st.integers(0, 3),
    },
}


@checks("roi_align", "multiscale_roi_align", "roi_sample", "roi_pool", "roi_crop")
def check_pooler(name, draw, dtype):
    least = 2 if name == "roi_sample" else 1
    choices = {
        "shape": images(channels=70, least_side=least),
        "count": sizes(40),
        "bins": pairs(least, 8),
        "placement": st.sampled_from(["anywhere", "anywhere", "one_spot"]),
    }
    options = draw(st.fixed_dictionaries(choices | POOLER_OPTIONS.get(name, {})), label="options")
    # A sum of whole numbers is exact however many regions meet in a pixel.
    problem = roi_cases.POOLERS[name]("cpu", dtype, draw=whole, **options)
    voiding = [math.nan, math.inf, -math.inf, 1e30, -1e30]
    problem.regions = spoilt(problem.regions, draw(shares_of_hostile_values, label="void"), voiding)
    chosen = draw(stridings_for([*problem.tensors, "grad_output"]), label="strides")
    problem.check(chosen, draw(some_of(problem.differentiable), label="wanted"))


def random_boxes(draw, shape, dtype):
    make = draw(st.sampled_from([box_cases.whole_boxes, box_cases.clustered]), label="boxes")
    return spoilt(make(*shape).to(dtype), draw(shares_of_hostile_values, label="hostile"))


def check_exactly(name, draw, tensors, options):
    expected = getattr(detection_references, name)(**tensors, **options)
    strided = at_random_strides(draw, tensors)
    with torch.inference_mode():  # or a dispatch mode would get nms as compilers do, decomposed
        got = getattr(torch.ops.encoding, name)(**strided, **options)
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


index_dtypes = st.sampled_from([torch.int64, torch.int32])
thresholds = st.sampled_from([0.5, 0.0, 0.25, 0.7, 1.0])


@checks("nms", "nms_mask")
def check_suppression(name, draw, dtype):
    count = draw(sizes(70) | sizes(1100), label="count")
    shape = (count,) if name == "nms" else (draw(sizes(3), label="batch"), count)
    scores = torch.randn(shape).to(draw(dtypes, label="dtype of scores"))
    labels = torch.randint(3, shape, dtype=draw(index_dtypes))
    tensors = {
        "boxes": random_boxes(draw, shape, dtype),
        "scores": spoilt(scores, draw(shares_of_hostile_values, label="hostile scores")),
        "labels": spoilt(labels, 0.1) if draw(st.booleans(), label="has labels") else None,
    }
    choices = {"iou_threshold": thresholds, "offset": st.sampled_from([0.0, 1.0])}
    if name == "nms_mask":
        choices |= {"xywh": st.booleans(), "score_threshold": st.none() | thresholds}
    check_exactly(name, draw, tensors, draw(st.fixed_dictionaries(choices), label="options"))


@checks("match_anchors")
def check_match_anchors(name, draw, dtype):
    counts = draw(st.lists(st.integers(0, 40), min_size=1, max_size=4), label="boxes per image")
    offsets = torch.tensor([0, *counts]).cumsum(0).to(draw(index_dtypes))
    tensors = {
        "boxes": random_boxes(draw, [sum(counts)], dtype),
        "labels": spoilt(torch.randint(1, 9, [sum(counts)], dtype=draw(index_dtypes)), 0.1),
        "offsets": spoilt(offsets, draw(st.sampled_from([0, 0, 0.3]), label="hostile offsets")),
        "anchors": random_boxes(draw, [draw(sizes(600), label="anchors")], dtype),
    }
    check_exactly(name, draw, tensors, {"iou_threshold": draw(thresholds, label="threshold")})


flow_motions = st.just("eighths") | motions
INTERPOLATIONS = {
    **{
        name: (make, {"motion": flow_motions, "fill_holes": st.booleans()})
        for name, make in interpolation_cases.UNFILLED.items()
    },
    "filter_interpolation": (
        interpolation_cases.filter_problem,
        {"motion": flow_motions, "size": st.integers(1, 6), "draw": st.just(whole)},
    ),
    "flow_warp": (
        interpolation_cases.warp_problem,
        {"motion": flow_motions, "draw": st.just(whole)},
    ),
    "softsplat": (
        interpolation_cases.splat_problem,
        {"motion": flow_motions, "mode": st.sampled_from(interpolation_cases.MODES)},
    ),
    "separable_conv": (
        interpolation_cases.separable_problem,
        {"size": sizes(17), "draw": uncancelling},
    ),
    "separable_conv_flow": (
        interpolation_cases.centroid_problem,
        {"size": sizes(55), "draw": uncancelling},
    ),
}


@checks(*INTERPOLATIONS)
def check_interpolation(name, draw, dtype):
    make, choices = INTERPOLATIONS[name]
    shape = draw(images(channels=20), label="shape")
    problem = make(shape, "cpu", dtype, **draw(st.fixed_dictionaries(choices), label="options"))
    if (flow := problem.tensors.get("flow")) is not None:
        flow.copy_(
            spoilt(flow, draw(shares_of_hostile_values, label="wild"), interpolation_cases.WILD)
        )
    check_maps(draw, problem)


def test_every_public_operator_has_a_check():
    assert CHECKS.keys() == {name for name in OPERATORS if not name.startswith("_")}


@pytest.mark.parametrize("name", CHECKS)
@given(data=st.data(), seed=seeds, dtype=dtypes)
def test_matches_reference(device, name, data, seed, dtype):
    torch.manual_seed(seed)
    with nullcontext() if device == "cpu" else OursOn(device):
        CHECKS[name](name, data.draw, dtype)
