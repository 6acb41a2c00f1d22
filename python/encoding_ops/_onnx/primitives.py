"""What the translations share. Any size in them may be symbolic, so none is branched on."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

FURTHEST = 2**20  # of the coordinates that count, in pixels of a map


def refuse(operator: str, reason: str) -> NoReturn:
    raise RuntimeError(f"encoding::{operator} cannot be exported to ONNX: {reason}")


def widened(tensor: Tensor) -> Tensor:
    """16-bit data is computed in float32, as the kernels compute it."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def pair(values: Sequence[int]) -> tuple[int, int]:
    """An ``int[2]`` argument, of which one integer stands for both."""
    return values[0], values[-1]


def node(
    name: str,
    inputs: Sequence[Tensor],
    dtype: torch.dtype,
    shape: Sequence[int],
    **attributes: Any,  # noqa: ANN401
) -> Tensor:
    """One of ONNX's own operators, written as it is. Outside the exporter it gives zeros."""
    result = torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=shape)
    return result.to(inputs[0].device)


def rows_node(name: str, inputs: Sequence[Tensor], row_shape: Sequence[int] = ()) -> Tensor:
    """A ``node`` of int64 whose number of rows depends on values."""

    def size_in(scalar: Tensor) -> Any:  # noqa: ANN401
        size = scalar.item()
        torch._check(size >= 0)
        return size

    # A node needs its shape beforehand. So the first symbol is only a name, whose value nothing
    # reads, and the result gets a second one, which holds the true number.
    unknown = size_in(inputs[0].new_empty((), dtype=torch.int64))
    rows = node(name, inputs, torch.int64, (unknown, *row_shape))
    count = size_in(node("Shape", [rows], torch.int64, [1], end=1))
    return node("Identity", [rows], torch.int64, (count, *row_shape))


def descending(keys: Tensor) -> Tensor:
    """The order along the last dimension. TopK promises that equal keys keep theirs."""
    return keys.topk(keys.size(-1)).indices


def take(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """Replaces ``dim`` by the dimensions of ``index``."""
    dim %= tensor.dim()
    shape = (*tensor.shape[:dim], *index.shape, *tensor.shape[dim + 1 :])
    return node("Gather", [tensor, index], tensor.dtype, shape, axis=dim)
