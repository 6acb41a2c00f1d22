"""Which methods of a module are worth rewriting."""

# ruff: noqa: ANN401 (mypy takes a module's class for unhashable, and these are cached by it)

import inspect
from abc import ABCMeta
from collections.abc import Iterable
from types import FunctionType
from typing import Any, Generic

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
    functions = _methods_of(kind)
    if reason := _obstacle(module, kind, functions.values()):
        return (), [f"{kind.__name__} {reason}"]
    reasons = []
    children = module._modules.items()
    holders = {name for name, child in children if child is not None and _has_norms(child)}
    layers = [layer for child in module.children() for layer in _unpacked(child)]
    is_sequence = isinstance(module, nn.Sequential)
    has_a_part = is_sequence or any(is_norm(layer) or is_activation(layer) for layer in layers)

    plan = []
    for name, function in functions.items():
        mentioned = inspect.unwrap(function).__code__.co_names
        fuses = (
            bool(holders)
            and not is_norm(module)
            and (name == "forward" or not holders.isdisjoint(mentioned))
        )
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


def _obstacle(module: nn.Module, kind: Any, functions: Iterable[FunctionType]) -> str | None:
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "is a script or a graph"
    if is_parametrized(module):
        return "is parametrized"
    if (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        return "pickles in a way of its own"
    own_bases = [base for base in kind.__mro__ if base not in (object, Generic)]
    if type(kind) not in (type, ABCMeta) or any("__init_subclass__" in vars(b) for b in own_bases):
        return "runs code for each subclass"
    for function in functions:
        names = function.__code__.co_names
        if "super" in names and ("type" in names or "__class__" in names):
            return "asks for the super() of its instance's class"
    return None


def meant_for_quantization(model: nn.Module) -> set[nn.Module]:
    """Eager quantization finds what to fuse and to swap by the exact class."""

    def is_marked(module: nn.Module) -> bool:
        has_stub = any(type(child).__name__ == "QuantStub" for child in module.children())
        return has_stub or type(module).__module__.startswith("torch.ao.")

    return {inner for module in filter(is_marked, model.modules()) for inner in module.modules()}


def _has_norms(module: nn.Module) -> bool:
    return any(map(is_norm, module.modules()))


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
