"""The layers of ``encoding.nn.syncbn``, as PyTorch-Encoding has them from 1.0 on."""

# ruff: noqa: ANN401 (keywords are passed on to the base class as they come)

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

import encoding_ops.nn
from encoding_ops.compat._adapters import replica_norm, replicas
from encoding_ops.nn._normalization import count_batch
from encoding_ops.nn.conversion import BATCH_NORMS, rebuild, replace_all


class _LegacyBatchNorm(encoding_ops.nn.SyncBatchNorm):
    _UNBIASED = False
    _SYNC = True
    _seat = None  # a replica's

    def __init__(self, *arguments: Any, unbiased: bool | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.unbiased = self._UNBIASED if unbiased is None else unbiased
        self.sync = self._SYNC

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that the original pickled lacks what only ours, or a newer torch's, has."""
        ours = {"unbiased": self._UNBIASED, "sync": self._SYNC, "group_name": "default"}
        newer = {"activation": "none", "slope": 0.01, "inplace": False, "track_running_stats": True}
        super().__setstate__(ours | newer | state)
        if "num_batches_tracked" not in self._buffers:
            mean = self.running_mean
            count = None if mean is None else mean.new_zeros((), dtype=torch.long)
            self.register_buffer("num_batches_tracked", count)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # In version 1, torch does not insist on num_batches_tracked.
        super()._load_from_state_dict(state_dict, prefix, {**metadata, "version": 1}, *rest)

    def _fused(
        self, input: Tensor, residual: Tensor | None, activation: str, slope: float | None
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
            if self.training and self.sync and self._seat is not None and self._seat.has_peers:
                return self._normalize_with_replicas(input, residual, activation, slope, self._seat)
        group = self.group_name if self.sync else None
        return self._lay_out(
            self._normalize(input, residual, activation, slope, group, self.unbiased)
        )

    def _lay_out(self, output: Tensor) -> Tensor:
        return output.contiguous()

    def _normalize_with_replicas(
        self,
        input: Tensor,
        residual: Tensor | None,
        activation: str,
        slope: float | None,
        seat: replicas.Seat,
    ) -> Tensor:
        self._check_input_dim(input)
        statistics = replica_norm.shared_statistics(input, seat)
        output = replica_norm.normalize(
            input, statistics, self.weight, self.bias, self.eps, activation, slope, residual
        )
        mean, var, count = self._statistics()
        if self.track_running_stats and mean is not None and var is not None and count is not None:
            share = count_batch(count, self.momentum)
            replica_norm.update_running(mean, var, statistics, share, self.unbiased)
        return self._lay_out(output)

    def _absorb(self, norm: nn.Module) -> None:
        super()._absorb(norm)
        self.sync = self.sync or isinstance(norm, nn.SyncBatchNorm)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.size(1) != self.num_features:
            raise RuntimeError(
                f"{type(self).__name__}: expected input to be of shape "
                f"[N, {self.num_features}, *], got {list(input.shape)}"
            )


class SyncBatchNorm(_LegacyBatchNorm):
    """Synchronizes the replicas of ``nn.DataParallel``, or else the default process group."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        sync: bool = True,
        activation: str = "none",
        slope: float = 0.01,
        inplace: bool = True,
        **options: Any,
    ) -> None:
        inplace = inplace and activation != "none"
        super().__init__(
            num_features, eps, momentum, activation=activation, slope=slope, inplace=inplace,
            **options,
        )  # fmt: skip
        self.sync = bool(sync)

    def _replicate_for_data_parallel(self) -> nn.Module:
        replica: nn.Module = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        seat = replicas.enrol(self, replica)
        # The first replica has the wrapped layer's own buffers. On its device, so may the others.
        tracks = self.track_running_stats and seat.rank == 0
        vars(replica).update(_seat=seat, group_name=None, track_running_stats=tracks)
        return replica

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, skip_classes: Iterable[type] = ()
    ) -> nn.Module:
        """Replaces every batch normalization with this class, except inside ``skip_classes``."""

        def convert(layer: _NormBase) -> nn.Module:
            converted = rebuild(layer, cls)
            converted.sync = True
            return converted

        return replace_all(
            "convert_sync_batchnorm", module, BATCH_NORMS, convert, tuple(skip_classes)
        )


class AffineFourth(SyncBatchNorm):
    """:class:`SyncBatchNorm` with the positional arguments of torch's layers."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine=affine, **options)


class BatchNorm1d(AffineFourth):
    _TORCH_CLASS = nn.BatchNorm1d


class BatchNorm2d(AffineFourth):
    pass


class BatchNorm3d(AffineFourth):
    _TORCH_CLASS = nn.BatchNorm3d


class DistSyncBatchNorm(_LegacyBatchNorm):
    """Synchronizes ``process_group``, or else the default group if there is one."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, process_group=process_group, **options)


class BatchNorm(_LegacyBatchNorm):
    """FastFCN's: torch's batch normalization, for input of any rank. It never synchronizes."""

    _UNBIASED = True
    _SYNC = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **options)

    def _lay_out(self, output: Tensor) -> Tensor:
        return output
