"""The dtypes and memory formats of the workloads' feature maps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness import timing

Shape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    memory_format: torch.memory_format

    def random(self, shape: Shape, device: str) -> Tensor:
        values = torch.randn(shape, device=device)
        return values.to(self.dtype, memory_format=self.memory_format)

    def floor(self, shape: Shape, tensors_moved: int) -> float:
        moved = tensors_moved * math.prod(shape) * self.dtype.itemsize
        return moved / timing.H100_BYTES_PER_MICROSECOND


FLOAT_NCHW = Format("float32 NCHW", torch.float32, torch.contiguous_format)
FLOAT_LAST = Format("float32 channels-last", torch.float32, torch.channels_last)
BFLOAT_NCHW = Format("bfloat16 NCHW", torch.bfloat16, torch.contiguous_format)
BFLOAT_LAST = Format("bfloat16 channels-last", torch.bfloat16, torch.channels_last)
HALF_NCHW = Format("float16 NCHW", torch.float16, torch.contiguous_format)
HALF_LAST = Format("float16 channels-last", torch.float16, torch.channels_last)


def label(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
