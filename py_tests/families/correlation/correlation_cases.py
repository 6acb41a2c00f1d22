"""Random problems for the correlation family, and their comparison with float64."""

from functools import cached_property, partial

import pytest
import torch
from torch.testing import assert_close

import correlation_references
from flows import pixel_grid, smooth_flow
from support import (
    LAYOUTS,
    assert_matches,
    compute_dtype,
    deterministic_algorithms,
    evaluate,
    in_layout,
)

POSITION_ARGUMENTS = ("coords", "flow")

each_channel_count = pytest.mark.parametrize("channels", [1, 3, 20, 32, 196, 256, 600])


def _motion_boundaries(grid, size):
    x, y = grid.split(1, 1)
    stripe = ((x + y / 2) // 7) % 3 - 1
    return grid + smooth_flow(grid, 1, 8) + stripe * size * 0.3


# From the pixel grid and the (width, height) of the sampled map, to the positions sampled.
MOTIONS = {
    "still": lambda grid, size: grid,
    "whole_pixels": lambda grid, size: grid + torch.randint_like(grid, -2, 3),
    "half_pixels": lambda grid, size: grid + torch.randint_like(grid, -4, 5) / 2,
    "jitter": lambda grid, size: grid + 0.1 + 0.8 * torch.rand_like(grid),
    "smooth": lambda grid, size: grid + smooth_flow(grid, 4, 16),
    "boundaries": _motion_boundaries,
    "random": lambda grid, size: torch.rand_like(grid) * (size + 12) - 6,
    "converging": lambda grid, size: (size // 2 + 0.3).expand_as(grid),
    "leaving": lambda grid, size: 4 * grid - 1.5 * size + smooth_flow(grid, 1, 8),
}


def positions(motion, shape, sampled_frame, device, dtype):
    """Multiples of 1/1024, so that adding a pixel's index is exact in float32."""
    batch, _, height, width = shape
    size = torch.tensor(sampled_frame[::-1], device=device)[:, None, None]
    scale = size / torch.tensor([width, height], device=device)[:, None, None]
    moved = MOTIONS[motion](pixel_grid(batch, height, width, device) * scale, size)
    return ((moved * 1024).round() / 1024).to(compute_dtype(dtype))


class Problem:
    """A call and its incoming gradient. Both may be edited until the first check."""

    references = correlation_references
    slopes = POSITION_ARGUMENTS  # their gradients are differences, so an Inf may become a NaN

    def __init__(self, name, tensors, options, draw):
        self.name, self.tensors, self.options = name, tensors, options
        self.function = partial(getattr(torch.ops.encoding, name), **options)
        self.features = next(iter(tensors.values()))
        shape = self.function(**{key: t.to("meta") for key, t in tensors.items()}).shape
        self.grad_output = draw(shape, device=self.features.device, dtype=self.features.dtype)

    @cached_property
    def exact(self):
        reference = partial(getattr(self.references, self.name), **self.options)
        with deterministic_algorithms(False):  # torch's ordered scatter is slow
            return evaluate(reference, self.tensors, self.grad_output, dtype=torch.float64)

    @cached_property
    def magnitudes(self):
        """Of the results whose error is not relative to their largest value."""
        return {}

    def tensor(self, key):
        return self.grad_output if key == "grad_output" else self.tensors[key]

    def run(self, changes=None, wanted=None):
        """The output and the gradients, with `changes` in place of some tensors."""
        tensors = self.tensors | {"grad_output": self.grad_output} | (changes or {})
        grad_output = tensors.pop("grad_output")
        return evaluate(self.function, tensors, grad_output, wanted)

    def check_format(self, output, first):
        assert output.is_contiguous() or self.name == "resample2d"

    def check(self, changes=None, wanted=None):
        results = self.run(changes, wanted)
        assert results["output"].dtype == self.features.dtype
        self.check_format(results["output"], next(iter((self.tensors | (changes or {})).values())))
        for key, got in results.items():
            exact = self.exact[key]
            if key in self.slopes:
                got, exact = (t.where(t.isfinite(), torch.nan) for t in (got, exact))
            try:
                assert_matches(got, exact, self.magnitudes.get(key))
            except AssertionError as error:
                strides = {name: t.stride() for name, t in (changes or {}).items()}
                raise AssertionError(f"{key} of {self.name}, strides {strides}: {error}") from None

    def in_layout(self, layout):
        """The changes that put the feature maps in `layout`."""
        maps = self.tensors.keys() - POSITION_ARGUMENTS
        return {key: in_layout(self.tensors[key], layout) for key in maps}

    def check_both_layouts(self, wanted=None):
        for layout in LAYOUTS:
            self.check(self.in_layout(layout), wanted)

    def check_striding(self, striding):
        """With each tensor alone at those strides, and then all of them."""
        changes = {key: striding(self.tensor(key)) for key in [*self.tensors, "grad_output"]}
        for key, tensor in changes.items():
            self.check({key: tensor})
        self.check(changes)

    def check_each_gradient_alone(self):
        for key in self.tensors:
            self.check_both_layouts(wanted=[key])

    def check_with_one(self, value, key):
        """Puts `value` in the middle of the last image of one tensor, far from any padding."""
        tensor = self.tensor(key)
        tensor[(-1, *(size // 2 for size in tensor.shape[1:]))] = value
        assert not all(result.isfinite().all() for result in self.exact.values())
        self.check_both_layouts()

    def check_repeats(self):
        first, *others = (self.run() for _ in range(5))
        assert_close(others, [first] * len(others), rtol=0, atol=0)


def _two_maps(name, shape, device, dtype=torch.float32, draw=torch.randn, **options):
    tensors = {key: draw(shape, device=device, dtype=dtype) for key in ("input1", "input2")}
    return Problem(name, tensors, options, draw)


correlation_problem = partial(_two_maps, "correlation")
flownet_problem = partial(_two_maps, "flownet_correlation")


def flownet_options(*values):
    names = ("pad_size", "kernel_size", "max_displacement", "stride1", "stride2")
    return dict(zip(names, values, strict=True))


def local_problem(
    shape, device, dtype=torch.float32, draw=torch.randn, motion="smooth", frame2=None, radius=4
):
    frame2 = frame2 or shape[2:]
    tensors = {
        "fmap1": draw(shape, device=device, dtype=dtype),
        "fmap2": draw((*shape[:2], *frame2), device=device, dtype=dtype),
        "coords": positions(motion, shape, frame2, device, dtype),
    }
    return Problem("local_correlation", tensors, {"radius": radius}, draw)


def resample_problem(
    shape, device, dtype=torch.float32, draw=torch.randn, motion="smooth", **options
):
    start, end = (positions(name, shape, shape[2:], device, dtype) for name in ("still", motion))
    tensors = {"input": draw(shape, device=device, dtype=dtype), "flow": end - start}
    return Problem("resample2d", tensors, options, draw)


def norm_problem(shape, device, dtype=torch.float32, draw=torch.randn, **options):
    return Problem("channelnorm", {"input": draw(shape, device=device, dtype=dtype)}, options, draw)
