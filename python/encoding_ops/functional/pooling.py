"""Features of regions of interest."""

import torch
from torch import Tensor

from encoding_ops.functional._pairs import Pair, height_and_width

Boxes = Tensor | list[Tensor]


class BoxShapeError(AssertionError, ValueError, RuntimeError):
    """torchvision asserts the shape of boxes, and our operators raise RuntimeError for it."""


def _check_boxes_of_images(caller: str, boxes: list[Tensor], input: Tensor) -> None:
    if len(boxes) > input.size(0):
        raise ValueError(
            f"{caller}: expected boxes to be a list of at most {input.size(0)} tensors, one for "
            f"each image, got {len(boxes)}"
        )
    for image, corners in enumerate(boxes):
        if corners.dim() != 2 or corners.size(1) != 4:
            raise BoxShapeError(
                f"{caller}: expected boxes[{image}] to be of shape [n, 4], got "
                f"{list(corners.shape)}"
            )
        if not corners.is_floating_point():
            raise ValueError(
                f"{caller}: expected boxes[{image}] to be floating-point, got {corners.dtype}"
            )
        if corners.device != input.device:
            raise ValueError(
                f"{caller}: expected boxes[{image}] to be on device {input.device}, got "
                f"{corners.device}"
            )


def _as_rois(caller: str, boxes: Boxes, input: Tensor) -> Tensor:
    if isinstance(boxes, Tensor):
        if boxes.dim() != 2 or boxes.size(1) != 5:
            raise BoxShapeError(
                f"{caller}: expected boxes to be of shape [R, 5], got {list(boxes.shape)}"
            )
        return boxes
    _check_boxes_of_images(caller, boxes, input)
    if len(boxes) == 0:
        return input.new_empty([0, 5], dtype=torch.float32)
    # At least float32, because bfloat16 cannot count beyond 256 images.
    wide = torch.float32
    for corners in boxes:
        if corners.dtype == torch.float64:
            wide = torch.float64
    images = torch.arange(len(boxes), dtype=wide, device=input.device)
    column = torch.cat([images[i].expand(corners.size(0), 1) for i, corners in enumerate(boxes)])
    return torch.cat([column, torch.cat([corners.to(wide) for corners in boxes])], 1)


torch.fx.wrap("_as_rois")


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """The mean of bilinear samples in each bin of each box, as in ``torchvision.ops.roi_align``.

    See docs/detection.md#roi_align.

    Args:
        input: (B, C, H, W).
        boxes: A tensor (R, 5) of rows (image, x1, y1, x2, y2), or a list with a tensor (n, 4) for
            each image. They are in the pixels of the image, may have any floating dtype, and get no
            gradient. A row whose image does not exist, or whose corner is not finite, gives zeros,
            so pad with image -1.
        output_size: The number of bins, as one integer or (height, width).
        spatial_scale: Pixels of ``input`` per pixel of the image.
        sampling_ratio: Samples per bin along each axis. If it is not positive, the bin's size
            rounded up is used.
        aligned: Shift the boxes by half a pixel, and let them be smaller than one pixel.

    Returns:
        (R, C, height, width), with the dtype and memory format of ``input``.
    """
    height, width = height_and_width("roi_align", output_size)
    rois = _as_rois("roi_align", boxes, input)
    pooled: Tensor = torch.ops.encoding.roi_align(
        input, rois, spatial_scale, height, width, sampling_ratio, aligned
    )
    return pooled


def multiscale_roi_align(
    features: list[Tensor],
    boxes: Boxes,
    output_size: Pair,
    spatial_scales: list[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:
    """:func:`roi_align` of each box on the level of a feature pyramid that suits its area.

    See docs/detection.md#multiscale_roi_align.

    Args:
        features: 1 to 8 maps (B, C, H_l, W_l) of one dtype, finest first.
        boxes: As in :func:`roi_align`.
        output_size: The number of bins, as one integer or (height, width).
        spatial_scales: One for each map. If there are several, they must be powers of two.
        sampling_ratio: As in :func:`roi_align`.
        aligned: As in :func:`roi_align`.
        canonical_scale: A square box with this side reads the canonical level. One with twice the
            side reads the next coarser level.
        canonical_level: That level is the map whose scale is ``2 ** -canonical_level``.

    Returns:
        (R, C, height, width), with the dtype and memory format of the first map.
    """
    if isinstance(features, list) and len(features) == 0:  # under FX it may be a proxy
        raise ValueError("multiscale_roi_align: expected features to be 1 to 8 maps, got 0")
    height, width = height_and_width("multiscale_roi_align", output_size)
    pooled: Tensor = torch.ops.encoding.multiscale_roi_align(
        features,
        _as_rois("multiscale_roi_align", boxes, features[0]),
        spatial_scales,
        height,
        width,
        sampling_ratio,
        aligned,
        canonical_scale,
        canonical_level,
    )
    return pooled


def roi_sample(
    input: Tensor, boxes: Boxes, output_size: Pair, spatial_scale: float = 1.0
) -> Tensor:
    """One bilinear sample per output, on a lattice that includes the corners of each box.

    This is ``model.roi_align`` of Detectron.pytorch, which extrapolates past the last pixel. See
    docs/detection.md#roi_sample.

    Args:
        input: (B, C, H, W), at least 2 pixels a side.
        boxes: As in :func:`roi_align`.
        output_size: One integer or (height, width), each at least 2.
        spatial_scale: Pixels of ``input`` per pixel of the image.

    Returns:
        (R, C, height, width), with the dtype and memory format of ``input``.
    """
    height, width = height_and_width("roi_sample", output_size)
    rois = _as_rois("roi_sample", boxes, input)
    sampled: Tensor = torch.ops.encoding.roi_sample(input, rois, spatial_scale, height, width)
    return sampled


def roi_pool(input: Tensor, boxes: Boxes, output_size: Pair, spatial_scale: float = 1.0) -> Tensor:
    """The maximum in each bin of each box, as in ``torchvision.ops.roi_pool``.

    ``torch.ops.encoding.roi_pool`` also returns where each maximum lies. See
    docs/detection.md#roi_pool.

    Args:
        input: (B, C, H, W).
        boxes: As in :func:`roi_align`.
        output_size: The number of bins, as one integer or (height, width).
        spatial_scale: Pixels of ``input`` per pixel of the image.

    Returns:
        (R, C, height, width), with the dtype and memory format of ``input``. An empty bin is 0.
    """
    height, width = height_and_width("roi_pool", output_size)
    rois = _as_rois("roi_pool", boxes, input)
    maxima: Tensor = torch.ops.encoding.roi_pool(input, rois, spatial_scale, height, width)[0]
    return maxima


def roi_crop(input: Tensor, grid: Tensor) -> Tensor:
    """Bilinear samples of ``input`` at the points of several grids per image.

    See docs/detection.md#roi_crop.

    Args:
        input: (B, C, H, W). It counts as zero outside its frame.
        grid: (R, height, width, 2) of any floating dtype. A point has **y first, then x**, from -1
            at the first pixel to 1 at the last. Each image in turn takes R / B consecutive grids.

    Returns:
        (R, C, height, width), with the dtype and memory format of ``input``.
    """
    crops: Tensor = torch.ops.encoding.roi_crop(input, grid)
    return crops
