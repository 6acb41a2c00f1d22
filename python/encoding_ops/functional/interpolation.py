"""The operators of frame interpolation."""

import torch
from torch import Tensor


def flow_projection(flow: Tensor, fill_holes: bool = False) -> Tensor:
    """Reverses a flow: each pixel gets minus the mean flow of the pixels that land on it.

    See docs/interpolation.md#flow_projection-and-depth_flow_projection.

    Args:
        flow: (B, 2, H, W), x and y in pixels, from frame 0 to time t.
        fill_holes: A pixel on which nothing lands is a hole, and is zero. With this flag it takes
            the mean of the nearest pixels in its row and column that are not holes.

    Returns:
        The flow from time t back to frame 0, with the shape, dtype and memory format of ``flow``.
    """
    projected: Tensor = torch.ops.encoding.flow_projection(flow, fill_holes)
    return projected


def depth_flow_projection(flow: Tensor, inv_depth: Tensor, fill_holes: bool = False) -> Tensor:
    """:func:`flow_projection` with a weighted mean, so that nearer surfaces count more.

    See docs/interpolation.md#flow_projection-and-depth_flow_projection.

    Args:
        flow: (B, 2, H, W), x and y in pixels, from frame 0 to time t.
        inv_depth: (B, 1, H, W), the weight of each pixel. It should be positive.
        fill_holes: As in :func:`flow_projection`.

    Returns:
        The flow from time t back to frame 0, with the shape, dtype and memory format of ``flow``.
    """
    projected: Tensor = torch.ops.encoding.depth_flow_projection(flow, inv_depth, fill_holes)
    return projected


def min_depth_flow_projection(flow: Tensor, inv_depth: Tensor, fill_holes: bool = False) -> Tensor:
    """:func:`flow_projection` with a depth test, so that only the nearest surface counts.

    See docs/interpolation.md#min_depth_flow_projection.

    Args:
        flow: (B, 2, H, W), x and y in pixels, from frame 0 to time t.
        inv_depth: (B, 1, H, W). The largest value wins, and among equals the first pixel. A pixel
            whose value is not positive takes no part.
        fill_holes: As in :func:`flow_projection`.

    Returns:
        The flow from time t back to frame 0, with the shape, dtype and memory format of ``flow``.
    """
    projected: Tensor = torch.ops.encoding.min_depth_flow_projection(flow, inv_depth, fill_holes)
    return projected


def filter_interpolation(input: Tensor, flow: Tensor, filter: Tensor) -> Tensor:
    """DAIN's adaptive warp: a different K × K kernel at every pixel, displaced by the flow.

    See docs/interpolation.md#filter_interpolation.

    Args:
        input: (B, C, H, W).
        flow: (B, 2, H, W), x and y in pixels. Where it leads outside the frame, or spans half of
            the frame or more, the result is a copy of the input.
        filter: (B, K * K, H, W), each pixel's kernel row by row. It is not normalized.

    Returns:
        The warped image, with the shape, dtype and memory format of ``input``.
    """
    warped: Tensor = torch.ops.encoding.filter_interpolation(input, flow, filter)
    return warped


def flow_warp(input: Tensor, flow: Tensor) -> Tensor:
    """Warps backwards: reads ``input`` bilinearly at each pixel's position plus its flow.

    See docs/interpolation.md#flow_warp.

    Args:
        input: (B, C, H, W).
        flow: (B, 2, H, W), x and y in pixels. Where it leads outside the frame, the result is 0.

    Returns:
        The warped image, with the shape, dtype and memory format of ``input``.
    """
    warped: Tensor = torch.ops.encoding.flow_warp(input, flow)
    return warped


def separable_conv(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Convolves with a different separable kernel at every output pixel.

    See docs/interpolation.md#separable_conv.

    Args:
        input: (B, C, H + K - 1, W + K - 1), which means that the caller pads it.
        vertical: (B, K, H, W), the vertical factor of each pixel's kernel.
        horizontal: (B, K, H, W), the horizontal factor.

    Returns:
        (B, C, H, W), with the dtype and memory format of ``input``.
    """
    filtered: Tensor = torch.ops.encoding.separable_conv(input, vertical, horizontal)
    return filtered


def separable_conv_flow(vertical: Tensor, horizontal: Tensor) -> Tensor:
    """The flow that the kernels of :func:`separable_conv` stand for: the centroid of each.

    See docs/interpolation.md#separable_conv_flow.

    Args:
        vertical: (B, K, H, W), the vertical factor of each pixel's kernel.
        horizontal: (B, K, H, W), the horizontal factor.

    Returns:
        (B, 2, H, W), x and y in pixels. A factor whose sum is zero or NaN gives the marker -2000.
    """
    flow: Tensor = torch.ops.encoding.separable_conv_flow(vertical, horizontal)
    return flow


def softsplat(
    input: Tensor, flow: Tensor, metric: Tensor | None = None, mode: str = "sum"
) -> Tensor:
    """Warps forwards: spreads each pixel bilinearly around its position plus its flow.

    See docs/interpolation.md#softsplat.

    Args:
        input: (B, C, H, W).
        flow: (B, 2, H, W), x and y in pixels. What it moves outside the frame is dropped.
        metric: (B, 1, H, W), the importance of each pixel. Only "linear" and "soft" take it.
        mode: "sum" adds what reaches a pixel, and "avg" takes the mean. "linear" weights that mean
            by ``metric``, and "soft" by its exponential.

    Returns:
        The warped image, with the shape, dtype and memory format of ``input``.
    """
    splatted: Tensor = torch.ops.encoding.softsplat(input, flow, metric, mode)
    return splatted
