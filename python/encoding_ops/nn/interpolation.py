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
    """:func:`encoding_ops.functional.flow_projection` as a layer."""

    def forward(self, flow: Tensor) -> Tensor:
        return interpolation.flow_projection(flow, self.fill_holes)


class DepthFlowProjection(_Projection):
    """:func:`encoding_ops.functional.depth_flow_projection` as a layer."""

    def forward(self, flow: Tensor, inv_depth: Tensor) -> Tensor:
        return interpolation.depth_flow_projection(flow, inv_depth, self.fill_holes)


class MinDepthFlowProjection(_Projection):
    """:func:`encoding_ops.functional.min_depth_flow_projection` as a layer."""

    def forward(self, flow: Tensor, inv_depth: Tensor) -> Tensor:
        return interpolation.min_depth_flow_projection(flow, inv_depth, self.fill_holes)


class FilterInterpolation(Leaf):
    """:func:`encoding_ops.functional.filter_interpolation` as a layer."""

    def forward(self, input: Tensor, flow: Tensor, filter: Tensor) -> Tensor:
        return interpolation.filter_interpolation(input, flow, filter)


class FlowWarp(Leaf):
    """:func:`encoding_ops.functional.flow_warp` as a layer."""

    def forward(self, input: Tensor, flow: Tensor) -> Tensor:
        return interpolation.flow_warp(input, flow)


class SeparableConv(Leaf):
    """:func:`encoding_ops.functional.separable_conv` as a layer."""

    def forward(self, input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
        return interpolation.separable_conv(input, vertical, horizontal)


class SeparableConvFlow(Leaf):
    """:func:`encoding_ops.functional.separable_conv_flow` as a layer."""

    def forward(self, vertical: Tensor, horizontal: Tensor) -> Tensor:
        return interpolation.separable_conv_flow(vertical, horizontal)


class SoftSplat(Leaf):
    """:func:`encoding_ops.functional.softsplat` as a layer."""

    def __init__(self, mode: str = "sum") -> None:
        super().__init__()
        if mode not in _SPLAT_MODES:
            raise ValueError(f"SoftSplat: expected mode to be one of {_SPLAT_MODES}, got {mode!r}")
        self.mode = mode

    def forward(self, input: Tensor, flow: Tensor, metric: Tensor | None = None) -> Tensor:
        return interpolation.softsplat(input, flow, metric, self.mode)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"
