"""RAFT's correlation pyramid."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from encoding_ops._torch_compat import is_exporting
from encoding_ops.functional.cost_volumes import local_correlation


def _build(fmap1: Tensor, fmap2: Tensor, num_levels: int) -> list[Tensor]:
    """The first map, then the levels of the second."""
    if fmap1.dim() != 4 or fmap2.dim() != 4:
        raise ValueError(
            "CorrelationPyramid: expected fmap1 and fmap2 to be of 4 dimensions, got shapes "
            f"{list(fmap1.shape)} and {list(fmap2.shape)}"
        )
    smallest = int(2 ** (num_levels - 1))  # torch 2.6 cannot compile a shift by a symbol
    if fmap2.size(2) < smallest or fmap2.size(3) < smallest:
        raise ValueError(
            f"CorrelationPyramid: expected fmap2 to be at least {smallest} pixels a side for "
            f"{num_levels} levels, got shape {list(fmap2.shape)}"
        )
    maps = [_channels_last(fmap1)]
    # Dividing a map by √C spares each lookup a pass over its result, and keeps that result in the
    # range of float16. 16-bit levels are made in float32, so each is rounded only once.
    wide = torch.float64 if fmap2.dtype == torch.float64 else torch.float32
    level = _channels_last(fmap2).to(wide) * fmap2.size(1) ** -0.5
    maps.append(level.to(fmap2.dtype))
    for _ in range(1, num_levels):
        level = F.avg_pool2d(level, 2)
        maps.append(level.to(fmap2.dtype))
    return maps


def _channels_last(fmap: Tensor) -> Tensor:
    return fmap.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # vmap takes no memory_format


def _look_up(maps: list[Tensor], coords: Tensor, radius: int) -> Tensor:
    if len(maps) == 0:
        raise RuntimeError("CorrelationPyramid: expected build_pyramid to be called first")
    levels = len(maps) - 1
    # The gradient of a concatenation costs nothing, and a trace may be used for training.
    concatenates = torch.is_grad_enabled() or torch.jit.is_tracing()
    if not torch.jit.is_scripting():  # in ONNX, writing to a slice is a scatter
        concatenates = concatenates or is_exporting()
    if concatenates:
        return torch.cat([_windows(maps, level, coords, radius) for level in range(levels)], 1)
    # A concatenation would hold the result twice over.
    windows = _windows(maps, 0, coords, radius)
    batch, count, height, width = windows.shape
    result = windows.new_empty([batch, levels * count, height, width])
    result[:, :count] = windows
    del windows
    for level in range(1, levels):
        result[:, level * count : (level + 1) * count] = _windows(maps, level, coords, radius)
    return result


def _windows(maps: list[Tensor], level: int, coords: Tensor, radius: int) -> Tensor:
    if level > 0:
        coords = coords / (1 << level)
    return local_correlation(maps[0], maps[1 + level], coords, radius)


# The layer is no leaf for FX, which has to see the maps go from one of these to the other.
torch.fx.wrap("_build")
torch.fx.wrap("_look_up")


class CorrelationPyramid(nn.Module):
    """RAFT's ``CorrBlock`` without the all-pairs volume.

    It pools the second feature map instead of the volume, and computes only the dot products that a
    lookup needs. Give it the two maps here, as in the original RAFT, or through ``build_pyramid``,
    as in torchvision's. Then call it with coordinates. See docs/correlation.md#raft.

    Args:
        fmap1: (B, C, H, W), or None until ``build_pyramid`` is called.
        fmap2: (B, C, H2, W2), at least ``2 ** (num_levels - 1)`` pixels a side, or likewise None.
        num_levels: Each level has half the resolution of the one before.
        radius: The furthest offset of a lookup along each axis, in pixels of each level.
    """

    _maps: list[Tensor]

    def __init__(
        self,
        fmap1: Tensor | None = None,
        fmap2: Tensor | None = None,
        num_levels: int = 4,
        radius: int = 4,
    ) -> None:
        super().__init__()
        if num_levels < 1:
            raise ValueError(
                f"CorrelationPyramid: expected num_levels to be at least 1, got {num_levels}"
            )
        self.num_levels = num_levels
        self.radius = radius
        self.out_channels = num_levels * (2 * radius + 1) ** 2
        self._maps = []
        # Tuples, since torch 2.6 cannot compile a union of types.
        if isinstance(fmap1, (Tensor, Proxy)) and isinstance(fmap2, (Tensor, Proxy)):
            self.build_pyramid(fmap1, fmap2)
        elif fmap1 is not None or fmap2 is not None:
            raise TypeError(
                "CorrelationPyramid: expected fmap1 and fmap2 to be two tensors or absent, got "
                f"{type(fmap1).__name__} and {type(fmap2).__name__}"
            )

    @torch.jit.export
    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        """Keeps the maps, (B, C, H, W) and (B, C, H2, W2), for the lookups that follow."""
        self._maps = []  # frees the last call's maps first
        self._maps = _build(fmap1, fmap2, self.num_levels)

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        """From positions (B, 2, H, W), x first, in the second map to (B, out_channels, H, W)."""
        return _look_up(self._maps, centroids_coords, self.radius)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        # FX refuses to call a module that was made inside a forward, as RAFT makes this one.
        is_traced = isinstance(cast(object, self._maps), Proxy)
        return (self.forward if is_traced else super().__call__)(*args, **kwargs)

    def forward(self, coords: Tensor) -> Tensor:
        """The same as ``index_pyramid``."""
        return self.index_pyramid(coords)

    def extra_repr(self) -> str:
        return f"num_levels={self.num_levels}, radius={self.radius}"
