"""Fuses a residual and an activation into any norm module, from the caller's side."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from encoding_ops import _groups
from encoding_ops._torch_compat import is_recording_graph, under_torch_func
from encoding_ops.nn._norm_base import NormBase, has_hooks, has_torch_forward
from encoding_ops.nn._normalization import add_and_activate, check_activation, normalize


def batch_norm_act(
    norm: nn.Module,
    input: Tensor,
    activation: str = "none",
    slope: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes ``activation(norm(input) + residual)``, in one kernel if ``norm`` is a batch norm.

    The module stays what it is: a local norm stays local, and a synchronized one synchronized. If
    it is anything else, has hooks or is being traced by FX, it is called, and stock operators add
    the rest. So tools may freeze, convert or replace it at any time. See
    docs/syncbn.md#batch_norm_act.

    Args:
        norm: Any module. torch's batch norms and ours are fused.
        input: What ``norm`` would be called with.
        activation: "none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish" or "gelu".
        slope: leaky_relu's slope (default 0.01) or elu's alpha (default 1).
        residual: Added before the activation. It is fused if it has the shape and dtype of
            ``input``.
    """
    check_activation("batch_norm_act", activation)
    if _kernel_takes(input, residual) and not has_hooks(norm):
        if isinstance(norm, NormBase) and _only_normalizes(norm):
            return norm._fused(input, residual, activation, slope)
        if isinstance(norm, _BatchNorm) and has_torch_forward(norm):
            return fuse_into_torch_layer(norm, input, activation, slope, residual)
    return add_and_activate(norm(input), residual, activation, slope)


def _kernel_takes(input: Tensor, residual: Tensor | None) -> bool:
    if not isinstance(input, Tensor):  # a proxy of FX
        return False
    if input.device.type not in ("cpu", "cuda") or not input.is_floating_point():
        return False
    if residual is None:
        return True
    return isinstance(residual, Tensor) and (residual.shape, residual.dtype) == (
        input.shape,
        input.dtype,
    )


def _only_normalizes(norm: NormBase) -> bool:
    return "norm" not in norm._modules and "forward" not in norm.__dict__


def fuse_into_torch_layer(
    norm: _BatchNorm, input: Tensor, activation: str, slope: float | None, residual: Tensor | None
) -> Tensor:
    norm._check_input_dim(input)
    mean, var = norm.running_mean, norm.running_var
    if norm.training and not (is_recording_graph() or under_torch_func()):
        mean, var = _unversioned(mean), _unversioned(var)
    return normalize(
        input,
        residual,
        weight=norm.weight,
        bias=norm.bias,
        mean=mean,
        var=var,
        count=norm.num_batches_tracked,
        training=norm.training,
        tracks=norm.track_running_stats,
        momentum=norm.momentum,
        eps=norm.eps,
        group=_groups.name_of(norm.process_group) if isinstance(norm, nn.SyncBatchNorm) else None,
        unbiased=True,
        activation=activation,
        slope=slope,
        inplace=False,
    )


def _unversioned(statistic: Tensor | None) -> Tensor | None:
    """The same memory, for an update that autograd does not count.

    torch's own layer saves its running statistics for backward and never counts their updates. A
    counted one would fail the backward of an earlier, unfused call of the same layer.
    """
    return None if statistic is None else statistic.data
