"""Problems for the family, and their check against float64."""

from dataclasses import dataclass, field
from functools import partial
from math import prod

import torch

import deformable_references
from support import assert_rounded_from, compute_dtype, evaluate

WILD = [torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 2.0**31, -(2.0**31), 2.0**32]
POSITIONS = {"ms_deform_attn": "sampling_locations", "deform_conv2d": "offset"}


@dataclass
class Problem:
    name: str
    tensors: dict
    constants: dict
    # The most that a position's gradient can be, for a scale of 1.
    steepest: float
    grad_output: torch.Tensor = field(init=False)

    def __post_init__(self):
        first = next(iter(self.tensors.values()))
        meta = {key: t.to("meta") if torch.is_tensor(t) else t for key, t in self.arguments.items()}
        self.grad_output = normal(self.op(**meta).shape, first.device, first.dtype)

    @property
    def op(self):
        return getattr(torch.ops.encoding, self.name)

    @property
    def arguments(self):
        return self.tensors | self.constants

    def results(self, function=None, tensors=None, wanted=None, dtype=None):
        given = self.tensors | {"grad_output": self.grad_output} | (tensors or {})
        grad_output = given.pop("grad_output")
        bound = partial(function or self.op, **self.constants)
        return evaluate(bound, given, grad_output, wanted, dtype)

    def exact(self, tensors=None, wanted=None):
        reference = getattr(deformable_references, self.name)
        return self.results(reference, tensors, wanted, torch.float64)

    def check(self, tensors=None, wanted=None):
        """An error is relative to the sum of the magnitudes of its own terms."""
        position = POSITIONS[self.name]
        signed = self.tensors | {"grad_output": self.grad_output}
        sums = self.exact({key: t.abs() for key, t in signed.items() if key != position}, wanted)
        exact, results = self.exact(wanted=wanted), self.results(None, tensors, wanted)
        for key, got in results.items():
            assert got.dtype == signed.get(key, self.grad_output).dtype, key
            # A corner's weight is right to an ulp of 1, however small it is.
            magnitude = self.steepest if key == position else sums[key] + sums[key].max() / 16
            # Tensor cores take the samples in the input's dtype.
            rounds = self.name == "deform_conv2d" and key in ("output", "weight")
            info = torch.finfo(got.dtype)
            allowance = info.eps / 2 * sums[key] if rounds and got.itemsize == 2 else 0
            try:
                assert_rounded_from(got, exact[key], magnitude, allowance)
            except AssertionError as error:
                raise AssertionError(f"{key}: {error}") from None
        return results


def normal(shape, device, dtype, deviation=1.0):
    """Never beyond three deviations, which bounds the gradients of the positions."""
    return (torch.randn(shape, device=device).clamp(-3, 3) * deviation).to(dtype)


def levels_of(shapes, device, dtype=torch.int64):
    sizes = torch.tensor(shapes, dtype=dtype, device=device).reshape(-1, 2)
    pixels = sizes.prod(1)
    return {"spatial_shapes": sizes, "level_start_index": (pixels.cumsum(0) - pixels).to(dtype)}


def attention_problem(
    device,
    dtype=torch.float32,
    shapes=((9, 13), (5, 7)),
    batch=2,
    queries=None,
    heads=2,
    channels=32,
    points=4,
    spread="near",
    narrow_samples=False,
):
    """Without `queries` it is an encoder's, with one at each pixel."""
    pixels = sum(map(prod, shapes))
    samples = (batch, pixels if queries is None else queries, heads, len(shapes), points)
    noise = torch.randn(*samples, 2, device=device)
    locations = {
        "near": lambda: torch.rand(*samples[:2], 1, 1, 1, 2, device=device) + noise / 16,
        "anywhere": lambda: 0.5 + noise / 2,
        "point": lambda: 0.4 + noise * 0,
        "sixteenths": lambda: (noise * 8).round() / 16 + 0.5,  # often on a pixel or the edge
    }[spread]()
    sample_dtype = dtype if narrow_samples else compute_dtype(dtype)
    tensors = {
        "value": normal((batch, pixels, heads, channels), device, dtype, 0.25),
        "sampling_locations": locations.to(sample_dtype),
        "attention_weights": normal(samples, device, sample_dtype, 1 / 3),
    }
    steepest = channels * max(max(shape) for shape in shapes) / 4
    return Problem("ms_deform_attn", tensors, levels_of(shapes, device), steepest)


def convolution_problem(
    device,
    dtype=torch.float32,
    shape=(2, 16, 9, 13),
    outputs=16,
    kernel_size=(3, 3),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    groups=1,
    heads=1,
    spread="near",
    has_mask=True,
    has_bias=True,
    narrow_samples=False,
):
    batch, channels = shape[:2]
    axes = zip(shape[2:], kernel_size, stride, padding, dilation, strict=True)
    frame = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
    samples = heads * prod(kernel_size)
    noise = torch.randn(batch, samples, 2, *frame, device=device)
    grid = torch.meshgrid(*(torch.arange(n, device=device) for n in frame), indexing="ij")
    offset = {
        "near": lambda: noise * 2,
        "anywhere": lambda: noise * max(shape[2:]) / 3,
        "point": lambda: noise * 0 + 1.25 - torch.stack(grid),
        "sixteenths": lambda: (
            (noise * 2).round() * (noise > 0) + (noise * 8).round() / 16 * (noise < 0)
        ),
    }[spread]()
    sample_dtype = dtype if narrow_samples else compute_dtype(dtype)
    tensors = {
        "input": normal(shape, device, dtype),
        "offset": offset.flatten(1, 2).to(sample_dtype),
        "weight": normal((outputs, channels // groups, *kernel_size), device, dtype, 0.25),
    }
    if has_bias:
        tensors["bias"] = normal((outputs,), device, dtype)
    if has_mask:
        tensors["mask"] = normal((batch, samples, *frame), device, sample_dtype, 1 / 3)
    settings = {"stride": list(stride), "padding": list(padding), "dilation": list(dilation)}
    steepest = channels // heads * (outputs // groups) ** 0.5
    return Problem("deform_conv2d", tensors, settings, steepest)


SPREADS = ["near", "anywhere", "point", "sixteenths"]
