"""``inplace_abn.group``: process groups that a rank may sit out for one step."""

from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

# A new group is slow to make, and none outlives the default group that it was made under.
_GROUPS: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


def active_group(active: bool) -> dist.ProcessGroup | None:
    """The group of the ranks that pass True, or None if none does. Every rank must call it."""
    flags = [False] * dist.get_world_size()
    dist.all_gather_object(flags, bool(active))
    if all(flags):
        return dist.group.WORLD
    if not any(flags):
        return None
    ranks = tuple(rank for rank, flag in enumerate(flags) if flag)
    groups = _GROUPS.setdefault(dist.group.WORLD, {})
    if ranks not in groups:
        groups[ranks] = dist.new_group(list(ranks))
    group: dist.ProcessGroup = groups[ranks]
    return group


def set_active_group(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    for layer in module.modules():
        if callable(set_group := getattr(layer, "set_group", None)):
            set_group(group)
