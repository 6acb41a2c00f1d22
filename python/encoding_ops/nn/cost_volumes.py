"""Cost volumes over a fixed set of displacements."""

from torch import Tensor

from encoding_ops.functional._pairs import Pair
from encoding_ops.functional.cost_volumes import correlation, flownet_correlation
from encoding_ops.nn._leaf import Leaf


class SpatialCorrelationSampler(Leaf):
    """:func:`correlation` as a layer, in place of the one in spatial-correlation-sampler.

    Each setting is one integer, or (height, width).

    Args:
        kernel_size: The window over which the products are summed.
        patch_size: The number of displacements, which are centred on zero.
        stride: The step between windows.
        padding: The zeros added on each side, as in a convolution.
        dilation: The step between the taps of a window.
        dilation_patch: The step between displacements.
    """

    def __init__(
        self,
        kernel_size: Pair = 1,
        patch_size: Pair = 1,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        dilation_patch: Pair = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.patch_size = patch_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """From two maps (B, C, H, W) to (B, patch height, patch width, Ho, Wo)."""
        return correlation(
            input1,
            input2,
            self.kernel_size,
            self.patch_size,
            self.stride,
            self.padding,
            self.dilation,
            self.dilation_patch,
        )

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, patch_size={self.patch_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, "
            f"dilation_patch={self.dilation_patch}"
        )


class FlowNetCorrelation(Leaf):
    """:func:`flownet_correlation` as a layer, in place of FlowNet2's ``Correlation``.

    Args:
        pad_size: The zeros added on each side.
        kernel_size: The side of the window over which the products are summed. It must be given:
            the default of 0 is FlowNet2's, and has no meaning.
        max_displacement: The furthest displacement along each axis.
        stride1: The step between windows.
        stride2: The step between displacements.
        corr_multiply: Ignored, as it is in FlowNet2.
    """

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 0,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__()
        self.pad_size = pad_size
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride1 = stride1
        self.stride2 = stride2
        self.corr_multiply = corr_multiply

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """From two maps (B, C, H, W) to (B, displacements, Ho, Wo)."""
        return flownet_correlation(
            input1,
            input2,
            self.pad_size,
            self.kernel_size,
            self.max_displacement,
            self.stride1,
            self.stride2,
        )

    def extra_repr(self) -> str:
        return (
            f"pad_size={self.pad_size}, kernel_size={self.kernel_size}, "
            f"max_displacement={self.max_displacement}, stride1={self.stride1}, "
            f"stride2={self.stride2}"
        )
