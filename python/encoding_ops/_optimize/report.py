"""Collects what optimized models do as they run, while someone asks."""

from dataclasses import dataclass, field

from torch import nn


@dataclass(eq=False)
class Listener:
    fusions: dict[nn.Module, str] = field(default_factory=dict)
    substitutes: set[str] = field(default_factory=set)


LISTENERS: list[Listener] = []


def note_fusion(norm: nn.Module, has_residual: bool, activation: str, then: object) -> None:
    outcome = "norm" + " + residual" * has_residual
    if activation != "none":
        outcome += f" + {activation}"
    elif then is not None:
        outcome += f", then {getattr(then, '__name__', type(then).__name__)}"
    for listener in LISTENERS:
        listener.fusions[norm] = outcome


def note_substitute(name: str) -> None:
    for listener in LISTENERS:
        listener.substitutes.add(name)
