"""One row per operator and mode. test_operators.py runs every shared check on each row."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import correlation_references
import references
from correlation_cases import flownet_options
from encoding_cases import ARGUMENTS
from support import compute_dtype

IMAGE = (0, 2, 3)
POSITIONS = (0, 1)


@dataclass(frozen=True)
class Sample:
    name: str
    label: str
    # (batch, side, dtype) -> the tensor arguments by name, in schema order
    tensors: Callable
    differentiable: tuple[str, ...]
    reference: Callable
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
    needs_pixels: bool = False
    # A gradient is summed with atomics, so it repeats only under deterministic algorithms.
    scatters: bool = False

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
        return {**tensors, **self.options, **by_size}  # torch 2.6 cannot compile |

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
        varying=dict.fromkeys(["input", *extra], IMAGE),
        overwrites="input" if in_place else None,
    )


def _codebook(name, label, **varying):
    """Small values, so that sums in another order stay within the default tolerances."""

    def tensors(batch, side, dtype):
        positions = (batch, side * side)
        every = {
            "assignments": torch.rand(*positions, 3) / 4,
            "x": torch.randn((batch, 4, side, side) if name == "encode" else (*positions, 4)) / 2,
            "codewords": torch.randn(3, 4) / 2,
            "scale": -torch.rand(3),
        }
        return {key: every[key].to(dtype) for key in ARGUMENTS[name]}

    reference = getattr(references, name)
    return Sample(
        name, label, tensors, ARGUMENTS[name], reference, varying=varying, has_products=True
    )


def _rectify(label, in_place=False, **options):
    """After a convolution that keeps the size."""
    geometry = {"kernel_size": [3, 5], "stride": [1, 1], "padding": [1, 2], "dilation": [1, 1]}
    return Sample(
        "_rectify_" if in_place else "rectify",
        label,
        lambda *size: {"output": _image(*size)},
        ("output",),
        references.rectify,
        geometry | options,
        size_options=lambda output: {"input_size": list(output.shape[2:])},
        varying={"output": IMAGE},
        overwrites="output" if in_place else None,
        linear=True,
        needs_pixels=True,
    )


def _correlation_family(name, label, arguments, options, **traits):
    def tensors(batch, side, dtype):
        planes = torch.rand(batch, 2, side, side, dtype=compute_dtype(dtype))
        positions = {"coords": planes * (side + 2) - 1, "flow": 4 * planes - 2}
        return {key: positions.get(key, _image(batch, side, dtype) / 2) for key in arguments}

    reference = getattr(correlation_references, name)
    varying = dict.fromkeys(arguments, IMAGE)
    return Sample(name, label, tensors, arguments, reference, options, varying=varying, **traits)


def _cost_volume(name, label, **options):
    return _correlation_family(name, label, ("input1", "input2"), options, needs_pixels=True)


SAMPLES = [
    _syncbn("train", activation="leaky_relu", slope=0.2),
    _syncbn("train-residual", residual=True, activation="relu"),
    _syncbn("eval-residual", residual=True, training=False),
    _syncbn("train", in_place=True, activation="leaky_relu", slope=0.2),
    _syncbn("eval", in_place=True, training=False, activation="leaky_relu"),
    Sample("moments", "4d", lambda *size: {"input": _image(*size)}, ("input",), references.moments),
    _codebook("encode", "4d", x=IMAGE),
    _codebook("scaled_l2", "3d", x=POSITIONS),
    _codebook("aggregate", "3d", x=POSITIONS, assignments=POSITIONS),
    _rectify("border"),
    _rectify("border", in_place=True),
    _rectify("average", in_place=True, average=True),
    _cost_volume("correlation", "patch", patch_size=[3, 2], dilation_patch=[1, 2]),
    _cost_volume("correlation", "windows", patch_size=[1, 3], kernel_size=[2, 2], stride=[2, 1]),
    _cost_volume("flownet_correlation", "plain", **flownet_options(1, 1, 1, 1, 1)),
    _correlation_family("local_correlation", "random", ("fmap1", "fmap2", "coords"), {"radius": 1}),
    _correlation_family("resample2d", "bilinear", ("input", "flow"), {}, scatters=True),
    _correlation_family("channelnorm", "euclidean", ("input",), {}),
]
