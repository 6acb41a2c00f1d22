"""Residual encoding. docs/encoding.md defines the arithmetic.

There are B images of N positions, D features and K codewords. Tensors may have any strides. They
have the dtype of ``x``, or float32 if ``x`` is 16-bit. Results have the dtype of ``x``, except that
autocast makes 16-bit ones float32.
"""

import torch
from torch import Tensor


def encode(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    """:func:`scaled_l2`, a softmax over the codewords, and :func:`aggregate`, fused.

    Args:
        x: (B, D, *), features second. The trailing dimensions are the positions.
        codewords: (K, D).
        scale: (K). Negative values favour the nearest codeword.

    Returns:
        (B, K, D).
    """
    encoded: Tensor = torch.ops.encoding.encode(x, codewords, scale)
    return encoded


def scaled_l2(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    """Computes ``scale[k] * ‖x[b, i] − codewords[k]‖²``.

    Args:
        x: (B, N, D), features last.
        codewords: (K, D).
        scale: (K).

    Returns:
        (B, N, K).
    """
    logits: Tensor = torch.ops.encoding.scaled_l2(x, codewords, scale)
    return logits


def aggregate(assignments: Tensor, x: Tensor, codewords: Tensor) -> Tensor:
    """Sums ``assignments[b, i, k] * (x[b, i] − codewords[k])`` over the positions i.

    Args:
        assignments: (B, N, K), any real values.
        x: (B, N, D), features last.
        codewords: (K, D).

    Returns:
        (B, K, D).
    """
    encoded: Tensor = torch.ops.encoding.aggregate(assignments, x, codewords)
    return encoded
