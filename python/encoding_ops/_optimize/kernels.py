"""Runs each kind of norm as one fused operator. All have the signature of ``deferred.Kernel``."""

# ruff: noqa: ANN401 (the norms are other libraries' classes)

from typing import Any

import torch
from torch import Tensor, nn

from encoding_ops.nn.fusion import fuse_into_torch_layer

_SYNCBN_FORWARD = torch.ops.encoding.syncbn_forward.default
_SYNCBN_TRACK = torch.ops.encoding._syncbn_track.default
_SYNCBN_OVERWRITE = torch.ops.encoding._syncbn_overwrite.default
# Such a mode sees the result of every torch function, and may keep even a private one.
_has_function_mode = torch._C._is_torch_function_mode_enabled


def torch_norm(
    norm: Any,
    x: Tensor,
    activation: str,
    slope: float | None,
    residual: Tensor | None,
    is_private: bool,
) -> Tensor:
    """At a batch of 1 the host's time decides, so the usual cases go straight to the operator."""
    parameters, buffers = norm._parameters, norm._buffers
    training, momentum = norm.training, norm.momentum
    mean, var = buffers.get("running_mean"), buffers.get("running_var")
    count = buffers.get("num_batches_tracked")
    tracks = norm.track_running_stats and not (mean is None or var is None or count is None)
    # Parametrizations and DataParallel take tensors out of their registries.
    is_usual = tracks and "weight" in parameters and "bias" in parameters and momentum is not None
    if is_usual and training:
        counts_here = count.dtype is torch.int64 and count.is_cuda == x.is_cuda and not count.dim()
        is_usual = counts_here and not isinstance(norm, nn.SyncBatchNorm)
    if not is_usual:
        return fuse_into_torch_layer(norm, x, activation, slope, residual)
    norm._check_input_dim(x)
    weight, bias, eps = parameters["weight"], parameters["bias"], norm.eps
    output: Tensor = x
    if training:
        output, _ = _SYNCBN_TRACK(
            x, weight, bias, mean, var, count, momentum, eps, activation, slope, None, residual
        )
    elif is_private and not torch.is_grad_enabled() and not _has_function_mode():
        _SYNCBN_OVERWRITE(x, weight, bias, mean, var, eps, activation, slope, residual)
    else:
        output = _SYNCBN_FORWARD(
            x, weight, bias, mean, var, False, 0.0, eps, activation, slope, None, residual
        )
    return output


def our_norm(
    norm: Any,
    x: Tensor,
    activation: str,
    slope: float | None,
    residual: Tensor | None,
    is_private: bool,
) -> Tensor:
    output: Tensor = norm._fused(x, residual, activation, slope)
    return output


def frozen_norm(
    norm: Any,
    x: Tensor,
    activation: str,
    slope: float | None,
    residual: Tensor | None,
    is_private: bool,
) -> Tensor:
    weight, bias, mean, var = norm.weight, norm.bias, norm.running_mean, norm.running_var
    tensors = (x, weight, bias) if residual is None else (x, weight, bias, residual)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        # DDP overwrites buffers at each forward, even before a backward.
        weight, bias = weight.clone(), bias.clone()
    elif is_private and not _has_function_mode():
        _SYNCBN_OVERWRITE(x, weight, bias, mean, var, norm.eps, activation, slope, residual)
        return x
    output: Tensor = _SYNCBN_FORWARD(
        x, weight, bias, mean, var, False, 0.0, norm.eps, activation, slope, None, residual
    )
    return output
