"""Synchronized batch normalization."""

import torch
from torch import Tensor

from encoding_ops._groups import name_for_compiler


def _with_channels(
    input: Tensor, weight: Tensor | None, running_mean: Tensor | None, group: str | None
) -> Tensor:
    """torch's batch_norm takes ``torch.empty(0)`` for an empty batch."""
    if input.dim() != 1 or input.numel() != 0:
        return input
    per_channel = running_mean if weight is None else weight
    if per_channel is not None:
        return input.view(0, per_channel.numel())
    # Other ranks would expect their own number of channels.
    return input.view(0, 1) if group is None else input


torch.fx.wrap("_with_channels")


def syncbn_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "none",
    slope: float | None = None,
    group: str | None = None,
    residual: Tensor | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Computes ``activation(batch_norm(input) + residual)`` over all ranks of a process group.

    See docs/syncbn.md#syncbn_forward.

    Args:
        input: (N, C, *), of any floating dtype and strides.
        weight: (C), or None for 1. It has the dtype of ``input``, or float32 if that is 16-bit, and
            so do the next three.
        bias: (C), or None for 0.
        running_mean: (C). Training updates it, or tracks nothing if it is None. Evaluation needs
            it.
        running_var: (C), likewise.
        training: Whether to normalize with the batch's statistics.
        momentum: The batch's share in the new running values.
        eps: Added to the variance.
        activation: "none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish" or "gelu".
        slope: leaky_relu's slope (default 0.01) or elu's alpha (default 1).
        group: A ``ProcessGroup.group_name``, "default", or None for this process only.
        residual: Added before the activation. It has the shape and dtype of ``input``; autocast
            casts it to that dtype.
        unbiased: Whether ``running_var`` gets Bessel's correction.

    Returns:
        A tensor with the shape, dtype and memory format of ``input``.
    """
    if not torch.jit.is_scripting():
        group = name_for_compiler(group)
    batch = _with_channels(input, weight, running_mean, group)
    output: Tensor = torch.ops.encoding.syncbn_forward(
        batch,
        weight,
        bias,
        running_mean,
        running_var,
        training,
        momentum,
        eps,
        activation,
        slope,
        group,
        residual if residual is None or batch is input else residual.view_as(batch),
        unbiased,
    )
    return output if batch is input else output.view_as(input)


def syncbn_forward_(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "none",
    slope: float | None = None,
    group: str | None = None,
    unbiased: bool = True,
) -> Tensor:
    """:func:`syncbn_forward` in place, keeping only the output for backward.

    See docs/syncbn.md#syncbn_forward_.

    Args:
        input: (N, C, *). It is overwritten.
        weight: (C), or None for 1. A magnitude below 1e-5 acts as 1e-5.
        bias: (C), or None for 0.
        running_mean: As in :func:`syncbn_forward`.
        running_var: Likewise.
        training: Whether to normalize with the batch's statistics.
        momentum: The batch's share in the new running values.
        eps: Added to the variance.
        activation: "none", "leaky_relu" or "elu", since backward has to invert it.
        slope: leaky_relu's slope (default 0.01) or elu's alpha (default 1). It must be positive.
        group: A ``ProcessGroup.group_name``, "default", or None for this process only.
        unbiased: Whether ``running_var`` gets Bessel's correction.

    Returns:
        ``input``, which now holds the result.
    """
    if not torch.jit.is_scripting():
        group = name_for_compiler(group)
    batch = _with_channels(input, weight, running_mean, group)
    output: Tensor = torch.ops.encoding.syncbn_forward_(
        batch,
        weight,
        bias,
        running_mean,
        running_var,
        training,
        momentum,
        eps,
        activation,
        slope,
        group,
        unbiased,
    )
    return output if batch is input else output.view_as(input)


def moments(input: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the mean square of each channel, in this process only.

    See docs/syncbn.md#moments.

    Args:
        input: (N, C, *).

    Returns:
        ``E[x]`` and ``E[x²]``, each (C). They are float32 if ``input`` is 16-bit.
    """
    result: tuple[Tensor, Tensor] = torch.ops.encoding.moments(input)
    return result
