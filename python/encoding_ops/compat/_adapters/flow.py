"""The layers and autograd functions of FlowNet2, PWC-Net and spatial_correlation_sampler.

FlowNet2's functions were instantiated and called at first, and later used through ``apply``. Ours
take both forms.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import encoding_ops.nn
from encoding_ops import functional


@functools.cache
def warn_if_ignored(norm_deg: int) -> None:
    if norm_deg != 2:
        warnings.warn(
            f"ChannelNorm: norm_deg={norm_deg} is taken as 2, as FlowNet2 does. "
            "encoding_ops.nn.ChannelNorm obeys it.",
            stacklevel=3,
        )


class Correlation(encoding_ops.nn.FlowNetCorrelation):
    pass


class Resample2d(encoding_ops.nn.Resample2d):
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.resample2d(input1, input2, self.kernel_size, self.bilinear).contiguous()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Layers pickled before June 2019 have no ``bilinear``."""
        super().__setstate__({"bilinear": True} | state)  # type: ignore[no-untyped-call]


class ChannelNorm(encoding_ops.nn.ChannelNorm):
    def __init__(self, norm_deg: int = 2) -> None:
        super().__init__(norm_deg)
        warn_if_ignored(norm_deg)

    def forward(self, input1: Tensor) -> Tensor:
        return functional.channelnorm(input1, 2)


class SpatialCorrelationSamplerFunction:
    apply = staticmethod(functional.correlation)


@dataclass(eq=False)
class CorrelationFunction:
    pad_size: int = 3
    kernel_size: int = 3
    max_displacement: int = 20
    stride1: int = 1
    stride2: int = 2
    corr_multiply: int = 1

    @classmethod
    def apply(cls, input1: Tensor, input2: Tensor, *options: int, **keywords: int) -> Tensor:
        return cls(*options, **keywords)(input1, input2)

    def __call__(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.flownet_correlation(
            input1, input2, self.pad_size, self.kernel_size, self.max_displacement, self.stride1,
            self.stride2,
        )  # fmt: skip


@dataclass(eq=False)
class Resample2dFunction:
    kernel_size: int = 1
    bilinear: bool = True

    @staticmethod
    def apply(
        input1: Tensor, input2: Tensor, kernel_size: int = 1, bilinear: bool = True
    ) -> Tensor:
        return functional.resample2d(input1, input2, kernel_size, bilinear).contiguous()

    def __call__(self, input1: Tensor, input2: Tensor) -> Tensor:
        return self.apply(input1, input2, self.kernel_size, self.bilinear)


@dataclass(eq=False)
class ChannelNormFunction:
    norm_deg: int = 2

    @staticmethod
    def apply(input1: Tensor, norm_deg: int = 2) -> Tensor:
        warn_if_ignored(norm_deg)
        return functional.channelnorm(input1, 2)

    def __call__(self, input1: Tensor) -> Tensor:
        return self.apply(input1, self.norm_deg)
