"""torch's functions that used to align corners by default."""

# ruff: noqa: ANN401 (arguments are passed on as they come)

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

# By name, since a project may put one of ours into torch in the place of these.
from torch.nn.functional import affine_grid as _affine_grid
from torch.nn.functional import grid_sample as _grid_sample


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = True,
) -> Tensor:
    return _grid_sample(input, grid, mode, padding_mode, align_corners)


def affine_grid(theta: Tensor, size: list[int], align_corners: bool | None = True) -> Tensor:
    return _affine_grid(theta, size, align_corners)


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *rest: Any,
    **options: Any,
) -> Tensor:  # fmt: skip
    if mode.endswith("linear") and not rest:
        options.setdefault("align_corners", True)
    upsampled: Tensor = F.interpolate(input, size, scale_factor, mode, *rest, **options)
    return upsampled


class _StandsForTorchs(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if cls is Upsample:
            return isinstance(instance, nn.Upsample)
        return super().__instancecheck__(instance)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        layer = super().__call__(*arguments, **options)
        if cls is Upsample:
            layer.__class__ = nn.Upsample  # so that a pickle does not name this file
        return layer


class Upsample(nn.Upsample, metaclass=_StandsForTorchs):
    def __init__(
        self, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *rest: Any,
        **options: Any,
    ) -> None:  # fmt: skip
        if mode.endswith("linear") and not rest:
            options.setdefault("align_corners", True)
        super().__init__(size, scale_factor, mode, *rest, **options)
