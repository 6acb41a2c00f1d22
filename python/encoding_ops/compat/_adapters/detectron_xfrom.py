"""Detectron.pytorch's ``modeling.roi_xfrom``: the same layers, over ``roi_align``."""

from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters import detectron


class _Aligner(detectron.Aligner):
    def __init__(
        self, aligned_height: int, aligned_width: int, spatial_scale: float, sampling_ratio: int
    ) -> None:
        super().__init__(aligned_height, aligned_width, spatial_scale)
        self.sampling_ratio = int(sampling_ratio)

    def _align(self, features: Tensor, rois: Tensor, margin: int) -> Tensor:
        size = self.aligned_height + margin, self.aligned_width + margin
        return functional.roi_align(
            features, rois, size, self.spatial_scale, self.sampling_ratio
        ).contiguous()


class RoIAlign(_Aligner, detectron.RoIAlign):
    pass


class RoIAlignAvg(_Aligner, detectron.RoIAlignAvg):
    pass


class RoIAlignMax(_Aligner, detectron.RoIAlignMax):
    pass


class RoIAlignFunction(RoIAlign):
    pass
