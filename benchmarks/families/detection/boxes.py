"""The random boxes of the detection workloads. All are corners: x1, y1, x2, y2."""

import math

import torch
from torch import Tensor

from harness.sizes import capped

HEIGHT, WIDTH = 800, 1216
BOXES_PER_OBJECT, CLASSES = 50, 80

Sides = tuple[float, float]  # the least and the greatest √area
Frame = tuple[float, float]  # width and height


def _log_uniform(count: int, low: float, high: float, device: str) -> Tensor:
    return torch.empty(count, device=device).uniform_(math.log(low), math.log(high)).exp()


def random_boxes(count: int, sides: Sides, device: str, frame: Frame = (WIDTH, HEIGHT)) -> Tensor:
    """Their centres are in the frame, but they may reach past it."""
    side = _log_uniform(count, *sides, device)
    stretch = _log_uniform(count, 1 / 2, 2, device).sqrt()
    half = torch.stack([side * stretch, side / stretch], 1) / 2
    centre = torch.rand(count, 2, device=device) * half.new_tensor(frame)
    return torch.cat([centre - half, centre + half], 1)


def jittered(boxes: Tensor) -> Tensor:
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + 0.1 * sizes * torch.randn_like(boxes)


def clipped(boxes: Tensor, frame: Frame = (WIDTH, HEIGHT)) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor(frame * 2))


def distinct_scores(count: int, device: str) -> Tensor:
    return torch.randperm(count, device=device) / count


def detections(count: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and labels as a detector's head makes them: many boxes for each object."""
    count = capped(count, 500)
    objects = random_boxes(count // BOXES_PER_OBJECT, (16, 400), device)
    labels = torch.randint(CLASSES, (len(objects),), device=device)
    source = torch.randint(len(objects), (count,), device=device)
    return jittered(objects[source]), distinct_scores(count, device), labels[source]


def ssd300_anchors(device: str) -> Tensor:
    """The 8,732 default boxes, in the unit square."""
    maps, strides = (38, 19, 10, 5, 3, 1), (8, 16, 32, 64, 100, 300)
    sides = (21, 45, 99, 153, 207, 261, 315)
    ratios = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    levels = []
    for level, (cells, stride) in enumerate(zip(maps, strides, strict=True)):
        side, between = sides[level], math.sqrt(sides[level] * sides[level + 1])
        sizes = [(side, side), (between, between)]
        for stretch in map(math.sqrt, ratios[level]):
            sizes += [(side * stretch, side / stretch), (side / stretch, side * stretch)]
        steps = (torch.arange(cells) + 0.5) * stride
        centres = torch.cartesian_prod(steps, steps).flip(1)
        half = torch.tensor(sizes).unsqueeze(1) / 2
        levels.append(torch.cat([centres - half, centres + half], 2).flatten(0, 1))
    return (torch.cat(levels) / 300).to(device)
