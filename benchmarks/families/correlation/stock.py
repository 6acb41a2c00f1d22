"""The correlation family in stock torch, as models write it when they have no extension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.grid_sample import sampling_grid


def shifted_products(
    first: Tensor, second: Tensor, patch: tuple[int, int], spacing: int, kernel: int
) -> Tensor:
    """correlation, for an odd patch, and an odd kernel that is padded to keep the size."""
    height, width = first.shape[2:]
    down, across = (size // 2 * spacing for size in patch)
    padded = F.pad(second, (across, across, down, down))
    planes = [
        (first * padded[:, :, top : top + height, left : left + width]).sum(1)
        for top in range(0, 2 * down + 1, spacing)
        for left in range(0, 2 * across + 1, spacing)
    ]
    volume = torch.stack(planes, 1)
    if kernel > 1:
        volume = F.avg_pool2d(volume, kernel, 1, kernel // 2, divisor_override=1)
    return volume.unflatten(1, patch)


class AllPairs:
    """RAFT's CorrBlock: one matrix product, then a grid_sample for each level of each lookup."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int) -> None:
        self.dtype = fmap1.dtype
        wide = torch.promote_types(self.dtype, torch.float32)  # the grid needs it
        volume = (fmap1.flatten(2).mT * fmap1.shape[1] ** -0.5) @ fmap2.flatten(2)
        self.levels = [volume.view(-1, 1, *fmap2.shape[2:]).to(wide)]
        for _ in range(1, num_levels):
            self.levels.append(F.avg_pool2d(self.levels[-1], 2))
        steps = torch.arange(-radius, radius + 1, device=fmap1.device, dtype=wide)
        self.offsets = torch.stack(torch.meshgrid(steps, steps, indexing="ij"))

    def __call__(self, coords: Tensor) -> Tensor:
        batch, _, height, width = coords.shape
        centres = coords.movedim(1, -1).reshape(-1, 2, 1, 1)
        windows = []
        for index, level in enumerate(self.levels):
            grid = sampling_grid(centres / 2**index + self.offsets, level.shape[2:])
            values = F.grid_sample(level, grid, align_corners=True)
            windows.append(values.view(batch, height, width, -1).movedim(-1, 1))
        return torch.cat(windows, 1).to(self.dtype)
