"""``inplace_abn.functions``, and the ``functions.py`` of the 0.x copies inside other projects."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from encoding_ops import _groups
from encoding_ops.nn._normalization import normalize

ACT_RELU, ACT_LEAKY_RELU, ACT_ELU, ACT_NONE = "relu", "leaky_relu", "elu", "none"


def scale_of(weight: Tensor | None, eps: float) -> Tensor | None:
    """|weight| + eps. ``abs`` has no gradient at 0, where TResNet starts some of its weights."""
    if weight is None:
        return None
    return torch.where(weight < 0, -weight, weight) + eps


def activation_named(caller: str, activation: str, inplace: bool) -> str:
    """Our name for an activation of version 1."""
    if activation == "identity":
        return "none"
    if activation in ["leaky_relu", "elu"] or (activation == "relu" and not inplace):
        return activation
    names = "leaky_relu, elu, identity" if inplace else "relu, leaky_relu, elu, identity"
    raise ValueError(f"{caller}: expected activation to be one of {names}, got '{activation}'")


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
) -> Tensor:
    activation = activation_named("inplace_abn", activation, inplace=True)
    return _overwrite(
        x, weight, bias, running_mean, running_var, training, momentum, eps, activation,
        activation_param, None,
    )  # fmt: skip


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    activation = activation_named("inplace_abn_sync", activation, inplace=True)
    return _overwrite(
        x, weight, bias, running_mean, running_var, training, momentum, eps, activation,
        activation_param, _groups.name_of(group),
    )  # fmt: skip


class Version0:
    """The two functions of 0.1, which take any layout, and whose elu has no parameter."""

    @staticmethod
    def inplace_abn(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_var: Tensor,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
        activation: str = ACT_LEAKY_RELU,
        slope: float = 0.01,
    ) -> Tensor:
        return _overwrite(
            x.contiguous(), weight, bias, running_mean, running_var, training, momentum, eps,
            *_old_activation("inplace_abn", activation, slope), None,
        )  # fmt: skip

    @staticmethod
    def inplace_abn_sync(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_var: Tensor,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
        activation: str = ACT_LEAKY_RELU,
        slope: float = 0.01,
        equal_batches: bool = True,  # the ranks always exchange their counts
    ) -> Tensor:
        return _overwrite(
            x.contiguous(), weight, bias, running_mean, running_var, training, momentum, eps,
            *_old_activation("inplace_abn_sync", activation, slope), _groups.DEFAULT,
        )  # fmt: skip


def _old_activation(caller: str, activation: str, slope: float) -> tuple[str, float]:
    if activation == ACT_RELU:
        # Checkpoints were trained without it, so applying it would change their results.
        warnings.warn(f"{caller}: 'relu' is not applied, as in inplace_abn 0.x", stacklevel=3)
        return ACT_NONE, slope
    if activation not in (ACT_LEAKY_RELU, ACT_ELU, ACT_NONE):
        raise ValueError(
            f"{caller}: expected activation to be one of leaky_relu, elu, none, got {activation!r}"
        )
    return activation, 1.0 if activation == ACT_ELU else slope


def _overwrite(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str,
    slope: float,
    group: str | None,
) -> Tensor:
    return normalize(
        x,
        None,
        weight=scale_of(weight, eps),
        bias=bias,
        mean=mean,
        var=var,
        count=None,
        training=training,
        tracks=True,
        momentum=float(momentum),
        eps=float(eps),
        group=group,
        unbiased=True,
        activation=activation,
        slope=float(slope),
        inplace=True,
    )
