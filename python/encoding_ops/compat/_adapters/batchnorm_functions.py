"""The batch normalization of ``encoding.functions``, from all generations."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from encoding_ops import functional

Queues = Mapping[str, Any] | None


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return functional.moments(x)


def sum_square(input: Tensor) -> tuple[Tensor, Tensor]:
    mean, mean_square = functional.moments(input)
    count = input.numel() // max(input.size(1), 1)
    return mean * count, mean_square * count


def normalization(
    input: Tensor, mean: Tensor, inv_std: Tensor, gamma: Tensor, beta: Tensor
) -> Tensor:
    per_channel = [input.size(1)] + [1] * (input.dim() - 2)
    gain = gamma.reshape(per_channel) * inv_std.reshape(per_channel)
    centred = input - mean.reshape(per_channel)
    return beta.reshape(per_channel).addcmul(centred, gain).to(input.dtype).contiguous()


def batchnormtrain(input: Tensor, mean: Tensor, std: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return normalization(input, mean, std.reciprocal(), gamma, beta)


def dist_syncbatchnorm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    eps: float,
    momentum: float,
    training: bool,
    process_group: dist.ProcessGroup | None,
) -> Tensor:
    group = "default" if process_group is None else process_group.group_name
    return functional.syncbn_forward(
        x, gamma, beta, running_mean, running_var, training, momentum, eps, group=group,
        unbiased=False,
    ).contiguous()  # fmt: skip


class LocalBatchNorm:
    """``syncbatchnorm`` or ``inp_syncbatchnorm``. From March 2021, they return three tensors."""

    def __init__(self, *, in_place: bool, returns_running: bool) -> None:
        self.__name__ = "inp_syncbatchnorm" if in_place else "syncbatchnorm"
        self._in_place = in_place
        self._returns_running = returns_running

    def __call__(
        self,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        extra: Queues,
        sync: bool = True,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
        activation: str = "none",
        slope: float = 0.01,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        if sync and extra and (not extra.get("is_master", True) or extra.get("worker_ids")):
            raise RuntimeError(
                f"{self.__name__}: expected extra to name no other devices, because its queues "
                "are not used. To synchronize, use encoding.nn.SyncBatchNorm."
            )
        operator = functional.syncbn_forward_ if self._in_place else functional.syncbn_forward
        y = operator(
            x, gamma, beta, running_mean, running_var, training, momentum, eps, activation, slope,
            unbiased=False,
        ).contiguous()  # fmt: skip
        return (y, running_mean, running_var) if self._returns_running else y
