"""Residual encoding, of B images with N positions, D features and K codewords."""

import torch
from torch import Tensor


def encode(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    """The Encoding layer: :func:`scaled_l2`, a softmax and :func:`aggregate`, fused.

    The softmax is over the codewords. See docs/encoding.md#encode.

    Args:
        x: (B, D, *), features second. The trailing dimensions are the positions.
        codewords: (K, D), in the dtype of ``x``, or in float32 if ``x`` is 16-bit.
        scale: (K), likewise. Negative values favour the nearest codeword.

    Returns:
        (B, K, D), in the dtype of ``x``. Under autocast, a 16-bit ``x`` gives float32.
    """
    encoded: Tensor = torch.ops.encoding.encode(x, codewords, scale)
    return encoded


def scaled_l2(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    """The scaled squared distances ``scale[k] * ‖x[b, i] − codewords[k]‖²``.

    See docs/encoding.md#scaled_l2.

    Args:
        x: (B, N, D), features last.
        codewords: (K, D), in the dtype of ``x``, or in float32 if ``x`` is 16-bit.
        scale: (K), likewise.

    Returns:
        (B, N, K), in the dtype of ``x``. Under autocast, a 16-bit ``x`` gives float32.
    """
    logits: Tensor = torch.ops.encoding.scaled_l2(x, codewords, scale)
    return logits


def aggregate(assignments: Tensor, x: Tensor, codewords: Tensor) -> Tensor:
    """Sums ``assignments[b, i, k] * (x[b, i] − codewords[k])`` over the positions i.

    See docs/encoding.md#aggregate.

    Args:
        assignments: (B, N, K), any real values, in the dtype of ``x``, or in float32 if ``x`` is
            16-bit.
        x: (B, N, D), features last.
        codewords: (K, D), with the same choice of dtype as ``assignments``.

    Returns:
        (B, K, D), in the dtype of ``x``. Under autocast, a 16-bit ``x`` gives float32.
    """
    encoded: Tensor = torch.ops.encoding.aggregate(assignments, x, codewords)
    return encoded
