"""Features of regions of interest. The arguments have the names that torchvision gives them."""

from typing import Any

import torch
from torch import Tensor

from encoding_ops._torch_compat import is_exporting
from encoding_ops.functional._pairs import Pair, height_and_width
from encoding_ops.functional.pooling import (
    Boxes,
    multiscale_roi_align,
    roi_align,
    roi_crop,
    roi_pool,
)
from encoding_ops.nn._leaf import Leaf
from encoding_ops.nn._scales import scale_of_map, scales_of_pyramid


class RoIAlign(Leaf):
    """:func:`roi_align` as a layer, in place of ``torchvision.ops.RoIAlign``.

    Args:
        output_size: The number of bins, as one integer or (height, width).
        spatial_scale: Pixels of the input per pixel of the image.
        sampling_ratio: Samples per bin along each axis. If it is not positive, the bin's size
            rounded up is used.
        aligned: Shift the boxes by half a pixel, and let them be smaller than one pixel.
    """

    def __init__(
        self, output_size: Pair, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """From (B, C, H, W), and rois (R, 5) or each image's boxes, to (R, C, height, width)."""
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class RoIPool(Leaf):
    """:func:`roi_pool` as a layer, in place of ``torchvision.ops.RoIPool``.

    Args:
        output_size: The number of bins, as one integer or (height, width).
        spatial_scale: Pixels of the input per pixel of the image.
    """

    def __init__(self, output_size: Pair, spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """From (B, C, H, W), and rois (R, 5) or each image's boxes, to (R, C, height, width)."""
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class RoICrop(Leaf):
    """:func:`roi_crop` as a layer."""

    def forward(self, input: Tensor, grid: Tensor) -> Tensor:
        """From (B, C, H, W) and grids (R, height, width, 2), y first, to (R, C, height, width)."""
        return roi_crop(input, grid)


class MultiScaleRoIAlign(Leaf):
    """:func:`multiscale_roi_align` as a layer, in place of torchvision's ``MultiScaleRoIAlign``.

    The constructors of torchvision's detectors accept only its own class, so assign this one
    afterwards: ``model.roi_heads.box_roi_pool = MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)``.

    Scales are powers of two, inferred from the sizes of the maps and the images. Padding makes a
    map look finer than it is, so the layer keeps its scales until a map is too small for them. Use
    one layer for one pyramid.

    Args:
        featmap_names: The maps to pool from. In ``x`` they must come finest first.
        output_size: The number of bins, as one integer or (height, width).
        sampling_ratio: As in :func:`roi_align`.
        canonical_scale: A square box with this side reads the canonical level.
        canonical_level: That level is the map whose scale is ``2 ** -canonical_level``.
        aligned: As in :func:`roi_align`.
    """

    _first_scale: float | None

    def __init__(
        self,
        featmap_names: list[str],
        output_size: Pair,
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.featmap_names = list(featmap_names)
        self.output_size = height_and_width("MultiScaleRoIAlign", output_size)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = float(canonical_scale)
        self.canonical_level = canonical_level
        self.aligned = aligned
        self._first_scale = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_first_scale": None} | state)  # type: ignore[no-untyped-call]

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        """Pools the boxes of all images into one tensor (R, C, height, width).

        Args:
            x: The maps by name.
            boxes: A tensor (n, 4) of corners for each image.
            image_shapes: Each image's (height, width) before padding.
        """
        features: list[Tensor] = []
        for name, level in x.items():
            if name in self.featmap_names:
                features.append(level)
        if len(features) == 0:
            raise ValueError(
                "MultiScaleRoIAlign: expected x to be a dict with one of the keys "
                f"{self.featmap_names}, got {list(x.keys())}"
            )
        first_scale = scale_of_map(features[0], image_shapes, self._first_scale)
        self._remember(first_scale)
        return multiscale_roi_align(
            [level.to(features[0].dtype) for level in features],  # autocast may have mixed them
            boxes,
            self.output_size,
            scales_of_pyramid(features, first_scale),
            self.sampling_ratio,
            self.aligned,
            self.canonical_scale,
            self.canonical_level,
        )

    def _remember(self, first_scale: float) -> None:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
            if is_exporting():
                return
        self._first_scale = first_scale

    def extra_repr(self) -> str:
        defaults = {"canonical_scale": 224, "canonical_level": 4, "aligned": False}
        changed = [name for name, value in defaults.items() if getattr(self, name) != value]
        shown = ["featmap_names", "output_size", "sampling_ratio", *changed]
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)
