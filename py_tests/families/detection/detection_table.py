"""The detection family's rows of the operator table, and the random problems that they name."""

import math

import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import detection_references
from box_cases import clustered, whole_boxes
from random_problems import at_random_strides, shares_of_hostile_values
from roi_cases import POOLERS, aligned_sides, as_rois, lattice_sides, off_the_pixels, random_extents
from samples import IMAGE, Sample, image
from strategies import dtypes, images, pairs, sizes, some_of, spoilt, stridings_for
from support import compute_dtype, whole

BINS = (2, 3)
LEVELS = ("features[0]", "features[1]")
POOLER_OPTIONS = {
    "roi_align": {"sampling_ratio": st.integers(-1, 5), "aligned": st.booleans()},
    "multiscale_roi_align": {
        "sampling_ratio": st.integers(-1, 3),
        "aligned": st.booleans(),
        "levels": st.integers(1, 5),
        "finest": st.integers(0, 3),
    },
}

index_dtypes = st.sampled_from([torch.int64, torch.int32])
thresholds = st.sampled_from([0.5, 0.0, 0.25, 0.7, 1.0])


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
    problem = POOLERS[name]("cpu", dtype, draw=whole, **options)
    voiding = [math.nan, math.inf, -math.inf, 1e30, -1e30]
    problem.regions = spoilt(problem.regions, draw(shares_of_hostile_values, label="void"), voiding)
    chosen = draw(stridings_for([*problem.tensors, "grad_output"]), label="strides")
    problem.check(chosen, draw(some_of(problem.differentiable), label="wanted"))


def _pooled_map(batch, side, dtype, level=0):
    """Its side is not 5, or the compiler would tie it to the length of a roi."""
    return image(batch, side + 4 - 2 * level, dtype)


def _in_torchvisions_form(rois, pooled_height, pooled_width, **others):
    return {"boxes": rois, "output_size": (pooled_height, pooled_width), **others}


def _pooler(name, label, options, maps=("input",), **traits):
    """Every position is exact in float32, also at half the scale."""

    def tensors(batch, side, dtype):
        starts, sides = random_extents(batch * side, (side + 4, side + 4))
        sides = sides + 1  # at least a pixel of the second level
        sides = (
            lattice_sides(sides, BINS) if name == "roi_sample" else aligned_sides(sides, BINS, 2)
        )
        levels = {key: _pooled_map(batch, side, dtype, level) for level, key in enumerate(maps)}
        return levels | {"rois": as_rois(batch, starts, sides, 0.5).to(compute_dtype(dtype))}

    return Sample(
        name,
        label,
        tensors,
        maps,
        getattr(detection_references, name),
        check_pooler,
        {"pooled_height": BINS[0], "pooled_width": BINS[1]} | options,
        varying=dict.fromkeys(maps, IMAGE) | {"rois": (0,)},
        needs_pixels=True,
        saves="rois",
        function_arguments=_in_torchvisions_form,
        **traits,
    )


def _crops(batch, side, dtype):
    grid = off_the_pixels(2.4 * torch.rand(batch * side, 3, 4, 2) - 1.2)
    return {"input": _pooled_map(batch, side, dtype), "grid": grid.to(compute_dtype(dtype))}


def random_boxes(draw, shape, dtype):
    make = draw(st.sampled_from([whole_boxes, clustered]), label="boxes")
    return spoilt(make(*shape).to(dtype), draw(shares_of_hostile_values, label="hostile"))


def check_exactly(name, draw, tensors, options):
    expected = getattr(detection_references, name)(**tensors, **options)
    strided = at_random_strides(draw, tensors)
    with torch.inference_mode():  # or a dispatch mode would get nms as compilers do, decomposed
        got = getattr(torch.ops.encoding, name)(**strided, **options)
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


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


def _suppression(name, label, shape, options, **traits):
    """`shape` maps batch and side to that of the scores."""

    def tensors(batch, side, dtype):
        sizes = shape(batch, side)
        return {
            "boxes": whole_boxes(*sizes, span=side + 1).to(dtype),
            "scores": torch.rand(sizes).to(dtype),
            "labels": torch.randint(2, sizes),
        }

    varying = dict.fromkeys(["boxes", "scores", "labels"], tuple(range(len(shape(1, 1)))))
    reference = getattr(detection_references, name)
    return Sample(
        name, label, tensors, (), reference, check_suppression, options, varying=varying, **traits
    )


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


def _ground_truth(batch, side, dtype):
    return {
        "boxes": whole_boxes(3 * batch, span=side + 1).to(dtype),
        "labels": torch.randint(1, 9, (3 * batch,)),
        "offsets": 3 * torch.arange(batch + 1),
        "anchors": whole_boxes(side * side, span=side + 1).to(dtype),
    }


SAMPLES = [
    _pooler("roi_align", "aligned", {"spatial_scale": 0.5, "sampling_ratio": 2, "aligned": True}),
    _pooler(
        "multiscale_roi_align",
        "two_levels",
        {"spatial_scales": [0.5, 0.25], "sampling_ratio": 2, "canonical_scale": 36.0},
        LEVELS,
        lists={"features": LEVELS},
    ),
    _pooler("roi_sample", "lattice", {"spatial_scale": 0.5}),
    _pooler("roi_pool", "bins", {"spatial_scale": 0.5}, function_outputs=1, scatters=True),
    Sample(
        "roi_crop",
        "irregular",
        _crops,
        ("input", "grid"),
        detection_references.roi_crop,
        check_pooler,
        varying={"input": IMAGE, "grid": (0,)},
        needs_pixels=True,
    ),
    _suppression(
        "nms",
        "labels",
        lambda batch, side: (2 * batch * side,),
        {"iou_threshold": 0.25},
        data_dependent=True,
    ),
    _suppression(
        "nms_mask",
        "padded",
        lambda batch, side: (batch, 4 * side),
        {"iou_threshold": 0.25, "offset": 1.0, "score_threshold": 0.125},
    ),
    Sample(
        "match_anchors",
        "whole_boxes",
        _ground_truth,
        (),
        detection_references.match_anchors,
        check_match_anchors,
        varying=dict.fromkeys(["anchors", "boxes", "labels", "offsets"], (0,)),
        exports_to_onnx=False,
    ),
]
