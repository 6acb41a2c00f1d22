"""The operators of frame interpolation as layers. None has parameters or buffers."""

from torch import Tensor

from encoding_ops.functional import interpolation
from encoding_ops.nn._leaf import Leaf

_SPLAT_MODES = ("sum", "avg", "linear", "soft")


class _Projection(Leaf):
    def __init__(self, fill_holes: bool = False) -> None:
        super().__init__()
        self.fill_holes = fill_holes

    def extra_repr(self) -> str:
        return f"fill_holes={self.fill_holes}"


class FlowProjection(_Projection):
    """:func:`flow_projection` as a layer.

    Args:
        fill_holes: Fill the pixels on which nothing lands, instead of leaving them zero.
    """

    def forward(self, flow: Tensor) -> Tensor:
        """Reverses a flow (B, 2, H, W)."""
        return interpolation.flow_projection(flow, self.fill_holes)


class DepthFlowProjection(_Projection):
    """:func:`depth_flow_projection` as a layer.

    Args:
        fill_holes: Fill the pixels on which nothing lands, instead of leaving them zero.
    """

    def forward(self, flow: Tensor, inv_depth: Tensor) -> Tensor:
        """Reverses a flow (B, 2, H, W), with weights (B, 1, H, W)."""
        return interpolation.depth_flow_projection(flow, inv_depth, self.fill_holes)


class MinDepthFlowProjection(_Projection):
    """:func:`min_depth_flow_projection` as a layer.

    Args:
        fill_holes: Fill the pixels on which nothing lands, instead of leaving them zero.
    """

    def forward(self, flow: Tensor, inv_depth: Tensor) -> Tensor:
        """Reverses a flow (B, 2, H, W), with a depth test on ``inv_depth`` (B, 1, H, W)."""
        return interpolation.min_depth_flow_projection(flow, inv_depth, self.fill_holes)


class FilterInterpolation(Leaf):
    """:func:`filter_interpolation` as a layer."""

    def forward(self, input: Tensor, flow: Tensor, filter: Tensor) -> Tensor:
        """Warps (B, C, H, W) by a flow (B, 2, H, W), through kernels (B, K * K, H, W)."""
        return interpolation.filter_interpolation(input, flow, filter)


class FlowWarp(Leaf):
    """:func:`flow_warp` as a layer."""

    def forward(self, input: Tensor, flow: Tensor) -> Tensor:
        """Warps (B, C, H, W) backwards by a flow (B, 2, H, W)."""
        return interpolation.flow_warp(input, flow)


class SeparableConv(Leaf):
    """:func:`separable_conv` as a layer."""

    def forward(self, input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
        """From a padded image and two factors (B, K, H, W) to (B, C, H, W)."""
        return interpolation.separable_conv(input, vertical, horizontal)


class SeparableConvFlow(Leaf):
    """:func:`separable_conv_flow` as a layer."""

    def forward(self, vertical: Tensor, horizontal: Tensor) -> Tensor:
        """From two factors (B, K, H, W) to a flow (B, 2, H, W)."""
        return interpolation.separable_conv_flow(vertical, horizontal)


class SoftSplat(Leaf):
    """:func:`softsplat` as a layer.

    Args:
        mode: "sum", "avg", "linear" or "soft". The last two need a metric.
    """

    def __init__(self, mode: str = "sum") -> None:
        super().__init__()
        if mode not in _SPLAT_MODES:
            raise ValueError(f"SoftSplat: expected mode to be one of {_SPLAT_MODES}, got {mode!r}")
        self.mode = mode

    def forward(self, input: Tensor, flow: Tensor, metric: Tensor | None = None) -> Tensor:
        """Warps (B, C, H, W) forwards by a flow (B, 2, H, W). A metric is (B, 1, H, W)."""
        return interpolation.softsplat(input, flow, metric, self.mode)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"
