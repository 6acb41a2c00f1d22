"""The detection operators that torchvision lacks, in stock torch.

Each relies on every image having as many boxes as the next, which spares it a loop.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def lattice(ys: Tensor, xs: Tensor) -> Tensor:
    """From (R, Ho) and (R, Wo) to the grid of roi_crop, which has y first."""
    return torch.stack(torch.broadcast_tensors(ys[:, :, None], xs[:, None, :]), -1)


def crop(input: Tensor, grid: Tensor) -> Tensor:
    """roi_crop: one grid_sample of each image's grids, stacked."""
    _, height, width, _ = grid.shape
    stacked = grid.flip(-1).reshape(len(input), -1, width, 2)
    crops = F.grid_sample(input, stacked, align_corners=True)
    by_grid = crops.unflatten(2, (-1, height)).transpose(1, 2)
    return by_grid.to(input.dtype, memory_format=torch.contiguous_format).flatten(0, 1)


def sample_corner_to_corner(input: Tensor, rois: Tensor, scale: float, size: int) -> Tensor:
    """roi_sample. grid_sample cannot extrapolate, so the map gets one more row and column."""
    steps = torch.arange(size, device=rois.device, dtype=rois.dtype)
    x1, y1, x2, y2 = (scale * rois[:, 1:, None]).unbind(1)
    axes = []
    for dim, start, end in ((2, y1, y2), (3, x1, x2)):
        pixels = input.shape[dim]
        beyond = 2 * input.narrow(dim, -1, 1) - input.narrow(dim, -2, 1)
        input = torch.cat([input, beyond], dim)
        positions = start + steps * ((end - start + 1).clamp(min=0) / (size - 1))
        inside = (positions >= 0) & (positions < pixels)
        axes.append((positions * (2 / pixels) - 1).masked_fill(~inside, -3))  # reads zeros
    return crop(input, lattice(*axes))


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def match_batch(
    boxes: Tensor, labels: Tensor, anchors: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """match_anchors, for boxes (B, G, 4) and labels (B, G)."""
    truth = boxes.unsqueeze(2)
    sides = truth[..., 2:].minimum(anchors[:, 2:]) - truth[..., :2].maximum(anchors[:, :2])
    width, height = sides.clamp_(min=0).unbind(-1)
    shared = width * height
    overlaps = shared / (_areas(truth) + _areas(anchors) - shared)

    best, match = overlaps.max(1)
    match.masked_fill_(best <= threshold, -1)
    claimants = torch.arange(labels.shape[1], device=labels.device).expand_as(labels)
    match.scatter_reduce_(1, overlaps.argmax(2), claimants, "amax", include_self=False)

    background, rows = match < 0, match.clamp(min=0)
    matched = boxes.gather(1, rows.unsqueeze(2).expand(-1, -1, 4))
    low, high = torch.where(background.unsqueeze(2), anchors, matched).chunk(2, 2)
    target_boxes = torch.cat([(low + high) / 2, high - low], 2)
    return target_boxes, labels.gather(1, rows).masked_fill_(background, 0)
