"""Which process group an operator is to use. A torch without torch.distributed has none."""

from typing import Any, cast

import torch
import torch.distributed as dist

from encoding_ops._torch_compat import is_exporting

DEFAULT = "default"


def default_group_name() -> str | None:
    if not dist.is_available() or not dist.is_initialized():
        return None
    return dist.distributed_c10d._get_default_group().group_name


def name_of(group: dist.ProcessGroup | None) -> str | None:
    """A name, unlike the group itself, can be copied, pickled and scripted."""
    if group is None:
        return DEFAULT
    # As in torch, a rank outside the group works alone.
    return None if cast(Any, group) == dist.GroupMember.NON_GROUP_MEMBER else group.group_name


def group_named(name: str | None) -> dist.ProcessGroup | None:
    if name is None or name == DEFAULT:
        return None
    return dist.distributed_c10d._resolve_process_group(cast(Any, name))


def name_for_compiler(name: str | None) -> str | None:
    """Given a group's own name, torch.compile sees the collectives and keeps them in order."""
    if name is None or not torch.compiler.is_dynamo_compiling() or is_exporting():
        return name  # an exported graph will outlive this process and its groups
    own_name = default_group_name() if name == DEFAULT else name
    if own_name is not None and _size_of(own_name) > 1:
        return own_name
    # There is nothing to exchange, but a default group may yet be made.
    return DEFAULT if name == DEFAULT else None


def _size_of(name: str) -> int:
    return dist.distributed_c10d._get_group_size_by_name(cast(Any, name))


# The library asks this operator, since C++ cannot tell which group is the default.
_library = torch.library.Library("encoding_python", "FRAGMENT")
if not hasattr(torch.ops.encoding_python, "default_group"):  # another copy of us may be imported
    _library.define("default_group() -> str?")
    _library.impl("default_group", default_group_name, "CompositeExplicitAutograd")
