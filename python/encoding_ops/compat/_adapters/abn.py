"""The layers of ``inplace_abn``."""

import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from encoding_ops import _groups
from encoding_ops.compat._adapters.abn_functions import activation_named, scale_of
from encoding_ops.nn._normalization import normalize


class ABN(_NormBase):
    """Batch normalization and an activation.

    Like the original it is no ``_BatchNorm``, so converters do not drop its activation.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
    ) -> None:
        if isinstance(track_running_stats, str):  # version 1.0 had the activation here
            raise TypeError(
                f"{type(self).__name__}: expected track_running_stats to be a bool, got "
                f"{track_running_stats!r}. Pass activation and activation_param by keyword."
            )
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.activation = activation
        self.activation_param = activation_param

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize("ABN", x, False, None)

    def _normalize(self, caller: str, x: Tensor, inplace: bool, group: str | None) -> Tensor:
        weight: Tensor | None = self.weight
        return normalize(
            x,
            None,
            weight=scale_of(weight, self.eps) if inplace else weight,
            bias=self.bias,
            mean=self.running_mean,
            var=self.running_var,
            count=self.num_batches_tracked,
            training=self.training,
            tracks=self.track_running_stats,
            momentum=None if self.momentum is None else float(self.momentum),
            eps=float(self.eps),
            group=group,
            unbiased=True,
            activation=activation_named(caller, self.activation, inplace),
            slope=float(self.activation_param),
            inplace=inplace,
        )

    def extra_repr(self) -> str:
        common: str = super().extra_repr()  # type: ignore[no-untyped-call]
        parameter = f"[{self.activation_param}]" if self.activation in ("leaky_relu", "elu") else ""
        return f"{common}, activation={self.activation}{parameter}"


class InPlaceABN(ABN):
    """Overwrites its input, and scales by |weight| + eps."""

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize("InPlaceABN", x, True, None)


class InPlaceABNSync(ABN):
    """:class:`InPlaceABN` over ``group``, or else over the default group if there is one."""

    __jit_unused_properties__ = ["group"]  # noqa: RUF012

    group_name: str | None = _groups.DEFAULT  # a layer that the original pickled has none

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, activation, activation_param
        )
        self.group = group

    @property
    def group(self) -> dist.ProcessGroup | None:
        return _groups.group_named(self.group_name)

    @group.setter
    def group(self, group: dist.ProcessGroup | None) -> None:
        self.group_name = _groups.name_of(group)

    def set_group(self, group: dist.ProcessGroup | None) -> None:
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize("InPlaceABNSync", x, True, self.group_name)
