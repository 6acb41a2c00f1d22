"""A batch norm that has been called and has not run yet, in case more can be fused into it.

Rewritten methods pass a ``Deferred`` from one call or addition to the next, in place of a tensor.
Every other use goes through ``force``. ``lifetimes.py`` decides where that is needed.
"""

# ruff: noqa: ANN401 (a model's variables may hold anything)

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from encoding_ops._optimize import report

# Takes the norm, its input, an activation, a slope, a residual, and whether the input is private.
Kernel = Callable[[Any, Tensor, str, float | None, Tensor | None, bool], Tensor]


class Deferred:
    """``norm(tensor) + residual``, or with no norm just ``tensor``."""

    __slots__ = "is_private", "kernel", "norm", "residual", "tensor"

    kernel: Kernel

    def __init__(self, tensor: Tensor, is_private: bool) -> None:
        self.tensor = tensor
        self.is_private = is_private  # nothing else refers to the tensor, to read or change it
        self.norm: nn.Module | None = None
        self.residual: Tensor | None = None

    def run(self, activation: str = "none", slope: float | None = None, then: Any = None) -> Tensor:
        """Gives the result, and from then on that same tensor. ``then`` is what asks for it."""
        was_private, self.is_private = self.is_private, False
        if (norm := self.norm) is not None:
            if report.LISTENERS:
                report.note_fusion(norm, self.residual is not None, activation, then)
            self.tensor = self.kernel(
                norm, self.tensor, activation, slope, self.residual, was_private
            )
            self.norm = self.residual = None
        return self.tensor

    def take_residual(self, other: Any) -> bool:
        own = self.tensor
        # With another dtype or layout, the stock sum's might not be this one's.
        fits = (
            self.norm is not None
            and self.residual is None
            and type(other) is Tensor
            and (other.shape, other.stride(), other.dtype, other.device)
            == (own.shape, own.stride(), own.dtype, own.device)
        )
        if fits:
            self.residual = other
        return fits


def force(value: Any, then: Any = None) -> Any:
    return value.run(then=then) if type(value) is Deferred else value


def hold(value: Any, owner: nn.Module, *children: str) -> Any:
    """Comes before those children run. They may change in place any tensor that they can reach."""
    if type(value) is not Deferred or value.norm is None:
        return value
    if not value.is_private or value.residual is not None:
        return value.run()
    if value.norm.training and any(_may_update(owner, name, value.norm) for name in children):
        return value.run()
    return value


def _may_update(owner: nn.Module, child: str, norm: nn.Module) -> bool:
    """Whether calling that child may update the norm's statistics, which would swap two updates."""
    module = owner._modules.get(child)
    if module is None:
        return vars(owner).get(child) is not None  # such as a bound method
    mean = norm._buffers.get("running_mean")
    return any(
        inner is norm or (mean is not None and inner._buffers.get("running_mean") is mean)
        for inner in module.modules()
    )


def add(left: Any, right: Any) -> Any:
    if type(right) is Deferred and right.norm is not None:
        left = force(left)
        if right.take_residual(left):
            return right
    right = force(right)
    if type(left) is Deferred and left.take_residual(right):
        return left
    return force(left) + right


def add_in_place(left: Any, right: Any) -> Any:
    right = force(right)
    # No alias can miss the change to a result that does not exist yet.
    if type(left) is Deferred and left.take_residual(right):
        return left
    left = force(left)
    left += right
    return left
