"""Rectified convolution."""

from typing import Literal

import torch
from torch import Tensor, nn

from encoding_ops.nn._leaf import Leaf

_Pair = int | tuple[int, int]


# A trace would record the input's size as a constant.
@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _rectify_in_place(
    output: Tensor,
    input: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    average: bool,
) -> Tensor:
    rectified: Tensor = torch.ops.encoding._rectify_(
        output, input.shape[-2:], kernel_size, stride, padding, dilation, average
    )
    return rectified


class RFConv2d(Leaf, nn.Conv2d):
    """``torch.nn.Conv2d`` followed by :func:`rectify`, which makes up for taps on the padding.

    It has the arguments and the state_dict of torch's layer. Only the two below are new or differ.
    See docs/encoding.md#rfconv2d.

    Args:
        padding: As in torch, except that "same" must come to equal padding on both sides.
        average_mode: Also divide by the number of taps in a whole window.
    """

    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Pair,
        stride: _Pair = 1,
        padding: _Pair | str = 0,
        dilation: _Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        average_mode: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype,
        )  # fmt: skip
        left, right, top, bottom = self._reversed_padding_repeated_twice
        if (left, top) != (right, bottom):
            raise ValueError(
                f"{type(self).__name__}: expected padding to be equal on both sides, got "
                f"{padding!r} with kernel_size {self.kernel_size} and dilation {self.dilation}"
            )
        self.padding = (top, left)  # numbers, even if it was given by name
        self.average = average_mode
        self.rectify = average_mode or top > 0 or left > 0

    def forward(self, input: Tensor) -> Tensor:
        """Convolves (N, C, H, W) or (C, H, W), and rectifies the result in place."""
        output: Tensor = self._conv_forward(input, self.weight, self.bias)
        if self.rectify:
            output = _rectify_in_place(
                output,
                input,
                list(self.kernel_size),
                list(self.stride),
                list(self.padding),
                list(self.dilation),
                self.average,
            )
        return output

    def extra_repr(self) -> str:
        common: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return common + (", average_mode=True" if self.average else "")
