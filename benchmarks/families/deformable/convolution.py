"""The convolution's inputs, and ours beside torchvision's."""

from dataclasses import dataclass

import torch
import torchvision
from torch import Tensor

from encoding_ops import functional
from harness.formats import Format, Shape
from harness.timing import Sample

TORCHVISION = "torchvision"


@dataclass(frozen=True)
class Convolution:
    """Each of its two forms takes input, offset, weight and mask."""

    shape: Shape
    outputs: int
    form: Format
    heads: int = 1  # the offset groups
    groups: int = 1
    side: int = 3  # of the window, which is padded to keep the size
    stride: int = 1
    deviation: float = 2  # of the offsets, in pixels

    def ours(self, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return functional.deform_conv2d(
            input, offset, weight, stride=self.stride, padding=self.side // 2, mask=mask
        )

    def by_torchvision(self, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        # It has no bfloat16.
        dtype = torch.float32 if input.dtype == torch.bfloat16 else input.dtype
        tensors = (tensor.to(dtype) for tensor in (input, offset, weight))
        output: Tensor = torchvision.ops.deform_conv2d(
            *tensors, stride=self.stride, padding=self.side // 2, mask=mask.to(dtype)
        )
        return output.to(input.dtype)

    def sample(self, device: str) -> Sample:
        batch, channels = self.shape[:2]
        height, width = ((size - 1) // self.stride + 1 for size in self.shape[2:])
        samples, fan_in = self.heads * self.side**2, channels // self.groups

        def planes(count: int) -> Tensor:
            return self.form.random((batch, count, height, width), device)

        weight = self.form.random((self.outputs, fan_in, self.side, self.side), device)
        inputs = [
            self.form.random(self.shape, device),
            planes(2 * samples) * self.deviation,
            weight / (self.side * fan_in**0.5),
            planes(samples).sigmoid(),
        ]
        return Sample([tensor.requires_grad_() for tensor in inputs], planes(self.outputs))
