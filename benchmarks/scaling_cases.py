"""The families' workloads, each grown where a poor algorithm would show.

The CPU takes only the first case of each operator.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

import bench_anchors
import bench_correlation
import bench_encoding
import bench_nms
import bench_pooling
import bench_raft
import bench_rectify
import bench_syncbn
import bench_warping
import interpolation_workloads as interpolation
import timing
from boxes import detections, ssd300_anchors
from encoding_ops import functional
from formats import (
    BFLOAT_LAST,
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_LAST,
    Format,
    Shape,
    label,
)
from poolers import Pooling
from scaling import Call, Case, Growth
from timing import Function, Sample

FORMATS = (FLOAT_NCHW, BFLOAT_LAST)
PIXELS = "pixels"


def _more_pixels(
    operator: str,
    workload: str,
    shape: Shape,
    function: Function,
    draw: Callable[[Shape, str], Sample],
) -> Case:
    return Case(
        operator,
        workload,
        PIXELS,
        lambda growth, device: (function, draw(growth.of(shape), device)),
    )


def _deterministic(case: Case) -> Case:
    """For an operator that then takes other kernels on the GPU."""
    workload = f"{case.workload}, deterministic"
    return replace(case, workload=workload, setting=timing.deterministic_algorithms)


def _forward_only(*inputs: Tensor) -> Sample:
    return Sample(inputs, grad_output=torch.empty(0))


def syncbn_cases() -> Iterator[Case]:
    def in_place(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.syncbn_forward_(
            x.clone(), weight, bias, None, None, activation="leaky_relu"
        )

    alone = partial(bench_syncbn.ours, mean=None, var=None)
    in_group = partial(bench_syncbn.ours_in_group, mean=None, var=None)
    for form, shape in product(FORMATS, bench_syncbn.SHAPES):
        name, draw = f"{label(shape)}, {form.name}", partial(bench_syncbn.random_sample, form)
        yield _more_pixels("syncbn_forward", name, shape, alone, draw)
        case = _more_pixels("syncbn_forward", f"{name}, with a group", shape, in_group, draw)
        yield replace(case, setting=bench_syncbn.group_without_communication)
        if (form, shape) == (FLOAT_NCHW, bench_syncbn.SHAPES[1]):
            yield _more_pixels("syncbn_forward_", f"{name}, on a copy", shape, in_place, draw)
    for shape in bench_syncbn.SHAPES:
        function, draw = bench_syncbn.our_moments, bench_syncbn.moments_sample
        yield _more_pixels("moments", label(shape), shape, function, draw)


def encoding_cases() -> Iterator[Case]:
    def encode(workload: bench_encoding.Workload, growth: Growth, device: str) -> Call:
        sample = replace(workload, shape=growth.of(workload.shape)).sample(device)
        return getattr(functional, workload.operator), sample

    def rectify(
        layer: bench_rectify.Convolution, form: Format, growth: Growth, device: str
    ) -> Call:
        input_size, *settings = layer.arguments()
        arguments = [list(growth.of(tuple(input_size))), *settings]
        sample = replace(layer, output_shape=growth.of(layer.output_shape)).sample(form, device)
        return lambda output: functional.rectify(output, *arguments), sample

    planar, rows = (FLOAT_NCHW, BFLOAT_NCHW), (FLOAT_LAST, BFLOAT_LAST)
    workloads = [
        bench_encoding.Workload(operator, form, shape)
        for operator, forms in {"encode": planar, "scaled_l2": rows, "aggregate": rows}.items()
        for form, shape in product(forms, bench_encoding.SHAPES)
    ]
    for workload in [*workloads, replace(workloads[0], codewords=64)]:
        name = f"{label(workload.shape)}, {workload.form.name}, {workload.codewords} codewords"
        yield Case(workload.operator, name, PIXELS, partial(encode, workload))
    for form, layer in product(bench_rectify.FORMATS, bench_rectify.CONVOLUTIONS):
        yield Case("rectify", layer.label(form), PIXELS, partial(rectify, layer, form))


def correlation_cases() -> Iterator[Case]:
    def draw_of(
        workload: bench_correlation.Workload | bench_raft.Workload, form: Format
    ) -> Callable[[Shape, str], Sample]:
        return lambda shape, device: replace(workload, shape=shape).sample(form, device)

    for form in FORMATS:
        for volume in bench_correlation.WORKLOADS:
            name, draw = f"{volume.name}, {form.name}", draw_of(volume, form)
            yield _more_pixels("correlation", name, volume.shape, volume.ours, draw)
            if volume == bench_correlation.FLOWNETC:
                yield _more_pixels(
                    "flownet_correlation", name, volume.shape, volume.as_flownet, draw
                )
        for lookup in bench_raft.WORKLOADS:
            name, draw = f"{lookup.name}, {form.name}", draw_of(lookup, form)
            yield _more_pixels("local_correlation", name, lookup.shape, bench_raft.ours, draw)

    def warp(shape: Shape, device: str) -> Sample:
        return bench_warping.warp_sample(shape, FLOAT_NCHW, device)

    def norm(shape: Shape, device: str) -> Sample:
        return bench_warping.norm_sample(shape, FLOAT_NCHW, device)

    for shape in bench_warping.RECORDED_RESAMPLE:
        case = _more_pixels("resample2d", label(shape), shape, functional.resample2d, warp)
        yield from (case, _deterministic(case))
    for shape in bench_warping.RECORDED_NORM:
        yield _more_pixels("channelnorm", label(shape), shape, functional.channelnorm, norm)


def _pooling_cases() -> Iterator[Case]:
    def more_rois(workload: Pooling, form: Format, growth: Growth, device: str) -> Call:
        grown = replace(workload, count=growth.factor * workload.count)
        return grown.ours, grown.sample(form, grown.coordinates(device))

    def more_of_both(workload: Pooling, form: Format, growth: Growth, device: str) -> Call:
        """A search of every roi from every pixel would take a hundred times as long."""
        height, width = growth.of((workload.height, workload.width))
        return more_rois(replace(workload, height=height, width=width), form, growth, device)

    poolers = {
        "roi_align": [*bench_pooling.ALIGN, *bench_pooling.ALIGN_EXTREMES],
        "multiscale_roi_align": bench_pooling.MULTISCALE,
        "roi_pool": bench_pooling.POOL,
        "roi_sample": bench_pooling.SAMPLE,
        "roi_crop": bench_pooling.CROP,
    }
    ways = [
        (FLOAT_NCHW, "rois and pixels", more_of_both),
        (HALF_LAST, "rois and pixels", more_of_both),
        (FLOAT_NCHW, "rois", more_rois),
    ]
    for operator, workloads in poolers.items():
        for workload, (form, grown, call) in product(workloads, ways):
            name = f"{workload.name}, {form.name}"
            case = Case(operator, name, grown, partial(call, workload, form))
            yield case
            if operator == "roi_pool" and call is more_rois:  # a larger map takes that path anyway
                yield _deterministic(case)


def _box_cases() -> Iterator[Case]:
    def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None = None) -> Tensor:
        return functional.nms(boxes, scores, bench_nms.THRESHOLD, labels)

    def in_one_frame(count: int, with_labels: bool, growth: Growth, device: str) -> Call:
        boxes, scores, labels = detections(growth.factor * count, device)
        return nms, _forward_only(boxes, scores, *[labels] * with_labels)

    def scattered(count: int, growth: Growth, device: str) -> Call:
        return nms, _forward_only(*bench_nms.scattered(growth.factor * count, device))

    def proposals(workload: bench_nms.Proposals, growth: Growth, device: str) -> Call:
        inputs = replace(workload, count=growth.factor * workload.count).boxes_and_scores(device)
        mask = partial(functional.nms_mask, iou_threshold=bench_nms.PROPOSAL_THRESHOLD)
        return mask, _forward_only(*inputs)

    def matching(images: int, boxes: int, grown: str, growth: Growth, device: str) -> Call:
        factors = {"boxes": 1, "anchors": 1, grown: growth.factor}
        truth = bench_anchors.ground_truth(images, factors["boxes"] * boxes, device)
        anchors = ssd300_anchors(device).repeat(factors["anchors"], 1)
        match = partial(functional.match_anchors, iou_threshold=bench_anchors.THRESHOLD)
        return match, _forward_only(*truth, anchors)

    for with_labels, count in product((False, True), reversed(bench_nms.RECORDED)):
        name = bench_nms.nms_label(count, with_labels)
        yield Case("nms", name, "boxes", partial(in_one_frame, count, with_labels))
    for count in reversed(bench_nms.SCATTERED_COUNTS[:-1]):  # each is ten times the one before
        yield Case("nms", f"{count:,} scattered", "boxes and area", partial(scattered, count))
    for workload in bench_nms.PROPOSALS:
        yield Case("nms_mask", f"{workload.name} proposals", "boxes", partial(proposals, workload))
    for (images, boxes), grown in product(bench_anchors.RECORDED, ("boxes", "anchors")):
        name = f"{images} images × {boxes} boxes"
        yield Case("match_anchors", name, grown, partial(matching, images, boxes, grown))


def detection_cases() -> Iterator[Case]:
    yield from _pooling_cases()
    yield from _box_cases()


def interpolation_cases() -> Iterator[Case]:
    def cases(
        operator: str, make: Callable[..., interpolation.Workload], size: tuple[int, ...]
    ) -> Iterator[Case]:
        def call(growth: Growth, device: str) -> Call:
            grown = make(growth.of(size))
            return grown.ours, grown.sample(device)

        workload = make(size)
        case = Case(operator, workload.label.removeprefix(f"{operator}, "), PIXELS, call)
        yield case
        if workload.scatters:
            yield _deterministic(case)

    training, full_hd = interpolation.TRAINING, interpolation.FULL_HD
    for name in interpolation.PROJECTIONS:
        for frames, holes in [(full_hd, True), (full_hd, False), (training, False)]:
            make = partial(interpolation.projection, name, fill_holes=True, mostly_holes=holes)
            yield from cases(name, make, frames)
    # Ten 1080p frames of 196 channels would take 65 GB.
    for frames, channels in [(training, 3), (training, 196), (full_hd, 3)]:
        make = partial(interpolation.filtering, channels=channels)
        yield from cases("filter_interpolation", make, frames)
    for name, warp in {
        "flow_warp": interpolation.warping,
        "softsplat": interpolation.splatting,
    }.items():
        for frames, channels in interpolation.IMAGES:
            yield from cases(name, partial(warp, channels=channels), frames)
    for filters in interpolation.SEPARABLE:
        yield from cases("separable_conv", interpolation.convolution, filters)
    for filters in interpolation.SEPARABLE:
        yield from cases("separable_conv_flow", interpolation.centroids, filters)


CASES = {
    "syncbn": syncbn_cases,
    "encoding": encoding_cases,
    "correlation": correlation_cases,
    "detection": detection_cases,
    "interpolation": interpolation_cases,
}
