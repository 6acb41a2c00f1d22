"""The detection family in plain tensor operations, on the CPU.

The poolers are differentiable, and exact when given float64. Decisions between boxes depend on each
rounding, so those references compute in the operators' own compute type.
"""

import math
from functools import wraps

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support import compute_dtype

FURTHEST = 2**20  # of the coordinates that count, in pixels of a map


def _on_the_cpu(reference):
    @wraps(reference)
    def call(*arguments, **keywords):
        device = next(filter(torch.is_tensor, tree_leaves((arguments, keywords)))).device
        arguments, keywords = tree_map_only(torch.Tensor, torch.Tensor.cpu, (arguments, keywords))
        results = reference(*arguments, **keywords)
        return tree_map_only(torch.Tensor, lambda result: result.to(device), results)

    return call


def _regions(rois, spatial_scale, batch):
    """The image (-1 if the roi is void), and the scaled (x1, y1, x2, y2)."""
    corners = rois[:, 1:] * rois.new_tensor(spatial_scale)
    real = (rois[:, 0] >= 0) & (rois[:, 0] < batch) & (corners.abs() <= FURTHEST).all(1)
    return rois[:, 0].where(real, -1).long(), corners.where(real[:, None], 0).unbind(1)


def _weighted(input, images, row_weights, column_weights):
    """From weights (R, Ph, H) and (R, Pw, W) to (R, C, Ph, Pw)."""
    shape = (len(images), input.shape[1], row_weights.shape[1], column_weights.shape[1])
    output = input.new_zeros(shape)
    for index, image in enumerate(input):
        own = images == index
        output[own] = torch.einsum(
            "rip,cpq,rjq->rcij", row_weights[own], image, column_weights[own]
        )
    return output


def _align_weights(start, end, size, bins, sampling_ratio, aligned):
    origin = start - 0.5 if aligned else start
    bin_size = (end - start if aligned else (end - start).clamp(min=1)) / bins
    counts = bin_size.ceil().long().clamp(min=0)
    if sampling_ratio > 0:
        counts.fill_(sampling_ratio)

    # One row for each sample of a bin of each roi, and one column for each bin.
    roi = torch.repeat_interleave(counts)[:, None]
    sample = torch.arange(len(roi))[:, None] - (counts.cumsum(0) - counts)[roi]
    steps = torch.arange(bins) + (sample.to(start.dtype) + 0.5) / counts[roi]
    positions = origin[roi] + steps * bin_size[roi]

    row, column = ((positions >= -1) & (positions <= size)).nonzero(as_tuple=True)
    distances = positions[row, column].clamp(0, size - 1)[:, None] - torch.arange(size)
    weights = start.new_zeros(len(start) * bins, size)
    weights.index_add_(0, roi[row, 0] * bins + column, (1 - distances.abs()).clamp(min=0))
    return weights.view(len(start), bins, size) / counts.clamp(min=1)[:, None, None]


@_on_the_cpu
def roi_align(
    input, rois, spatial_scale, pooled_height, pooled_width, sampling_ratio=-1, aligned=False
):
    images, (x1, y1, x2, y2) = _regions(rois, spatial_scale, len(input))
    rows = _align_weights(y1, y2, input.shape[2], pooled_height, sampling_ratio, aligned)
    columns = _align_weights(x1, x2, input.shape[3], pooled_width, sampling_ratio, aligned)
    return _weighted(input, images, rows, columns)


def pyramid_levels(rois, spatial_scales, canonical_scale=224.0, canonical_level=4):
    """The index of each roi's map, or NaN if its area is negative or NaN."""
    if len(spatial_scales) == 1:
        return rois.new_zeros(len(rois))
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    level = (canonical_level + (area.sqrt() / canonical_scale).log2() + 1e-6).floor()
    return (level + math.log2(spatial_scales[0])).clamp(0, len(spatial_scales) - 1)


@_on_the_cpu
def multiscale_roi_align(
    features,
    rois,
    spatial_scales,
    pooled_height,
    pooled_width,
    sampling_ratio=-1,
    aligned=False,
    canonical_scale=224.0,
    canonical_level=4,
):
    levels = pyramid_levels(rois, spatial_scales, canonical_scale, canonical_level)
    output = features[0].new_zeros(len(rois), features[0].shape[1], pooled_height, pooled_width)
    for level, (input, scale) in enumerate(zip(features, spatial_scales, strict=True)):
        own = levels == level
        output[own] = roi_align(
            input, rois[own], scale, pooled_height, pooled_width, sampling_ratio, aligned
        )
    return output


def _lattice_weights(start, end, size, points):
    step = (end - start + 1).clamp(min=0) / (points - 1)
    positions = (start[:, None] + torch.arange(points) * step[:, None])[..., None]
    first = positions.floor().clamp(max=size - 2)
    fraction, pixels = positions - first, torch.arange(size)
    weights = (1 - fraction) * (pixels == first) + fraction * (pixels == first + 1)
    return weights * ((positions >= 0) & (positions < size))


@_on_the_cpu
def roi_sample(input, rois, spatial_scale, pooled_height, pooled_width):
    images, (x1, y1, x2, y2) = _regions(rois, spatial_scale, len(input))
    rows = _lattice_weights(y1, y2, input.shape[2], pooled_height)
    columns = _lattice_weights(x1, x2, input.shape[3], pooled_width)
    return _weighted(input, images, rows, columns)


def _pool_bins(start, end, size, bins):
    """The first pixel of each bin and the one after its last, (R, bins), from float32."""
    first, last = ((t.double().abs() + 0.5).floor().copysign(t).float() for t in (start, end))
    bin_size = ((last - first + 1).clamp(min=1).double() / bins).float()
    edges = torch.arange(bins + 1) * bin_size[:, None]
    ends = edges[:, :-1].floor(), edges[:, 1:].ceil()
    return [(first[:, None] + edge).clamp(0, size).long() for edge in ends]


@_on_the_cpu
def roi_pool(input, rois, spatial_scale, pooled_height, pooled_width):
    batch, channels, height, width = input.shape
    images, (x1, y1, x2, y2) = _regions(rois.float(), spatial_scale, batch)
    top, bottom = (t[:, :, None, None] for t in _pool_bins(y1, y2, height, pooled_height))
    left, right = (t[:, None, :, None] for t in _pool_bins(x1, x2, width, pooled_width))
    images = images[:, None, None, None]
    filled = (images >= 0) & (top < bottom) & (left < right)

    pixels = input.flatten(2).mT  # (B, H * W, C)
    maxima = input.new_zeros(len(rois), pooled_height, pooled_width, channels)
    maxima.masked_fill_(filled, torch.finfo(input.dtype).min)
    argmax = torch.full(maxima.shape, -1)
    for down in range(max((bottom - top).flatten().tolist(), default=0)):
        for across in range(max((right - left).flatten().tolist(), default=0)):
            inside = filled & (top + down < bottom) & (left + across < right)
            index = ((top + down) * width + left + across) * inside
            values = pixels.detach()[images[..., 0], index[..., 0]]
            greater = inside & (values > maxima)
            maxima, argmax = values.where(greater, maxima), index.where(greater, argmax)
    output = pixels[images, argmax, torch.arange(channels)].where(argmax >= 0, maxima)
    return output.permute(0, 3, 1, 2), argmax.permute(0, 3, 1, 2).int()


@_on_the_cpu
def roi_crop(input, grid):
    batch, _, height, width = input.shape
    images = (torch.arange(len(grid)) // (len(grid) // batch))[:, None, None]
    points = (grid + 1) * grid.new_tensor([height - 1, width - 1]) / 2
    real = (points.abs() <= FURTHEST).all(-1, keepdim=True)
    y, x = points.where(real, -2).split(1, -1)

    def pixel(down, across):
        row, column = y.floor().long() + down, x.floor().long() + across
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        values = input[images, :, (row * inside)[..., 0], (column * inside)[..., 0]]
        return values.where(inside, 0)

    fy, fx = y - y.floor(), x - x.floor()
    upper, lower = ((1 - fx) * pixel(down, 0) + fx * pixel(down, 1) for down in (0, 1))
    return ((1 - fy) * upper + fy * lower).permute(0, 3, 1, 2)


def _array(tensor, dtype):
    return tensor.detach().to(dtype).numpy()


@np.errstate(all="ignore")
def _iou(first, second, offset=0.0):
    """Of arrays whose first axis is (x1, y1, x2, y2). NumPy rounds each operation on its own."""
    extra = first.dtype.type(offset)
    areas = [((x2 - x1) + extra) * ((y2 - y1) + extra) for x1, y1, x2, y2 in (first, second)]
    sides = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])) + extra
    width, height = np.maximum(sides, 0)
    return width * height / ((areas[0] + areas[1]) - width * height)


@_on_the_cpu
def nms_mask(
    boxes, scores, iou_threshold, labels=None, offset=0.0, xywh=False, score_threshold=None
):
    boxes = _array(boxes, compute_dtype(boxes.dtype))
    scores = _array(scores, compute_dtype(scores.dtype))
    labels = np.zeros(scores.shape) if labels is None else labels.numpy()
    if xywh:
        boxes = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], -1)
    order = np.lexsort((-scores, ~np.isnan(scores)))
    mask = np.zeros(scores.shape, bool)
    for image, ranked in enumerate(order):
        corners, classes = boxes[image, ranked].T, labels[image, ranked]
        waiting = np.arange(len(ranked))
        if score_threshold is not None:
            waiting = waiting[scores[image, ranked] > scores.dtype.type(score_threshold)]
        while len(waiting):
            best, waiting = waiting[:1], waiting[1:]
            mask[image, best] = True
            iou = _iou(corners[:, best], corners.take(waiting, 1), offset)
            overlapping = iou > boxes.dtype.type(iou_threshold)
            waiting = waiting[~(overlapping & (classes[waiting] == classes[best]))]
    return torch.from_numpy(mask), torch.from_numpy(order)


@_on_the_cpu
def nms(boxes, scores, iou_threshold, labels=None, offset=0.0):
    labels = None if labels is None else labels[None]
    mask, order = nms_mask(boxes[None], scores[None], iou_threshold, labels, offset)
    return order[mask]


@_on_the_cpu
def match_anchors(boxes, labels, offsets, anchors, iou_threshold=0.5):
    truth, priors = (_array(t, compute_dtype(anchors.dtype)) for t in (boxes, anchors))
    bounds = offsets.long().clamp(0, len(boxes)).tolist()
    corners = np.tile(priors, (len(bounds) - 1, 1, 1))
    target_labels = np.zeros(corners.shape[:2], np.int64)
    for image in range(len(corners)):
        rows = np.arange(bounds[image], bounds[image + 1])
        rows = rows[np.isfinite(truth[rows]).all(1)]
        if len(rows) == 0 or len(priors) == 0:
            continue
        iou = _iou(truth[rows].T[:, :, None], priors.T[:, None])
        iou[np.isnan(iou)] = 0
        matches = np.where(iou.max(0) > iou.dtype.type(iou_threshold), rows[iou.argmax(0)], -1)
        for row, anchor in zip(rows, iou.argmax(1), strict=True):
            matches[anchor] = row
        matched = matches >= 0
        corners[image, matched] = truth[matches[matched]]
        target_labels[image, matched] = labels.numpy()[matches[matched]]
    start, end = torch.from_numpy(corners).split(2, -1)
    target_boxes = torch.cat([(start + end) / 2, end - start], -1)
    return target_boxes.to(anchors.dtype), torch.from_numpy(target_labels)
