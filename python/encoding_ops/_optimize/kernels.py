"""Runs layers as our operators. Those for norms have the signature of ``deferred.Kernel``."""

# ruff: noqa: ANN401 (the norms are other libraries' classes)

import functools
from typing import Any

import torch
from torch import Tensor, nn

from encoding_ops._optimize import report
from encoding_ops.nn.fusion import fuse_into_torch_layer

# `_op` is what calling an overload calls, which spares every layer a Python frame.
_SYNCBN_FORWARD = torch.ops.encoding.syncbn_forward.default._op
_SYNCBN_TRACK = torch.ops.encoding._syncbn_track.default._op
_SYNCBN_OVERWRITE = torch.ops.encoding._syncbn_overwrite.default._op
_MAX_POOL = torch.ops.encoding._max_pool.default
_MIN_POOLED_ELEMENTS = 1 << 20  # for fewer, the host's time decides
_MAX_POOLED_IMAGE = 1 << 28  # safely within the operator's limit
# Such a mode sees the result of every torch function, and may keep even a private one.
_has_function_mode = torch._C._is_torch_function_mode_enabled


@functools.lru_cache(maxsize=1024)
def _reads_own_registries(kind: Any) -> bool:
    """Whether a layer's tensors can be taken from its dictionaries, which is much faster."""
    names = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    return kind.__getattr__ is nn.Module.__getattr__ and not any(hasattr(kind, n) for n in names)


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
    kind: Any = type(norm)
    if not is_usual or not _reads_own_registries(kind):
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


def max_pool(layer: Any, x: Tensor) -> Tensor | None:
    """Ours for ``MaxPool2d``, where it is faster: on a GPU, for a large channels-last input."""
    if not x.is_cuda or x.numel() < _MIN_POOLED_ELEMENTS or not x.is_floating_point():
        return None
    if x.layout is not torch.strided or x.dim() != 4 or x.size(1) % 8 or x.is_contiguous():
        return None
    options = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    size, stride, padding, dilation = map(_on_both_axes, options)
    is_plain = dilation == 1 and not layer.ceil_mode and not layer.return_indices
    fits = 0 < stride <= size <= min(15, *x.shape[2:]) and 0 <= padding <= size // 2
    fits &= x.numel() // len(x) < _MAX_POOLED_IMAGE
    if not (is_plain and fits and x.is_contiguous(memory_format=torch.channels_last)):
        return None
    report.note_substitute("max_pool2d")
    output: Tensor = _MAX_POOL(x, size, stride, padding)[0]
    return output


def _on_both_axes(option: object) -> int:
    """-1 if they differ."""
    match option:
        case int(value) | [int(value)]:
            return value
        case [int(value), other] if value == other:
            return value
    return -1
