"""What a row of the operator table holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

IMAGE = (0, 2, 3)
POSITIONS = (0, 1)


@dataclass(frozen=True)
class Sample:
    name: str
    label: str
    # (batch, side, dtype) -> the tensor arguments by name, in schema order
    tensors: Callable
    differentiable: tuple[str, ...]  # empty if the operator has no derivative
    reference: Callable
    # (name, Hypothesis's draw, dtype): checks one random problem against the reference
    check_random: Callable
    options: dict = field(default_factory=dict)
    # tensors -> the further options that follow from their sizes
    size_options: Callable | None = None
    # The dimensions that follow `batch` and `side`. The first tensor decides device and dtype.
    varying: dict[str, tuple[int, ...]] = field(default_factory=lambda: {"input": IMAGE})
    overwrites: str | None = None
    # A linear operator saves no tensor, and is its own derivative.
    linear: bool = False
    # Matrix products give float32 under autocast, and may keep 16 bits of each operand of 16-bit x.
    has_products: bool = False
    # A convolution takes autocast's dtype, and may round the samples of a 16-bit input to it.
    convolves: bool = False
    needs_pixels: bool = False
    # A gradient is summed with atomics, so it repeats only under deterministic algorithms.
    scatters: bool = False
    # A tensor that backward needs, if the first differentiable one is not kept.
    saves: str | None = None
    # The arguments that are lists, each with the names that `tensors` gives its members.
    lists: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The size of the result depends on values, so the host may wait for it.
    data_dependent: bool = False
    # False if ONNX export refuses the call, by name.
    exports_to_onnx: bool = True
    # The terms of the sums of products in one pixel's results, for an operator that has them.
    terms_per_pixel: int = 0
    # Where encoding_ops.functional differs: the operator's arguments -> the function's, and how
    # many of the outputs it returns.
    function_arguments: Callable = dict
    function_outputs: int | None = None

    @property
    def op(self):
        return getattr(torch.ops.encoding, self.name).default

    @property
    def public_name(self):
        """An inner operator reports errors under the name of the one that it serves."""
        return self.name.strip("_") if self.name.startswith("_") else self.name

    def make(self, device, dtype=torch.float32, batch=2, side=5):
        tensors = {name: t.to(device) for name, t in self.tensors(batch, side, dtype).items()}
        for name in self.differentiable:
            tensors[name].requires_grad_()
        return tensors

    def arguments(self, tensors):
        by_size = self.size_options(**tensors) if self.size_options else {}
        arguments = {**tensors, **self.options, **by_size}  # torch 2.6 cannot compile |
        for name, members in self.lists.items():
            arguments[name] = [arguments.pop(member) for member in members]
        return arguments

    def bind(self, function):
        """`function` as one from tensors to a tuple, with an overwritten argument copied first."""

        def call(**tensors):
            if self.overwrites:
                tensors[self.overwrites] = tensors[self.overwrites].clone()
            result = function(**self.arguments(tensors))
            return result if isinstance(result, tuple) else (result,)

        return call

    def __str__(self):
        return f"{self.name}-{self.label}"


def image(batch, side, dtype):
    return torch.randn(batch, 4, side, side).to(dtype)
