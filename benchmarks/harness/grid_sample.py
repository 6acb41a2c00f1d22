"""torch's grid_sample, which is the peer of the warps in two families."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.draw import Draw
from harness.flows import pixel_grid
from harness.random_shapes import Problem
from harness.rows import steps_row
from harness.table import OURS, Row
from harness.timing import Function, Sample

GRID_SAMPLE = "grid_sample"


def sampling_grid(positions: Tensor, frame: torch.Size) -> Tensor:
    """From x and y in pixels, along dimension 1, to the grid of grid_sample(align_corners=True)."""
    height, width = frame
    x, y = positions.unbind(1)
    return torch.stack([x * (2 / (width - 1)) - 1, y * (2 / (height - 1)) - 1], -1)


def grid_of(flow: Tensor) -> Tensor:
    height, width = flow.shape[2:]
    return sampling_grid(pixel_grid(1, height, width, flow.device) + flow, flow.shape[2:])


def sample_with_border(input: Tensor, grid: Tensor) -> Tensor:
    """Works in the dtype of the grid."""
    warped = F.grid_sample(input.to(grid.dtype), grid, padding_mode="border", align_corners=True)
    return warped.to(input.dtype)


def with_ready_grid(sample: Sample, dtype: torch.dtype = torch.float32) -> Sample:
    """Replaces the flow, so that the peer's time leaves out making the grid."""
    input, flow = sample.inputs
    return Sample([input, grid_of(flow.detach()).to(dtype).requires_grad_()], sample.grad_output)


def cpu_warp_row(name: str, warp: Function, sample: Sample, rounds: int = 15) -> Row:
    steps = {
        OURS: partial(sample.step, warp),
        GRID_SAMPLE: partial(with_ready_grid(sample).step, sample_with_border),
    }
    return steps_row(name, steps, rounds)


def warp_problem(warp: Function, exact: Function, draw: Draw) -> Problem:
    shape = draw.shape(cost=2)
    input, (flow, kind) = draw.maps(shape), draw.flow(shape)
    return Problem(
        draw.describe(shape, kind),
        [input, flow],
        warp,
        GRID_SAMPLE,
        sample_with_border,
        baseline_inputs=[input, grid_of(flow.detach()).requires_grad_()],
        exact=exact,
        deterministic=draw.deterministic(),
    )
