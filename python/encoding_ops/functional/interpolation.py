"""The operators of frame interpolation. docs/interpolation.md defines the arithmetic.

Tensors are (B, C, H, W). A flow is (B, 2, H, W): x and y in pixels.
"""

import torch
from torch import Tensor


def flow_projection(flow: Tensor, fill_holes: bool = False) -> Tensor:
    """The flow back from where ``flow`` leads: minus the mean flow of what lands at each pixel.

    Args:
        flow: From frame 0 to time t. The result leads from time t to frame 0.
        fill_holes: A pixel at which nothing lands takes the mean of the nearest ones in its row
            and column at which something does. Otherwise it is zero.
    """
    projected: Tensor = torch.ops.encoding.flow_projection(flow, fill_holes)
    return projected


def depth_flow_projection(flow: Tensor, inv_depth: Tensor, fill_holes: bool = False) -> Tensor:
    """:func:`flow_projection`, with the mean weighted by ``inv_depth`` (B, 1, H, W)."""
    projected: Tensor = torch.ops.encoding.depth_flow_projection(flow, inv_depth, fill_holes)
    return projected


def min_depth_flow_projection(flow: Tensor, inv_depth: Tensor, fill_holes: bool = False) -> Tensor:
    """:func:`flow_projection`, but the largest ``inv_depth`` (B, 1, H, W) wins outright.

    Among equals the first pixel wins. One whose ``inv_depth`` is not positive takes no part.
    """
    projected: Tensor = torch.ops.encoding.min_depth_flow_projection(flow, inv_depth, fill_holes)
    return projected


def filter_interpolation(input: Tensor, flow: Tensor, filter: Tensor) -> Tensor:
    """Reads ``input`` around each pixel's position plus its flow, through that pixel's own filter.

    Args:
        input: The result has its shape, dtype and memory format.
        flow: A pixel that it takes outside, or by half of the frame, copies the input.
        filter: (B, K * K, H, W), row by row. It is not normalised.
    """
    warped: Tensor = torch.ops.encoding.filter_interpolation(input, flow, filter)
    return warped


def flow_warp(input: Tensor, flow: Tensor) -> Tensor:
    """Reads ``input`` bilinearly at each pixel's position plus its flow, or 0 if outside."""
    warped: Tensor = torch.ops.encoding.flow_warp(input, flow)
    return warped


def separable_conv(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Applies a separable filter of each output pixel's own.

    Args:
        input: (B, C, H + K - 1, W + K - 1), so padded by the caller. The result is (B, C, H, W).
        vertical: (B, K, H, W).
        horizontal: (B, K, H, W).
    """
    filtered: Tensor = torch.ops.encoding.separable_conv(input, vertical, horizontal)
    return filtered


def separable_conv_flow(vertical: Tensor, horizontal: Tensor) -> Tensor:
    """The flow that the filters of :func:`separable_conv` stand for: their centroid.

    A filter whose sum is zero or NaN gives the marker -2000.
    """
    flow: Tensor = torch.ops.encoding.separable_conv_flow(vertical, horizontal)
    return flow


def softsplat(
    input: Tensor, flow: Tensor, metric: Tensor | None = None, mode: str = "sum"
) -> Tensor:
    """Spreads each pixel of ``input`` bilinearly around its position plus its flow.

    Args:
        input: The result has its shape, dtype and memory format.
        flow: What it takes outside is dropped.
        metric: (B, 1, H, W), for "linear" and "soft" only.
        mode: "sum" adds what reaches a pixel. "avg" takes the mean, and "linear" and "soft"
            weight that by ``metric`` and by its exponential.
    """
    splatted: Tensor = torch.ops.encoding.softsplat(input, flow, metric, mode)
    return splatted
