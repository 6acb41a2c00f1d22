"""One row per operator and mode. test_operators.py runs every shared check on each row."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import references
from support import compute_dtype


@dataclass(frozen=True)
class Sample:
    name: str
    label: str
    # (batch, side, dtype) -> the tensor arguments by name, in schema order
    tensors: Callable
    differentiable: tuple[str, ...]
    reference: Callable
    options: dict = field(default_factory=dict)
    # The tensors whose first and last two sizes are `batch` and `side`.
    images: tuple[str, ...] = ("input",)
    overwrites: str | None = None

    @property
    def op(self):
        return getattr(torch.ops.encoding, self.name).default

    def make(self, device, dtype=torch.float32, batch=2, side=5):
        tensors = {name: t.to(device) for name, t in self.tensors(batch, side, dtype).items()}
        for name in self.differentiable:
            tensors[name].requires_grad_()
        return tensors

    def bind(self, function):
        """`function` as one from tensors to a tuple, with an overwritten argument copied first."""

        def call(**tensors):
            if self.overwrites:
                tensors[self.overwrites] = tensors[self.overwrites].clone()
            result = function(**tensors, **self.options)
            return result if isinstance(result, tuple) else (result,)

        return call

    def __str__(self):
        return f"{self.name}-{self.label}"


def _image(batch, side, dtype):
    return torch.randn(batch, 4, side, side).to(dtype)


def _normalization(batch, side, dtype):
    wide = compute_dtype(dtype)
    return {
        "input": _image(batch, side, dtype),
        "weight": torch.rand(4, dtype=wide) + 0.5,
        "bias": torch.randn(4, dtype=wide) / 4,
        "running_mean": torch.randn(4, dtype=wide) / 4,
        "running_var": torch.rand(4, dtype=wide) + 0.5,
    }


def _syncbn(label, residual=False, in_place=False, **options):
    extra = ("residual",) if residual else ()
    return Sample(
        "syncbn_forward_" if in_place else "syncbn_forward",
        label,
        lambda *size: _normalization(*size) | {name: _image(*size) for name in extra},
        ("input", "weight", "bias", *extra),
        references.syncbn_forward,
        options,
        images=("input", *extra),
        overwrites="input" if in_place else None,
    )


SAMPLES = [
    _syncbn("train", activation="leaky_relu", slope=0.2),
    _syncbn("train-residual", residual=True, activation="relu"),
    _syncbn("eval-residual", residual=True, training=False),
    _syncbn("train", in_place=True, activation="leaky_relu", slope=0.2),
    _syncbn("eval", in_place=True, training=False, activation="leaky_relu"),
    Sample("moments", "4d", lambda *size: {"input": _image(*size)}, ("input",), references.moments),
]
