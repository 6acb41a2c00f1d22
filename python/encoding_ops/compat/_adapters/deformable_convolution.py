"""The extensions of mmcv and BasicSR, which have the same five functions, and DCNv2's.

The kernel's size and the numbers of groups follow from the tensors, so they are only checked. The
buffers for the columns are not used.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from encoding_ops.compat._adapters.checks import check_shape, fill

_Pair = tuple[int, int]
_GRADIENTS = "grad_input", "grad_offset", "grad_weight", "grad_bias", "grad_mask"


@dataclass(frozen=True)
class _Convolution:
    caller: str
    input: Tensor
    offset: Tensor
    weight: Tensor
    kernel_size: _Pair
    stride: _Pair
    padding: _Pair
    dilation: _Pair
    groups: int
    offset_groups: int
    bias: Tensor | None = None
    mask: Tensor | None = None

    def arguments(self) -> tuple[object, ...]:
        check_shape(self.caller, "weight", self.weight, [-1, -1, *self.kernel_size])
        channels = self.groups * self.weight.size(1)
        check_shape(self.caller, "input", self.input, [-1, channels, -1, -1])
        samples = self.offset_groups * self.kernel_size[0] * self.kernel_size[1]
        check_shape(self.caller, "offset", self.offset, [-1, 2 * samples, -1, -1])
        # Under autocast the input may be narrower than the parameters.
        weight = self.weight.to(self.input.dtype)
        bias = None if self.bias is None else self.bias.to(self.input.dtype)
        settings = self.stride, self.padding, self.dilation
        return self.input, self.offset, weight, bias, *settings, self.mask

    @torch.no_grad()
    def output(self) -> Tensor:
        # The callers' own autograd functions expect the input's dtype.
        with torch.autocast(self.input.device.type, enabled=False):
            output: Tensor = torch.ops.encoding.deform_conv2d(*self.arguments())
        return output

    @torch.no_grad()
    def gradients(self, grad_output: Tensor, *names: str) -> dict[str, Tensor]:
        wanted = [name in names for name in _GRADIENTS]
        found = torch.ops.encoding._deform_conv2d_backward(grad_output, *self.arguments(), wanted)
        gradients = dict(zip(_GRADIENTS, found, strict=True))
        if "grad_offset" in names:
            self._drop_at_the_edge(gradients["grad_offset"])
        return gradients

    def _drop_at_the_edge(self, grad_offset: Tensor) -> None:
        """These extensions give a position of exactly -1 no gradient, and torchvision gives it one.

        With padding, that is where the border's samples lie until the offsets have learned.
        """
        sizes = (self.offset_groups, *self.kernel_size, 2)
        offset, gradient = (tensor.unflatten(1, sizes) for tensor in (self.offset, grad_offset))
        for axis in range(2):
            settings = (self.kernel_size, self.stride, self.padding, self.dilation)
            count = self.offset.size(2 + axis)
            edge = _offsets_to_the_edge(count, *(pair[axis] for pair in settings), offset.device)
            edge = edge[:, None, :, None] if axis == 0 else edge[:, None]
            gradient.select(4, axis).masked_fill_(offset.select(4, axis) == edge, 0)

    @torch.no_grad()
    def fill_gradients(self, grad_output: Tensor, **targets: Tensor) -> None:
        found = self.gradients(grad_output, *targets)
        fill(self.caller, **{name: (target, found[name]) for name, target in targets.items()})


@functools.lru_cache(maxsize=256)
def _offsets_to_the_edge(
    count: int, points: int, stride: int, padding: int, dilation: int, device: torch.device
) -> Tensor:
    """(points, count), along one axis of the window and of the output."""
    positions = torch.arange(points)[:, None] * dilation + torch.arange(count) * stride - padding
    return (-1 - positions).to(device, torch.float32)


# fmt: off
@torch.no_grad()
def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:
    convolution = _Convolution(
        "deform_conv_forward", input, offset, weight,
        (kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group,
    )
    fill(convolution.caller, output=(output, convolution.output()))


def deform_conv_backward_input(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradInput: Tensor, gradOffset: Tensor,
    weight: Tensor, columns: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:
    _Convolution(
        "deform_conv_backward_input", input, offset, weight,
        (kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group,
    ).fill_gradients(gradOutput, grad_input=gradInput, grad_offset=gradOffset)


@torch.no_grad()
def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradWeight: Tensor, columns: Tensor,
    ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, scale: float, im2col_step: int,
) -> None:
    # The weight's gradient depends only on its shape.
    convolution = _Convolution(
        "deform_conv_backward_parameters", input, offset, gradWeight,
        (kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group,
    )
    gradWeight.add_(convolution.gradients(gradOutput, "grad_weight")["grad_weight"], alpha=scale)


@torch.no_grad()
def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor,
    output: Tensor, columns: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:
    convolution = _Convolution(
        "modulated_deform_conv_forward", input, offset, weight,
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w),
        group, deformable_group, bias if with_bias else None, mask,
    )
    fill(convolution.caller, output=(output, convolution.output()))


def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor,
    columns: Tensor, grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor,
    grad_offset: Tensor, grad_mask: Tensor, grad_output: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:
    _Convolution(
        "modulated_deform_conv_backward", input, offset, weight,
        (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w),
        group, deformable_group, bias if with_bias else None, mask,
    ).fill_gradients(
        grad_output, grad_input=grad_input, grad_offset=grad_offset, grad_mask=grad_mask,
        grad_weight=grad_weight, **({"grad_bias": grad_bias} if with_bias else {}),
    )
# fmt: on


def _dcn_v2(
    caller: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    sizes: tuple[int, ...],
) -> _Convolution:
    """``sizes`` has the height and width of the four settings, and then the offset groups."""
    if len(sizes) != 9:
        raise TypeError(f"{caller}: expected 9 integers after the tensors, got {len(sizes)}")
    kernel_size, stride, padding, dilation = zip(sizes[0:8:2], sizes[1:8:2], strict=True)
    return _Convolution(
        caller,
        input,
        offset,
        weight,
        kernel_size,
        stride,
        padding,
        dilation,
        1,
        sizes[8],
        bias,
        mask,
    )


def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *sizes: int
) -> Tensor:
    return _dcn_v2("dcn_v2_forward", input, weight, bias, offset, mask, sizes).output().contiguous()


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    *sizes: int,
) -> list[Tensor]:
    convolution = _dcn_v2("dcn_v2_backward", input, weight, bias, offset, mask, sizes)
    found = convolution.gradients(grad_output, *_GRADIENTS)
    return [found[f"grad_{name}"] for name in ("input", "offset", "mask", "weight", "bias")]
