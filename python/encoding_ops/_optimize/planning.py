"""Which methods of a module are worth rewriting."""

# ruff: noqa: ANN401 (mypy takes a module's class for unhashable, and these are cached by it)

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from encoding_ops._optimize import methods
from encoding_ops._optimize.classes import Plan
from encoding_ops._optimize.layers import is_activation, is_norm
from encoding_ops._optimize.substitutes import SUBSTITUTED_NAMES

_WORTHWHILE = {"add", "add_in_place", "call_function", "substitute"}
_COLLECTIONS = nn.ModuleList, nn.ModuleDict


def plan_for(module: nn.Module, kind: Any) -> tuple[Plan, list[str]]:
    """The methods to rewrite, and why any others are left alone. ``kind`` is its own class."""
    if reason := _obstacle(module, kind):
        return (), [f"{kind.__name__} {reason}"]
    children = module._modules.items()
    norms_of = {name: _norms_in(child) for name, child in children if child is not None}
    all_norms = [norm for norms in norms_of.values() for norm in norms]
    reasons = []
    holders = {name for name, norms in norms_of.items() if norms and not is_norm(module)}
    if len(set(all_norms)) < len(all_norms):
        # Deferring one call past another would swap their updates of the running statistics.
        reasons.append(f"{kind.__name__} holds one norm under two names")
        holders = set()
    layers = [layer for child in module.children() for layer in _unpacked(child)]
    is_sequence = isinstance(module, nn.Sequential)
    has_a_part = is_sequence or any(is_norm(layer) or is_activation(layer) for layer in layers)

    plan = []
    for name, function in _methods_of(kind).items():
        mentioned = inspect.unwrap(function).__code__.co_names
        fuses = bool(holders) and (name == "forward" or not holders.isdisjoint(mentioned))
        if not fuses and SUBSTITUTED_NAMES.isdisjoint(mentioned):
            continue
        try:
            used = methods.rewrite(kind, function, fuses).helpers_used
        except methods.UnsafeError as error:
            reasons.append(f"{kind.__name__}.{name} {error}")
            continue
        if used & _WORTHWHILE or (has_a_part and "call" in used):
            plan.append((name, fuses))
    return tuple(plan), reasons


def _obstacle(module: nn.Module, kind: Any) -> str | None:
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "is a script or a graph"
    if is_parametrized(module):
        return "is parametrized"
    if (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        return "pickles in a way of its own"
    return None


def _norms_in(module: nn.Module) -> list[nn.Module]:
    return [inner for _, inner in module.named_modules(remove_duplicate=False) if is_norm(inner)]


def _unpacked(module: nn.Module) -> list[nn.Module]:
    return list(module.children()) if isinstance(module, _COLLECTIONS) else [module]


def _methods_of(kind: Any) -> dict[str, FunctionType]:
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if isinstance(value, FunctionType)
        and isinstance(inspect.unwrap(value), FunctionType)
        and not name.startswith("__")
        and (name not in vars(nn.Module) or name == "forward")
        and value is not nn.Module.forward
    }
