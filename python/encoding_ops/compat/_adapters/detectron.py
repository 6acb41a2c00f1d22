"""Detectron.pytorch's ``model`` package.

An old-style autograd function is constructed and then called, as a layer is, so here it is one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import check_shape
from encoding_ops.nn._leaf import Leaf


class Aligner(Leaf):
    def __init__(self, aligned_height: int, aligned_width: int, spatial_scale: float) -> None:
        super().__init__()
        self.aligned_height = int(aligned_height)
        self.aligned_width = int(aligned_width)
        self.spatial_scale = float(spatial_scale)

    def _align(self, features: Tensor, rois: Tensor, margin: int) -> Tensor:
        size = self.aligned_height + margin, self.aligned_width + margin
        return functional.roi_sample(features, rois, size, self.spatial_scale).contiguous()


class RoIAlign(Aligner):
    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return self._align(features, rois, margin=0)


class RoIAlignAvg(Aligner):
    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return F.avg_pool2d(self._align(features, rois, margin=1), kernel_size=2, stride=1)


class RoIAlignMax(Aligner):
    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return F.max_pool2d(self._align(features, rois, margin=1), kernel_size=2, stride=1)


class RoIAlignFunction(RoIAlign):
    pass


class _RoIPooling(Leaf):
    def __init__(self, pooled_height: int, pooled_width: int, spatial_scale: float) -> None:
        super().__init__()
        self.pooled_height = int(pooled_height)
        self.pooled_width = int(pooled_width)
        self.spatial_scale = float(spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        size = self.pooled_height, self.pooled_width
        return functional.roi_pool(features, rois, size, self.spatial_scale).contiguous()


class RoIPoolFunction(_RoIPooling):
    pass


class _RoICrop(Leaf):
    def __init__(self, layout: str = "BHWD") -> None:
        super().__init__()

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.roi_crop(input1, input2).contiguous()


class RoICropFunction(_RoICrop):
    pass


def nms_gpu(dets: Tensor, thresh: float) -> Tensor:
    """The rows that are kept, int32 (K, 1). Earlier rows win, whatever their scores."""
    check_shape("nms_gpu", "dets", dets, [-1, 5])
    kept = functional.nms(dets[:, :4], dets.new_zeros(len(dets)), float(thresh), offset=1.0)
    return kept.to(torch.int32).unsqueeze(1)


def nms(dets: Tensor, thresh: float, force_cpu: bool = False) -> Tensor | list[int]:
    return nms_gpu(dets, thresh) if len(dets) > 0 else []
