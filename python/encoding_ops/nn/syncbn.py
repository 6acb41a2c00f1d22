"""Batch normalization layers with a residual and an activation."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from encoding_ops import _groups
from encoding_ops.nn._norm_base import NormBase
from encoding_ops.nn._normalization import add_and_activate, normalize


class SyncBatchNorm(NormBase):
    """``activation(batch_norm(input) + residual)``, with statistics over a process group.

    It has the arguments and the state_dict of ``torch.nn.SyncBatchNorm``, and adds the last three
    below. Unlike that layer it also trains on the CPU, scripts, and compiles as one graph. See
    docs/syncbn.md#the-layer.

    Args:
        process_group: The ranks to synchronize with. None means the default group, if one exists
            when the layer is called.
        activation: "none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish" or "gelu".
        slope: leaky_relu's slope (default 0.01) or elu's alpha (default 1).
        inplace: Use :func:`syncbn_forward_`, which overwrites the input and keeps only the output
            for backward. It has no effect with a residual, or with an activation that cannot be
            inverted: any but leaky_relu and elu with a positive slope.
    """

    __jit_unused_properties__ = [*NormBase.__jit_unused_properties__, "process_group"]  # noqa: RUF012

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
        return _groups.group_named(self.group_name)

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup | None) -> None:
        self.group_name = _groups.name_of(group)

    def _fused(
        self, input: Tensor, residual: Tensor | None, activation: str, slope: float | None
    ) -> Tensor:
        return self._normalize(input, residual, activation, slope, self.group_name, True)

    def _normalize(
        self,
        input: Tensor,
        residual: Tensor | None,
        activation: str,
        slope: float | None,
        group: str | None,
        unbiased: bool,
    ) -> Tensor:
        weight, bias = self._affine()
        mean, var, count = self._statistics()
        return normalize(
            input,
            residual,
            weight=weight,
            bias=bias,
            mean=mean,
            var=var,
            count=count,
            training=self.training,
            tracks=self.track_running_stats,
            momentum=None if self.momentum is None else float(self.momentum),
            eps=float(self.eps),
            group=group,
            unbiased=unbiased,
            activation=activation,
            slope=slope,
            inplace=self.inplace,
        )

    # Module.__getattr__ would add a tenth to a small layer's time. But pruning, parametrizations
    # and DataParallel take tensors out of their registries.

    def _affine(self) -> tuple[Tensor | None, Tensor | None]:
        if not torch.jit.is_scripting():
            own = self._parameters
            if "weight" in own and "bias" in own:
                return own["weight"], own["bias"]
        return self.weight, self.bias

    def _statistics(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if not torch.jit.is_scripting():
            own = self._buffers
            if "running_mean" in own and "running_var" in own and "num_batches_tracked" in own:
                return own["running_mean"], own["running_var"], own["num_batches_tracked"]
        return self.running_mean, self.running_var, self.num_batches_tracked

    def _absorb(self, norm: nn.Module) -> None:
        super()._absorb(norm)
        if isinstance(norm, nn.SyncBatchNorm) and norm.process_group is not None:
            self.process_group = norm.process_group

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")


class SyncBatchNormAct(SyncBatchNorm):
    """What :func:`convert_sync_batchnorm` makes of timm's ``BatchNormAct2d``.

    It normalizes as :class:`SyncBatchNorm` does, and then calls that layer's ``drop`` and ``act``.
    """

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        output: Tensor = self.act(self.drop(self._forward(input, residual)))  # type: ignore[operator]
        return output


class PlainBatchNorm(NormBase):
    """What :class:`SyncBatchNorm` computes in one process, from stock torch operators only.

    :func:`revert_sync_batchnorm` uses it where no torch layer would do. It takes the arguments of
    ``torch.nn.BatchNorm2d``, and these two.

    Args:
        activation: "none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish" or "gelu".
        slope: leaky_relu's slope (default 0.01) or elu's alpha (default 1).
    """

    def _fused(
        self, input: Tensor, residual: Tensor | None, activation: str, slope: float | None
    ) -> Tensor:
        return add_and_activate(self._batch_norm(input), residual, activation, slope)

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

    def _can_stand_for(self, norm: nn.Module) -> bool:
        return not isinstance(norm, nn.SyncBatchNorm)
