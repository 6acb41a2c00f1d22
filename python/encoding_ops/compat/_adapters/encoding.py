"""PyTorch-Encoding's residual encoding and rectification."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import encoding_ops.nn
from encoding_ops import functional
from encoding_ops.functional._pairs import Pair, as_list


def scaled_l2(X: Tensor, C: Tensor, S: Tensor) -> Tensor:
    # A copy, because a vendored EncodingDrop draws S anew before backward, unseen by autograd.
    return functional.scaled_l2(X, C, S.clone())


def aggregate(A: Tensor, X: Tensor, C: Tensor) -> Tensor:
    return functional.aggregate(A, X, C)


def pairwise_cosine(X: Tensor, C: Tensor, normalize: bool = False) -> Tensor:
    if normalize:
        return F.linear(F.normalize(X, dim=-1, eps=1e-8), F.normalize(C, dim=-1, eps=1e-8))
    return F.linear(X, C)


# A trace would record the size as a constant.
@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _rectify(
    y: Tensor,
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    average: bool,
) -> Tensor:
    return functional.rectify(
        y, list(x.shape[-2:]), kernel_size, stride, padding, dilation, average
    )


def rectify(
    y: Tensor,
    x: Tensor,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    average: bool,
) -> Tensor:
    rectified: Tensor = _rectify(
        y, x, as_list(kernel_size), as_list(stride), as_list(padding), as_list(dilation), average
    )
    return rectified


class Encoding(encoding_ops.nn.Encoding):
    _SOFTMAX_DIM = 2

    def __init__(self, D: int, K: int, *, softmax_dim: int | None = None) -> None:
        super().__init__(
            D, K, softmax_dim=self._SOFTMAX_DIM if softmax_dim is None else softmax_dim
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"softmax_dim": self._SOFTMAX_DIM} | state)  # type: ignore[no-untyped-call]


class EncodingDrop(Encoding, encoding_ops.nn.EncodingDrop):
    pass
