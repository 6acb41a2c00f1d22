"""DAIN's ``my_package``: its layers, named ``…Module``, and their functions, named ``…Layer``.

``requires_grad`` stops no gradient. It only says that holes are to stay unfilled.
"""

from torch import Tensor

from encoding_ops import functional
from encoding_ops.nn._leaf import Leaf


class _Projection(Leaf):
    def __init__(self, requires_grad: bool = True) -> None:
        super().__init__()
        self.requires_grad = requires_grad


class FlowProjectionModule(_Projection):
    def forward(self, input1: Tensor) -> Tensor:
        return functional.flow_projection(input1, not self.requires_grad).contiguous()


class DepthFlowProjectionModule(_Projection):
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.depth_flow_projection(input1, input2, not self.requires_grad).contiguous()


class minDepthFlowProjectionModule(_Projection):
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.min_depth_flow_projection(
            input1, input2, not self.requires_grad
        ).contiguous()


class FilterInterpolationModule(Leaf):
    def forward(self, input1: Tensor, input2: Tensor, input3: Tensor) -> Tensor:
        return functional.filter_interpolation(input1, input2, input3).contiguous()


class InterpolationModule(Leaf):
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.flow_warp(input1, input2).contiguous()


class InterpolationChModule(InterpolationModule):
    def __init__(self, ch: int) -> None:
        super().__init__()
        self.ch = ch


class _Separable(Leaf):
    def __init__(self, filtersize: int) -> None:
        super().__init__()
        self.filtersize = filtersize

    def _check_filter(self, caller: str, input2: Tensor) -> None:
        if input2.dim() != 4 or input2.size(1) != self.filtersize:
            raise AssertionError(
                f"{caller}: expected input2 to be of shape [B, {self.filtersize}, H, W], got "
                f"{list(input2.shape)}"
            )


class SeparableConvModule(_Separable):
    def forward(self, input1: Tensor, input2: Tensor, input3: Tensor) -> Tensor:
        self._check_filter("SeparableConvModule", input2)
        return functional.separable_conv(input1, input2, input3).contiguous()


class SeparableConvFlowModule(_Separable):
    def forward(self, input1: Tensor, input2: Tensor, input3: Tensor) -> Tensor:
        self._check_filter("SeparableConvFlowModule", input2)
        height, width = input2.size(2) + self.filtersize - 1, input2.size(3) + self.filtersize - 1
        if list(input1.shape[2:]) != [height, width]:
            raise AssertionError(
                f"SeparableConvFlowModule: expected input1 to be of shape [B, C, {height}, "
                f"{width}], got {list(input1.shape)}"
            )
        return functional.separable_conv_flow(input2, input3).contiguous()


class FlowProjectionLayer:
    @staticmethod
    def apply(input1: Tensor, requires_grad: bool) -> Tensor:
        return functional.flow_projection(input1, not requires_grad).contiguous()


class DepthFlowProjectionLayer:
    @staticmethod
    def apply(input1: Tensor, input2: Tensor, requires_grad: bool) -> Tensor:
        return functional.depth_flow_projection(input1, input2, not requires_grad).contiguous()


class minDepthFlowProjectionLayer:
    @staticmethod
    def apply(input1: Tensor, input2: Tensor, requires_grad: bool) -> Tensor:
        return functional.min_depth_flow_projection(input1, input2, not requires_grad).contiguous()


class FilterInterpolationLayer:
    @staticmethod
    def apply(input1: Tensor, input2: Tensor, input3: Tensor) -> Tensor:
        return functional.filter_interpolation(input1, input2, input3).contiguous()


class InterpolationLayer:
    @staticmethod
    def apply(input1: Tensor, input2: Tensor) -> Tensor:
        return functional.flow_warp(input1, input2).contiguous()


class InterpolationChLayer(InterpolationLayer):
    pass


# These two were constructed and then called, as a layer is.
class SeparableConvLayer(SeparableConvModule):
    pass


class SeparableConvFlowLayer(SeparableConvFlowModule):
    pass


MinDepthFlowProjectionModule = minDepthFlowProjectionModule
MinDepthFlowProjectionLayer = minDepthFlowProjectionLayer
