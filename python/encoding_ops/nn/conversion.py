"""Swaps the batch normalization layers of a model for SyncBatchNorm, and back."""

import copy
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from encoding_ops.nn._norm_base import (
    TORCH_CLASSES,
    NormBase,
    NormHandle,
    has_torch_forward,
    qualified_name,
)
from encoding_ops.nn.syncbn import PlainBatchNorm, SyncBatchNorm, SyncBatchNormAct

_Layer = TypeVar("_Layer", bound=_NormBase)

BATCH_NORMS = (_BatchNorm, NormBase)
_ORIGIN = "_converted_from"  # a key of TORCH_CLASSES
_SYNC_ATTRIBUTES = ("process_group", "group_name", "inplace", _ORIGIN)
_TIMM_FORWARDS = {
    f"timm.layers.norm_act.{name}.forward" for name in ("BatchNormAct2d", "SyncBatchNormAct")
}
_REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


def convert_sync_batchnorm(
    module: nn.Module, process_group: dist.ProcessGroup | None = None
) -> nn.Module:
    """Replaces every batch normalization layer in ``module`` with a :class:`SyncBatchNorm`.

    Each is still an instance of the ``BatchNorm1d``, ``2d`` or ``3d`` that it replaces, except
    that timm's ``BatchNormAct2d`` becomes a layer with such a child, and keeps its activation. The
    new layers hold the same parameter and buffer objects, so optimizers and frozen weights are
    unaffected. They also keep their hooks and their train or eval mode.

    Args:
        module: A model, or a single layer.
        process_group: The ranks to synchronize with. With None, a layer that has a group keeps it,
            and the others use the default group.

    Returns:
        ``module``, changed in place, or its replacement if it is such a layer itself.

    Raises:
        ValueError: If a layer overrides ``forward``, is parametrized, or is lazy and has not run
            yet. The model is then unchanged.
    """

    def convert(layer: _NormBase) -> nn.Module:
        converted = rebuild(layer, SyncBatchNormAct if _has_act_child(layer) else SyncBatchNorm)
        if isinstance(layer, SyncBatchNorm):
            converted.group_name, converted.inplace = layer.group_name, layer.inplace
        elif isinstance(layer, nn.SyncBatchNorm):
            converted.process_group = layer.process_group
        if process_group is not None:
            converted.process_group = process_group
        return converted

    return replace_all("convert_sync_batchnorm", module, BATCH_NORMS, convert, also=_has_act_child)


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Replaces every :class:`SyncBatchNorm` in ``module`` with a layer of stock torch operators.

    A layer that was converted from ``BatchNorm1d``, ``2d`` or ``3d`` and has no activation becomes
    that class again, and one of timm's its ``BatchNormAct2d``. Any other becomes a
    :class:`PlainBatchNorm`, which keeps the activation and takes a residual. What is kept, returned
    and raised is as in :func:`convert_sync_batchnorm`.

    Args:
        module: A model, or a single layer.
    """

    def revert(layer: _NormBase) -> nn.Module:
        if isinstance(layer, SyncBatchNormAct):
            return _revert_to_timm(layer)
        origin = getattr(layer, _ORIGIN, None)
        if origin is None or getattr(layer, "activation", "none") != "none":
            return rebuild(layer, PlainBatchNorm)
        reverted = rebuild(layer, TORCH_CLASSES[origin])
        del reverted.activation, reverted.slope
        return reverted

    return replace_all(
        "revert_sync_batchnorm", module, (SyncBatchNorm,), revert, also=_has_act_child
    )


def _has_act_child(layer: nn.Module) -> bool:
    """Whether it is a norm that goes on to call ``drop`` and ``act``: timm's, or ours for it."""
    forward = type(layer).forward
    is_known = qualified_name(forward) in _TIMM_FORWARDS or forward is SyncBatchNormAct.forward
    return is_known and "forward" not in vars(layer) and {"drop", "act"} <= layer._modules.keys()


def _revert_to_timm(layer: SyncBatchNormAct) -> nn.Module:
    from timm.layers.norm_act import BatchNormAct2d

    reverted: nn.Module = rebuild(layer, BatchNormAct2d)
    del reverted.activation, reverted.slope, reverted.norm
    return reverted


def rebuild(layer: _NormBase, new_class: type[_Layer]) -> _Layer:
    """A ``new_class`` with the parameters, buffers, hooks and settings of ``layer``."""
    rebuilt = new_class(layer.num_features, device="meta")
    for name, value in vars(layer).items():
        if name not in _SYNC_ATTRIBUTES:
            # The hook tables are shared, because handles remove hooks from those very objects.
            vars(rebuilt)[name] = copy.copy(value) if name in _REGISTRIES else value
    if isinstance(rebuilt, NormBase):
        if origin := _origin_of(layer):
            vars(rebuilt)[_ORIGIN] = origin
        rebuilt._present()
    return rebuilt


def _origin_of(layer: _NormBase) -> str | None:
    if isinstance(layer, NormBase):
        return getattr(layer, _ORIGIN, None)
    return next((name for name, kind in TORCH_CLASSES.items() if isinstance(layer, kind)), None)


def _adopt_load_hooks(layer: nn.Module) -> None:
    """These hooks alone name their module, by a weak reference that would die with the old one."""
    for hook in layer._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            vars(hook)["module"] = weakref.ref(layer)


def replace_all(
    caller: str,
    root: nn.Module,
    kinds: tuple[type[_NormBase], ...],
    replace: Callable[[_NormBase], nn.Module],
    skip: tuple[type, ...] = (),
    also: Callable[[nn.Module], bool] = lambda _: False,
) -> nn.Module:
    """Replaces each layer of those ``kinds``, except in subtrees of the classes to ``skip``.

    A layer that overrides ``forward`` is refused, unless ``also`` says that ``replace`` knows it.
    """
    skipped = {module for module in root.modules() if isinstance(module, skip)}
    modules = list(root.named_modules(memo=skipped))
    # Every replacement is made before any is installed, so that a refusal changes nothing.
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in modules:
        if isinstance(layer, kinds) and _is_whole_norm(layer):
            if reason := _obstacle(layer, also(layer)):
                raise ValueError(
                    f"{caller}: cannot replace {name or 'the module'} "
                    f"({type(layer).__name__}): {reason}"
                )
            replacements[layer] = replace(layer)

    for replacement in replacements.values():
        _adopt_load_hooks(replacement)
    for _, parent in modules:
        # named_children() would skip a layer that is registered twice.
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])
    return replacements.get(root, root)


def _is_whole_norm(layer: _NormBase) -> bool:
    """A handle goes with its layer. A layer that a tool has frozen no longer is a batch norm."""
    if isinstance(layer, NormBase):
        return layer._replacement() is None
    return not isinstance(layer, NormHandle)


def _obstacle(layer: _NormBase, is_known: bool) -> str | None:
    is_ours = getattr(layer.forward, "__func__", None) is NormBase.forward
    if not is_known and not is_ours and not has_torch_forward(layer):
        return "it overrides forward"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy; run the model once first"
    if is_parametrized(layer):
        return "it is parametrized"
    return None
