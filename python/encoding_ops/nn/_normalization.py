"""One step of a batch norm layer, from its tensors and settings. It is scriptable."""

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops import _groups
from encoding_ops._torch_compat import is_recording_graph
from encoding_ops.functional import syncbn_forward, syncbn_forward_

ACTIVATIONS = ("none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish", "gelu")


def check_activation(caller: str, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"{caller}: expected activation to be one of {', '.join(ACTIVATIONS)}, "
            f"got {activation!r}"
        )


def add_and_activate(
    z: Tensor, residual: Tensor | None, activation: str, slope: float | None
) -> Tensor:
    """What follows the normalization, from stock operators."""
    if residual is not None:
        z = z + residual.to(z.dtype)
    if activation == "leaky_relu":
        return F.leaky_relu(z, 0.01 if slope is None else slope)
    if activation == "elu":
        return F.elu(z, 1.0 if slope is None else slope)
    if activation == "silu":
        return F.silu(z)
    if activation == "relu6":
        return F.relu6(z)
    if activation == "hardswish":
        return F.hardswish(z)
    if activation == "gelu":
        return F.gelu(z)
    return F.relu(z) if activation == "relu" else z


def normalize(
    input: Tensor,
    residual: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    count: Tensor | None,
    training: bool,
    tracks: bool,
    momentum: float | None,
    eps: float,
    group: str | None,
    unbiased: bool,
    activation: str,
    slope: float | None,
    inplace: bool,
) -> Tensor:
    """The fused operator, with the bookkeeping of torch's layers around it."""
    use_batch = training or mean is None
    updates = training and tracks and mean is not None
    if not training:
        group = None
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
        if group == _groups.DEFAULT and not is_recording_graph():
            group = _groups.default_group_name()  # spares the library a call back to Python

    given_mean, given_var, share = mean, var, 0.0 if momentum is None else momentum
    if use_batch and not updates:
        given_mean, given_var = None, None
    elif updates and momentum is None and mean is not None and var is not None:
        given_mean, given_var, share = mean.clone(), var.clone(), 1.0

    if inplace and residual is None and _is_invertible(activation, slope):
        output = syncbn_forward_(
            input, weight, bias, given_mean, given_var, use_batch, share, eps, activation, slope,
            group, unbiased,
        )  # fmt: skip
    else:
        output = syncbn_forward(
            input, weight, bias, given_mean, given_var, use_batch, share, eps, activation, slope,
            group, residual, unbiased,
        )  # fmt: skip

    if updates and count is not None:
        batch_share = count_batch(count, momentum)
        if isinstance(batch_share, Tensor):  # the operator has applied a fixed momentum itself
            _average(mean, given_mean, batch_share)
            _average(var, given_var, batch_share)
    return output


def count_batch(count: Tensor, momentum: float | None) -> Tensor | float:
    """Counts one more batch, and returns its share of the running statistics.

    Without a momentum that is a tensor: reading the count would wait for the GPU and break a graph.
    """
    count.add_(1)
    if momentum is None:
        return count.double().reciprocal()
    return momentum


def _average(running: Tensor | None, batch: Tensor | None, share: Tensor) -> None:
    if running is not None and batch is not None:
        running.lerp_(batch, share.to(running.dtype))


def _is_invertible(activation: str, slope: float | None) -> bool:
    if activation in ["leaky_relu", "elu"]:
        return True if slope is None else slope > 0
    return activation == "none"
