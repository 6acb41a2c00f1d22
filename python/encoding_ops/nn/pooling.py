"""Features of regions of interest. The arguments have the names that torchvision gives them."""

from torch import Tensor, nn

from encoding_ops.functional._pairs import Pair, height_and_width
from encoding_ops.functional.pooling import (
    Boxes,
    multiscale_roi_align,
    roi_align,
    roi_crop,
    roi_pool,
)


class RoIAlign(nn.Module):
    """:func:`encoding_ops.functional.roi_align` as a layer."""

    def __init__(
        self, output_size: Pair, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class RoIPool(nn.Module):
    """:func:`encoding_ops.functional.roi_pool` as a layer."""

    def __init__(self, output_size: Pair, spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class RoICrop(nn.Module):
    """:func:`encoding_ops.functional.roi_crop` as a layer."""

    def forward(self, input: Tensor, grid: Tensor) -> Tensor:
        return roi_crop(input, grid)


def _scale_of(map_height: int, image_height: int) -> float:
    """The power of two whose logarithm is nearest to that of ``map_height / image_height``."""
    if map_height < 1 or image_height < 1:
        raise ValueError(
            "MultiScaleRoIAlign: expected x and image_shapes to be at least 1 pixel high, got "
            f"{map_height} and {image_height}"
        )
    # Comparing integers, unlike taking a logarithm, leaves the sizes of a compiled graph dynamic.
    map_square, image_square = map_height * map_height, image_height * image_height
    scale = 1.0
    while 2 * map_square < image_square:
        map_square, scale = 4 * map_square, scale / 2
    while map_square > 2 * image_square:
        image_square, scale = 4 * image_square, scale * 2
    return scale


class MultiScaleRoIAlign(nn.Module):
    """The pooler of a feature pyramid, in place of ``torchvision.ops.MultiScaleRoIAlign``.

    The constructors of torchvision's detectors accept only its own class, so assign this one
    afterwards: ``model.roi_heads.box_roi_pool = MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)``.

    A map's scale is its height over that of the tallest image, rounded to a power of two.
    torchvision keeps the scales of its first call. This layer has no state, and infers them anew.

    Args:
        featmap_names: The maps to pool from. In ``x`` they must come finest first, each with half
            the resolution of the one before.
        output_size, sampling_ratio, canonical_scale, canonical_level, aligned: As in
            :func:`encoding_ops.functional.multiscale_roi_align`.
    """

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

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        """From maps by name, and each image's boxes (n, 4) and unpadded (height, width)."""
        features: list[Tensor] = []
        for name, level in x.items():
            if name in self.featmap_names:
                features.append(level)
        if len(features) == 0:
            raise ValueError(
                "MultiScaleRoIAlign: expected x to be a dict with one of the keys "
                f"{self.featmap_names}, got {list(x.keys())}"
            )
        tallest = 0
        for shape in image_shapes:
            tallest = max(tallest, shape[0])
        return multiscale_roi_align(
            features,
            boxes,
            self.output_size,
            [_scale_of(level.size(-2), tallest) for level in features],
            self.sampling_ratio,
            self.aligned,
            self.canonical_scale,
            self.canonical_level,
        )

    def extra_repr(self) -> str:
        return (
            f"featmap_names={self.featmap_names}, output_size={self.output_size}, "
            f"sampling_ratio={self.sampling_ratio}, canonical_scale={self.canonical_scale}, "
            f"canonical_level={self.canonical_level}, aligned={self.aligned}"
        )
