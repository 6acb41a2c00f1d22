"""Seeded choices of sizes, formats and flows that are unusual but plausible."""

import math
import random

import torch
from torch import Tensor

from harness.flows import between_pixels, pixel_grid, smooth_flow
from harness.formats import (
    BFLOAT_LAST,
    BFLOAT_NCHW,
    FLOAT_LAST,
    FLOAT_NCHW,
    HALF_NCHW,
    Shape,
    label,
)
from harness.sizes import capped

# The most work in one problem, in elements moved or multiplied.
BUDGETS = {"cpu": 1 << 23, "cuda": 1 << 27}
COMMON_CHANNELS = (1, 2, 3, 3, 4, 16, 32, 64, 128, 256, 256, 512, 2048)
FORMATS = (FLOAT_NCHW, FLOAT_NCHW, FLOAT_NCHW, FLOAT_LAST, BFLOAT_LAST, HALF_NCHW)
FLOWS = ("smooth", "smooth", "fast", "noisy", "collapsing", "leaving")


class Draw(random.Random):
    """The choices for one problem. They depend only on the seed and the device's budget."""

    def __init__(self, seed: str, device: str) -> None:
        super().__init__(seed)
        torch.manual_seed(self.getrandbits(32))
        self.device = device
        self.budget = capped(BUDGETS[device], 1 << 14)
        self.form = self.choice(FORMATS)

    def avoid_float16(self) -> None:
        """For sums and means over a large map, which leave its range."""
        if self.form == HALF_NCHW:
            self.form = BFLOAT_NCHW

    def size(self, least: float, most: float) -> int:
        """Log-uniform, so that each order of magnitude is as likely as the next."""
        return round(math.exp(self.uniform(math.log(least), math.log(max(least, most)))))

    def shape(self, cost: float = 1, channels: int | None = None) -> Shape:
        """Of a batch of maps, where each element takes `cost` out of the budget."""
        while True:
            common = self.random() < 0.6
            depth = channels or (self.choice(COMMON_CHANNELS) if common else self.size(1, 1024))
            height = self.size(2, 2160)
            width = max(2, round(height * self.uniform(0.75, 1.8)))
            fitting = self.budget / (cost * depth * height * width)
            if fitting >= 1 or height * width == 4:  # or a costly problem might find no shape
                # Tiny maps may be the crops of many boxes.
                most = 100_000 if height < 16 and self.random() < 0.5 else 128
                return self.size(1, min(most, fitting)), depth, height, width

    def maps(self, shape: Shape) -> Tensor:
        return self.form.random(shape, self.device).requires_grad_()

    def describe(self, shape: Shape, *details: str) -> str:
        return ", ".join([label(shape), self.form.name, *details])

    def flow(self, shape: Shape) -> tuple[Tensor, str]:
        """In float32, with its description."""
        batch, _, height, width = shape
        grid, kind = pixel_grid(batch, height, width, self.device), self.choice(FLOWS)
        if kind == "noisy":
            flow = torch.randn_like(grid) * width / 8
        elif kind == "collapsing":
            flow = grid.mean((2, 3), keepdim=True) / 2 - grid
        else:
            deviation = width / {"smooth": 100, "fast": 10, "leaving": 0.5}[kind]
            flow = smooth_flow(grid, deviation, spacing=max(height // 4, 1))
        return between_pixels(flow).requires_grad_(), f"{kind} flow"

    def deterministic(self) -> bool:
        """For an operator that then takes other kernels on the GPU."""
        return self.random() < 0.2 and self.device == "cuda"
