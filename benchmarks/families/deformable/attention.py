"""Attention's inputs, and the forms of it that are timed beside ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops import functional
from harness.timing import Sample


class Levels:
    """Each of its forms of attention takes value, locations and weights."""

    def __init__(self, shapes: Sequence[tuple[int, int]], device: str) -> None:
        self.shapes = list(shapes)
        self.counts = [prod(shape) for shape in shapes]
        self.sizes = torch.tensor(shapes, device=device)
        self.starts = torch.tensor([0, *self.counts[:-1]], device=device).cumsum(0)

    def ours(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return functional.ms_deform_attn(value, self.sizes, self.starts, locations, weights)

    def by_grid_sample(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        """What the projects run without their extension. It needs one dtype for all."""
        planes = value.permute(0, 2, 3, 1).flatten(0, 1).split(self.counts, 2)
        grids = (2 * locations - 1).to(value.dtype).transpose(1, 2).flatten(0, 1).unbind(2)
        samples = [
            F.grid_sample(plane.unflatten(2, shape), grid, align_corners=False)
            for plane, shape, grid in zip(planes, self.shapes, grids, strict=True)
        ]
        factors = weights.to(value.dtype).transpose(1, 2).flatten(0, 1).flatten(2)[:, None]
        sums = (torch.cat(samples, 3) * factors).sum(3)
        return sums.reshape(len(value), -1, sums.shape[2]).transpose(1, 2).contiguous()

    def by_deformops(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        from deformops.registry import msda

        output: Tensor = msda(value, self.sizes, self.starts, locations, weights.flatten(3))
        return output.flatten(2)

    def off_the_edges(self, sample: Sample) -> Sample:
        """For checks. A location's gradient jumps between cells, so there rounding decides it."""
        value, locations, weights = sample.inputs
        sides = self.sizes.flip(1)[:, None]
        pixels = locations.detach().double() * sides - 0.5
        pixels = pixels.floor() + (pixels % 1).clamp(0.001, 0.999)
        moved = ((pixels + 0.5) / sides).to(locations.dtype).requires_grad_()
        return Sample([value, moved, weights], sample.grad_output)

    def pixel_centres(self) -> Tensor:
        """(S, 2), as x and y from 0 to 1."""
        axes = [[(torch.arange(n) + 0.5) / n for n in shape[::-1]] for shape in self.shapes]
        grids = [
            torch.stack(torch.meshgrid(*pair, indexing="xy"), 2).flatten(0, 1) for pair in axes
        ]
        return torch.cat(grids).to(self.sizes.device)


@dataclass(frozen=True)
class Attention:
    shapes: Sequence[tuple[int, int]]
    batch: int
    queries: int | None  # None for an encoder, which has one at each pixel
    dtype: torch.dtype = torch.float32
    heads: int = 8
    channels: int = 32
    points: int = 4
    deviation: float = 2  # of a sample from its query's centre, in pixels of its level
    narrow_samples: bool = True  # whether locations and weights have `dtype`, and not float32

    @property
    def label(self) -> str:
        kind = "encoder" if self.queries is None else f"decoder of {self.queries:,}"
        return f"{kind}, {str(self.dtype).removeprefix('torch.')}"

    def sample(self, levels: Levels) -> Sample:
        device = levels.sizes.device
        if self.queries is None:
            centres = levels.pixel_centres().expand(self.batch, -1, -1)
        else:
            centres = torch.rand(self.batch, self.queries, 2, device=device)
        each = (*centres.shape[:2], self.heads, len(self.shapes), self.points)
        moves = (
            torch.randn(*each, 2, device=device) * self.deviation / levels.sizes.flip(1)[:, None]
        )
        weights = torch.randn(each, device=device).flatten(3).softmax(3).view(each)
        value = torch.randn(
            self.batch, sum(levels.counts), self.heads, self.channels, device=device
        )
        sample_dtype = self.dtype if self.narrow_samples else torch.float32
        inputs = [
            value.to(self.dtype),
            (centres[:, :, None, None, None] + moves).to(sample_dtype),
            weights.to(sample_dtype),
        ]
        grad_output = torch.randn(*each[:2], self.heads * self.channels, device=device)
        return Sample([tensor.requires_grad_() for tensor in inputs], grad_output.to(self.dtype))
