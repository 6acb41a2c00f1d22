"""Batch normalization layers with a residual and an activation."""

from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from encoding_ops._torch_compat import is_exporting
from encoding_ops.functional import syncbn_forward, syncbn_forward_

_ACTIVATIONS = ("none", "relu", "leaky_relu", "elu", "silu")


class _ActivatedBatchNorm(_BatchNorm):
    activation: str
    slope: float | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "none",
        slope: float | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"{type(self).__name__}: expected activation to be one of "
                f"{', '.join(_ACTIVATIONS)}, got {activation!r}"
            )
        self.activation = activation
        self.slope = None if slope is None else float(slope)

    def extra_repr(self) -> str:
        common: str = super().extra_repr()  # type: ignore[no-untyped-call]
        slope = "" if self.slope is None else f", slope={self.slope}"
        return f"{common}, activation={self.activation!r}{slope}"


class SyncBatchNorm(_ActivatedBatchNorm):
    """``activation(batch_norm(input) + residual)``, with statistics over a process group.

    It has the arguments and state_dict of ``torch.nn.SyncBatchNorm``. Unlike that layer it also
    trains on CPU, scripts, and compiles as one graph. The input is (N, C, *).

    Args:
        process_group: The ranks to synchronize with. None means the default group, if one exists
            when the layer is called.
        activation: "none", "relu", "leaky_relu", "elu" or "silu".
        slope: leaky_relu's slope (default 0.01) or elu's alpha (default 1).
        inplace: Overwrite the input and keep only the output for backward. It has no effect with
            a residual or an activation that cannot be inverted (relu, silu, slope <= 0).
    """

    __jit_unused_properties__ = ["process_group"]  # noqa: RUF012

    # A name, unlike the group itself, can be copied, pickled and scripted.
    group_name: str | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "none",
        slope: float | None = None,
        inplace: bool = False,
    ) -> None:
        torch_arguments = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*torch_arguments, activation=activation, slope=slope)
        self.inplace = inplace
        self.process_group = process_group

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        if self.group_name is None or self.group_name == "default":
            return None
        return dist.distributed_c10d._resolve_process_group(cast(Any, self.group_name))

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup | None) -> None:
        if group is None:
            self.group_name = "default"
        elif cast(Any, group) == dist.GroupMember.NON_GROUP_MEMBER:
            self.group_name = None  # as in torch, a rank outside the group works alone
        else:
            self.group_name = group.group_name

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        mean, var, count = self.running_mean, self.running_var, self.num_batches_tracked
        if mean is None or var is None or (self.training and not self.track_running_stats):
            return self._normalize(input, residual, None, None, True, 0.0)
        if not self.training:
            return self._normalize(input, residual, mean, var, False, 0.0)

        assert count is not None
        if self.momentum is None:
            # Averaged with tensors: reading the count would wait for the GPU and break a graph.
            batch_mean, batch_var = mean.clone(), var.clone()
            output = self._normalize(input, residual, batch_mean, batch_var, True, 1.0)
            share = (count + 1).double().reciprocal().to(mean.dtype)
            mean.lerp_(batch_mean, share)
            var.lerp_(batch_var, share)
        else:
            output = self._normalize(input, residual, mean, var, True, float(self.momentum))
        count.add_(1)
        return output

    def _normalize(
        self,
        input: Tensor,
        residual: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        use_batch: bool,
        momentum: float,
    ) -> Tensor:
        weight, bias, eps = self.weight, self.bias, float(self.eps)
        activation, slope = self.activation, self.slope
        group = self._group() if self.training else None
        if self.inplace and residual is None and self._invertible():
            return syncbn_forward_(
                input, weight, bias, mean, var, use_batch, momentum, eps, activation, slope, group
            )
        return syncbn_forward(
            input, weight, bias, mean, var, use_batch, momentum, eps, activation, slope, group,
            residual,
        )  # fmt: skip

    def _group(self) -> str | None:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
            if self.group_name == "default":
                return _default_group_name()
        return self.group_name

    def _invertible(self) -> bool:
        if self.activation in ["leaky_relu", "elu"]:
            slope = self.slope
            return True if slope is None else slope > 0
        return self.activation == "none"

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")


def _default_group_name() -> str | None:
    if is_exporting() or torch.jit.is_tracing():
        return "default"  # the graph will outlive this process
    if dist.is_initialized():
        # With a group's own name, the compiler sees the collectives and keeps them in order.
        return dist.distributed_c10d._get_default_group().group_name
    # A compiled graph must notice a later group. Eager mode is spared the failing lookup.
    return "default" if torch.compiler.is_compiling() else None


class PlainBatchNorm(_ActivatedBatchNorm):
    """What :class:`SyncBatchNorm` computes in one process, from stock torch operators only.

    ``revert_sync_batchnorm`` uses it where no torch layer would do. It takes the arguments of
    ``torch.nn.BatchNorm2d``, plus ``activation`` and ``slope``.
    """

    def _batch_norm(self, input: Tensor) -> Tensor:
        mean, var, count = self.running_mean, self.running_var, self.num_batches_tracked
        weight, bias, eps = self.weight, self.bias, float(self.eps)
        if mean is None or (self.training and not self.track_running_stats):
            return F.batch_norm(input, None, None, weight, bias, True, 0.0, eps)
        momentum = 0.0
        if self.training and count is not None:
            count.add_(1)
            momentum = 1 / float(count) if self.momentum is None else float(self.momentum)
        return F.batch_norm(input, mean, var, weight, bias, self.training, momentum, eps)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        z = self._batch_norm(input)
        if residual is not None:
            z = z + residual.to(z.dtype)
        slope = self.slope
        if self.activation == "leaky_relu":
            return F.leaky_relu(z, 0.01 if slope is None else slope)
        if self.activation == "elu":
            return F.elu(z, 1.0 if slope is None else slope)
        if self.activation == "silu":
            return F.silu(z)
        return F.relu(z) if self.activation == "relu" else z
