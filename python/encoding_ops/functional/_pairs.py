"""Settings that are one integer, or (height, width)."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch

Pair = int | tuple[int, int] | list[int]


def as_list(pair: Pair) -> list[int]:
    if not torch.jit.is_scripting():
        return _any_as_list(pair)
    if isinstance(pair, int):
        return [pair, pair]
    if isinstance(pair, list):
        return pair
    return list(pair)


def _any_as_list(pair: Any) -> list[int]:  # noqa: ANN401
    """Also from NumPy's integers and arrays, and from traced or symbolic sizes."""
    if isinstance(pair, int):
        return [pair, pair]
    is_several = isinstance(pair, Iterable) and getattr(pair, "ndim", 1) > 0
    sizes = pair if is_several else (pair, pair)
    return [n if isinstance(n, int) or not isinstance(n, Integral) else int(n) for n in sizes]


def height_and_width(caller: str, output_size: Pair) -> tuple[int, int]:
    size = as_list(output_size)
    if len(size) != 2:
        raise ValueError(f"{caller}: expected output_size to be one integer or two, got {size}")
    return size[0], size[1]
