"""FlowNet2's warp, and the norm of its error. The arguments have the names that it gives them."""

from torch import Tensor

from encoding_ops.functional.warping import channelnorm, resample2d
from encoding_ops.nn._leaf import Leaf


class Resample2d(Leaf):
    """:func:`resample2d` as a layer, in place of FlowNet2's.

    Args:
        kernel_size: Each bilinear tap sums a box of this side, which extends right and down.
        bilinear: If false, take the nearest pixel.
    """

    def __init__(self, kernel_size: int = 1, bilinear: bool = True) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.bilinear = bilinear

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """Warps ``input1`` (B, C, H, W) backwards by the flow ``input2`` (B, 2, H, W)."""
        return resample2d(input1, input2, self.kernel_size, self.bilinear)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, bilinear={self.bilinear}"


class ChannelNorm(Leaf):
    """:func:`channelnorm` as a layer, in place of FlowNet2's.

    Args:
        norm_deg: The p of the p-norm. FlowNet2's layer ignores it and takes 2. This one obeys it.
    """

    def __init__(self, norm_deg: int = 2) -> None:
        super().__init__()
        self.norm_deg = norm_deg

    def forward(self, input1: Tensor) -> Tensor:
        """From (B, C, H, W) to (B, 1, H, W)."""
        return channelnorm(input1, self.norm_deg)

    def extra_repr(self) -> str:
        return f"norm_deg={self.norm_deg}"
