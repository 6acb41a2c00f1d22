"""Bad arguments to the detection family get an error that names them."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map_only


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def integers(*shape):
    return ones(*shape, dtype=torch.int64)


NAN, INF = torch.nan, torch.inf
MAP, COARSE_MAP = ones(2, 3, 6, 8), ones(2, 3, 3, 4)
REGIONS = {"rois": ones(7, 5), "pooled_height": 2, "pooled_width": 3}
ONE_MAP = {"input": MAP, "spatial_scale": 0.5, **REGIONS}
GOOD_CALLS = {
    "roi_align": ONE_MAP,
    "multiscale_roi_align": {
        "features": [MAP, COARSE_MAP],
        "spatial_scales": [0.5, 0.25],
        **REGIONS,
    },
    "roi_sample": ONE_MAP,
    "roi_pool": ONE_MAP,
    "roi_crop": {"input": MAP, "grid": ones(4, 3, 5, 2)},
    "nms": {"boxes": ones(6, 4), "scores": ones(6), "labels": integers(6), "iou_threshold": 0.5},
    "nms_mask": {
        "boxes": ones(2, 6, 4),
        "scores": ones(2, 6),
        "labels": integers(2, 6),
        "iou_threshold": 0.5,
    },
    "match_anchors": {
        "boxes": ones(6, 4),
        "labels": integers(6),
        "offsets": integers(3),
        "anchors": ones(9, 4),
    },
}

NOT_POSITIVE_AND_FINITE = [0.0, -0.5, NAN, INF]
WITHOUT_PIXELS = [ones(2, 3, 0, 8), ones(2, 3, 6, 0)]
BAD_REGIONS = {
    "rois": [ones(7, 4), ones(7, 6), ones(0, 4)],
    "pooled_height": [0, -1],
    "pooled_width": [0, -1],
}
BAD_FOR_ONE_MAP = {"input": WITHOUT_PIXELS, "spatial_scale": NOT_POSITIVE_AND_FINITE, **BAD_REGIONS}
BAD_SUPPRESSION = {"iou_threshold": [-0.5, NAN], "offset": [-1.0, NAN, INF]}
# Values that are refused when the other arguments are good.
BAD_VALUES = {
    "roi_align": BAD_FOR_ONE_MAP | {"sampling_ratio": [1025, 2**40]},
    "multiscale_roi_align": {
        **BAD_REGIONS,
        "spatial_scales": [
            [],
            [0.5],
            [0.5, 0.25, 0.125],
            [0.25, 0.5],
            [0.6, 0.3],
            [0.5, 0.25 + 1e-12],
            [-0.5, -0.25],
            [0.0, 0.0],
            [INF, INF],
            [NAN, 0.25],
        ],
        "sampling_ratio": [1025],
        "canonical_scale": [0.0, -224.0, NAN],
    },
    "roi_sample": BAD_FOR_ONE_MAP
    | {
        "input": [*WITHOUT_PIXELS, ones(2, 3, 1, 8), ones(2, 3, 6, 1)],
        "pooled_height": [1, 0],
        "pooled_width": [1, 0],
    },
    "roi_pool": BAD_FOR_ONE_MAP,
    "roi_crop": {
        "input": WITHOUT_PIXELS,
        "grid": [ones(4, 3, 5, 3), ones(4, 2, 3, 5), ones(3, 3, 5, 2), ones(1, 3, 5, 2)],
    },
    "nms": {
        "boxes": [ones(6, 5)],
        "scores": [ones(5), ones(1)],
        "labels": [integers(7)],
        **BAD_SUPPRESSION,
    },
    "nms_mask": {
        "boxes": [ones(2, 6, 5)],
        "scores": [ones(2, 5), ones(1, 6), ones(6, 2)],
        "labels": [integers(2, 7), integers(1, 6)],
        **BAD_SUPPRESSION,
    },
    "match_anchors": {
        "boxes": [ones(6, 5)],
        "labels": [integers(5)],
        "offsets": [integers(0)],
        "anchors": [ones(9, 3)],
        "iou_threshold": [-0.5, 1.5, NAN],
    },
}


def assert_refused(name, changes, device, blamed, got=""):
    """`blamed` is a pattern."""
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), GOOD_CALLS[name] | changes)
    with pytest.raises(
        RuntimeError, match=f"^{name}: expected {blamed} to be .+, got .*{re.escape(got)}"
    ):
        getattr(torch.ops.encoding, name)(**arguments)


def huge(*shape):
    return ones().expand(shape)


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, values in BAD_VALUES.items() for key in values]
)
def test_bad_value(device, name, key):
    for value in BAD_VALUES[name][key]:
        shown = (
            str(list(value.shape))
            if torch.is_tensor(value)
            else str(value)
            if isinstance(value, int)
            else ""
        )
        assert_refused(name, {key: value}, device, key + r"(\[\d\])?", shown)
    getattr(torch.ops.encoding, name)(
        **tree_map_only(torch.Tensor, lambda t: t.to(device), GOOD_CALLS[name])
    )


@pytest.mark.parametrize("name", GOOD_CALLS)
def test_bad_tensor(device, name):
    for key, good in GOOD_CALLS[name].items():
        if torch.is_tensor(good):
            for other_rank in (good[0], good[None]):
                assert_refused(name, {key: other_rank}, device, key, str(list(other_rank.shape)))
            for dtype in ("complex64", "bool", "int16"):
                assert_refused(name, {key: good.to(getattr(torch, dtype))}, device, key, dtype)


@pytest.mark.parametrize(
    "level",
    [ones(1, 3, 3, 4), ones(2, 4, 3, 4), ones(2, 3, 0, 4), ones(3, 3, 4), COARSE_MAP.half()],
    ids=["batch", "channels", "no_pixels", "rank", "dtype"],
)
def test_bad_level(device, level):
    assert_refused("multiscale_roi_align", {"features": [MAP, level]}, device, r"features\[1\]")


@pytest.mark.parametrize("levels", [0, 9])
def test_bad_number_of_levels(device, levels):
    changes = {"features": [MAP] * levels, "spatial_scales": [2.0**-i for i in range(levels)]}
    assert_refused("multiscale_roi_align", changes, device, "features", str(levels))


@pytest.mark.parametrize("scale", NOT_POSITIVE_AND_FINITE)
def test_bad_scale_of_a_single_level(device, scale):
    changes = {"features": [MAP], "spatial_scales": [scale]}
    assert_refused("multiscale_roi_align", changes, device, r"spatial_scales(\[0\])?")


def test_grids_without_images(device):
    assert_refused("roi_crop", {"input": ones(0, 3, 6, 8)}, device, "grid")


@pytest.mark.parametrize("name", ["roi_align", "multiscale_roi_align", "roi_sample", "roi_pool"])
def test_too_many_bins(name):
    for height, width in [(2**12, 2**12 + 1), (2**32, 2**32), (2, 2**62)]:
        assert_refused(name, {"pooled_height": height, "pooled_width": width}, "cpu", "pooled_.+")
    changes = {"rois": huge(2**21, 5), "pooled_height": 32, "pooled_width": 32}
    assert_refused(name, changes, "cpu", "rois")


@pytest.mark.parametrize("name", ["roi_align", "roi_sample", "roi_pool", "roi_crop"])
def test_too_many_pixels(name):
    assert_refused(name, {"input": huge(2, 3, 2**16, 2**15)}, "cpu", "input")


@pytest.mark.parametrize(("name", "shape"), [("nms", (2**31,)), ("nms_mask", (2**16, 2**15))])
def test_too_many_boxes(name, shape):
    assert_refused(
        name, {"boxes": huge(*shape, 4), "scores": huge(*shape), "labels": None}, "cpu", "boxes"
    )


@pytest.mark.parametrize("size", [(-1, 4, 4), (2, -(2**62), 4), (2**27, 2**15, 2**15)], ids=str)
def test_backward_checks_the_size_that_it_is_told(size):
    with pytest.raises(RuntimeError, match="roi_sample: expected input_size to be"):
        torch.ops.encoding._roi_sample_backward(ones(1, 3, 2, 2), ones(1, 5), size, False, 1.0)
