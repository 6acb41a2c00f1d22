"""Lets a layer's replicas in one call of ``nn.DataParallel`` meet, each from its own thread.

torch tells a replica neither who its peers are nor that one has failed. Both can be learned from
``torch.nn.parallel.replicate``, which copies each module once for every device, and only then
links the copies into trees, parents first.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch._utils import ExceptionWrapper
from torch.nn.modules.module import register_module_module_registration_hook

# The last resort, for a peer that is never called or that waits at another layer.
TIMEOUT_SECONDS = 300.0

_changed = threading.Condition()
_latest = threading.local()  # `copy`: weak references to the last layer copied, and to its copy


@dataclass
class _Progress:
    """How far one replica of the whole model has come."""

    finished_calls: int = 0
    failure: ExceptionWrapper | None = None

    def finish_call(self, *_: object) -> None:
        failed = sys.exc_info()[1] is not None
        with _changed:
            self.failure = ExceptionWrapper(where="in another replica") if failed else None
            self.finished_calls += 1
            _changed.notify_all()


class _Message:
    """A tensor for a thread that may use another device or stream."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def read(self, device: torch.device) -> Tensor:
        if self._stream is not None:
            reader = torch.cuda.current_stream(self.tensor.device)
            if reader != self._stream:
                reader.wait_stream(self._stream)
                self.tensor.record_stream(reader)
        return self.tensor.to(device)


@dataclass
class _Round:
    parts: dict[int, _Message] = field(default_factory=dict)
    result: _Message | None = None


@dataclass
class _Team:
    """The replicas of one layer."""

    members: list[_Progress] = field(default_factory=list)
    round: _Round = field(default_factory=_Round)


@dataclass
class Seat:
    """One replica's place among those of its layer."""

    team: _Team
    rank: int

    @property
    def has_peers(self) -> bool:
        return len(self.team.members) > 1

    def all_reduce(self, part: Tensor, merge: Callable[[Tensor], Tensor]) -> Tensor:
        """``merge`` of all replicas' stacked parts. Autograd records the whole exchange."""
        if torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "SyncBatchNorm: the replicas of DataParallel cannot meet during backward, so the "
                "layer cannot be inside a checkpoint"
            )
        with _changed:
            current = self.team.round
            current.parts[self.rank] = _Message(part)
            try:
                if len(current.parts) == len(self.team.members):
                    device = current.parts[0].tensor.device
                    parts = [current.parts[rank].read(device) for rank in sorted(current.parts)]
                    current.result = _Message(merge(torch.stack(parts)))
                    self.team.round = _Round()
                    _changed.notify_all()
                result = self._wait_for(current)
            finally:
                del current.parts[self.rank]
        return result.read(part.device)

    def _wait_for(self, current: _Round) -> _Message:
        _changed.wait_for(lambda: current.result or self._departed_peers(), TIMEOUT_SECONDS)
        if current.result is not None:
            return current.result
        departed = self._departed_peers()
        for peer in departed:
            if peer.failure is not None:
                peer.failure.reraise()  # DataParallel reports only the first replica's error
        if departed:
            raise RuntimeError("SyncBatchNorm: another replica returned without calling this layer")
        absent = [rank for rank in range(len(self.team.members)) if rank not in current.parts]
        raise RuntimeError(
            f"SyncBatchNorm: replicas {absent} did not call this layer within "
            f"{TIMEOUT_SECONDS:g} s. All must run at once, and call their layers in one order."
        )

    def _departed_peers(self) -> list[_Progress]:
        own = self.team.members[self.rank]
        return [peer for peer in self.team.members if peer.finished_calls > own.finished_calls]


_seats: "weakref.WeakKeyDictionary[nn.Module, Seat]" = weakref.WeakKeyDictionary()
_roots: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()
_watched: "weakref.WeakKeyDictionary[nn.Module, _Progress]" = weakref.WeakKeyDictionary()


def enrol(layer: nn.Module, replica: nn.Module) -> Seat:
    """Seats a new copy of ``layer`` with those that the same ``replicate`` call has made."""
    _follow_links()
    team = _unlinked_team(layer) or _Team()
    seat = _seats[replica] = Seat(team, rank=len(team.members))
    team.members.append(_watch(replica))  # it is the whole model, until it gets a parent
    _latest.copy = weakref.ref(layer), weakref.ref(replica)
    return seat


def _unlinked_team(layer: nn.Module) -> _Team | None:
    if not hasattr(_latest, "copy"):
        return None
    origin, sibling = (reference() for reference in _latest.copy)
    if origin is not layer or sibling is None:
        return None
    is_linked = sibling._parameters or getattr(sibling, "_former_parameters", None)
    return None if is_linked else _seats[sibling].team


@functools.cache
def _follow_links() -> None:
    register_module_module_registration_hook(_on_link)


def _on_link(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # Any module comes by here, even one whose __getattr__ does not work yet.
    if child is None or not vars(parent).get("_is_replica"):
        return
    _roots[child] = _roots.get(parent) or weakref.ref(parent)
    if (seat := _seats.get(child)) and (root := _roots[child]()) is not None:
        seat.team.members[seat.rank] = _watch(root)


def _watch(replica: nn.Module) -> _Progress:
    if replica not in _watched:
        progress = _watched[replica] = _Progress()
        for table in ("_forward_hooks", "_forward_hooks_always_called"):
            vars(replica)[table] = vars(replica)[table].copy()  # it was the original's own
        replica.register_forward_hook(progress.finish_call, always_call=True)
    return _watched[replica]
