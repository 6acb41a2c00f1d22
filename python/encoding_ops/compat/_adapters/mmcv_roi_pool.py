"""The RoIPool of ``mmcv._ext``.

torchvision's and ours round a roi to whole pixels and then divide it. mmcv's divides it first, and
rounds each bin outwards. So each bin goes to our operator as a roi of its own, with one output.
"""

import torch
from torch import Tensor

from encoding_ops.compat._adapters.checks import check_shape, fill


@torch.no_grad()
def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    bins = _bins("roi_pool_forward", rois, input, pooled_height, pooled_width, spatial_scale)
    values, indices = (
        result.reshape(len(rois), pooled_height, pooled_width, input.size(1)).movedim(-1, 1)
        for result in torch.ops.encoding.roi_pool(input, bins, 1.0, 1, 1)
    )
    fill("roi_pool_forward", output=(output, values), argmax=(argmax, indices))


@torch.no_grad()
def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    caller = "roi_pool_backward"
    bins = _bins(caller, rois, grad_input, pooled_height, pooled_width, spatial_scale)
    batch, channels, height, width = grad_input.shape
    for name, tensor in (("grad_output", grad_output), ("argmax", argmax)):
        check_shape(caller, name, tensor, [len(rois), channels, pooled_height, pooled_width])
    grads, indices = (
        tensor.movedim(1, -1).reshape(len(bins), channels, 1, 1) for tensor in (grad_output, argmax)
    )
    grad_input.copy_(
        torch.ops.encoding._roi_pool_backward(
            grads, bins, indices, [batch, height, width], channels_last=False, spatial_scale=1.0
        )
    )


def _bins(caller: str, rois: Tensor, maps: Tensor, rows: int, columns: int, scale: float) -> Tensor:
    """(R * rows * columns, 5), in inclusive pixels of the map. An empty bin has the image -1."""
    check_shape(caller, "the feature map", maps, [-1, -1, -1, -1])
    check_shape(caller, "rois", rois, [-1, 5])
    if min(rows, columns) < 1 or not 0 < scale < torch.inf:
        raise RuntimeError(
            f"{caller}: expected a positive output size and spatial_scale, "
            f"got {rows} × {columns} and {scale}"
        )
    images, x1, y1, x2, y2 = rois.to(torch.promote_types(maps.dtype, torch.float32)).unbind(1)
    left, right = _edges(x1 * scale, (x2 + 1) * scale, columns, maps.size(3))[:, :, None, :]
    top, bottom = _edges(y1 * scale, (y2 + 1) * scale, rows, maps.size(2))[:, :, :, None]
    images = images[:, None, None].where((left < right) & (top < bottom), -1)
    corners = torch.broadcast_tensors(images, left, top, right - 1, bottom - 1)
    return torch.stack(corners, -1).view(-1, 5)


def _edges(start: Tensor, end: Tensor, count: int, size: int) -> Tensor:
    """(2, R, count): where each bin begins and ends along one axis."""
    steps = torch.arange(count + 1, dtype=start.dtype, device=start.device)
    # CUDA divides by a Python number through its reciprocal, which can move a whole edge.
    edges = steps * ((end - start) / steps[-1])[:, None] + start[:, None]
    edges = edges.where((end > start)[:, None], 0).clamp(0, size)
    return torch.stack([edges[:, :-1].floor(), edges[:, 1:].ceil()])
