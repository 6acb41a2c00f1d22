"""A kind of workload for each RoI pooler: its data, our call and its peer's call."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
import torchvision.ops
from torch import Tensor, nn

from encoding_ops import functional
from families.detection import stock
from families.detection.boxes import HEIGHT, WIDTH, Sides, clipped, jittered, random_boxes
from harness.formats import Format
from harness.sizes import capped
from harness.timing import Function, Sample

IMAGES = 2


@dataclass(frozen=True)
class Pooling(ABC):
    """The arguments of a sample are the feature maps, then the coordinates."""

    peer_name: ClassVar[str] = "torchvision"
    floor_share_in_16_bits: ClassVar[float] = 1 / 2

    name: str
    channels: int
    strides: tuple[int, ...]
    count: int
    sides: Sides
    size: int
    # Of both passes in float32, in µs: the pixels touched, the results and the incoming gradient
    # at 3.0 TB/s.
    floor: int | None = None
    # The original float32 kernels on an H100, in µs. Not run here.
    recorded: dict[str, int] = field(default_factory=dict)
    sampling_ratio: int = -1
    objects: int | None = None  # if set, the rois crowd on so many
    height: int = HEIGHT  # of an image
    width: int = WIDTH

    # This signature lets each pooler name its own arguments.
    @abstractmethod
    def ours(self, *inputs: Any, **named: Any) -> Tensor: ...  # noqa: ANN401

    @abstractmethod
    def peer(self, *inputs: Any, **named: Any) -> Tensor: ...  # noqa: ANN401

    @property
    def scale(self) -> float:
        return 1 / self.strides[0]

    def coordinates(self, device: str) -> Tensor:
        count = capped(self.count, 128)  # enough that every level of a pyramid gets some
        frame = (self.width, self.height)
        boxes = random_boxes(self.objects or count, self.sides, device, frame)
        if self.objects:
            by_image = boxes.view(IMAGES, -1, 4).repeat(1, count // self.objects, 1)
            boxes = jittered(by_image.flatten(0, 1))
        return self.coordinates_of(boxes)

    def coordinates_of(self, boxes: Tensor) -> Tensor:
        """Rois, an equal block for each image."""
        images = torch.arange(len(boxes), device=boxes.device) // (len(boxes) // IMAGES)
        return torch.cat(
            [images.float().unsqueeze(1), clipped(boxes, (self.width, self.height))], 1
        )

    def sample(self, form: Format, coordinates: Tensor) -> Sample:
        device, channels = coordinates.device.type, capped(self.channels, 2)
        sizes = [(self.height // step, self.width // step) for step in self.strides]
        maps = [form.random((IMAGES, channels, *size), device) for size in sizes]
        maps = [tensor.requires_grad_() for tensor in maps]
        grad_output = form.random((len(coordinates), channels, self.size, self.size), device)
        return Sample([*maps, coordinates], grad_output)


class Align(Pooling):
    def ours(self, input: Tensor, rois: Tensor) -> Tensor:
        return functional.roi_align(input, rois, self.size, self.scale, self.sampling_ratio)

    def peer(self, input: Tensor, rois: Tensor) -> Tensor:
        return torchvision.ops.roi_align(input, rois, self.size, self.scale, self.sampling_ratio)


class MultiScaleAlign(Pooling):
    def ours(self, *inputs: Tensor) -> Tensor:
        *maps, rois = inputs
        scales = [1 / stride for stride in self.strides]
        return functional.multiscale_roi_align(maps, rois, self.size, scales, self.sampling_ratio)

    def through(self, layer_type: type[nn.Module]) -> Function:
        names = [str(stride) for stride in self.strides]
        layer = layer_type(names, self.size, self.sampling_ratio)

        def call(*inputs: Tensor) -> Tensor:
            *maps, rois = inputs
            boxes = list(rois[:, 1:].chunk(IMAGES))
            sizes = [(self.height, self.width)] * IMAGES
            return layer(dict(zip(names, maps, strict=True)), boxes, sizes)

        return call

    @cached_property
    def peer(self) -> Function:
        """One layer for all calls, since it works out its scales in the first."""
        return self.through(torchvision.ops.MultiScaleRoIAlign)


class MaxPool(Pooling):
    floor_share_in_16_bits = 3 / 4  # argmax does not shrink

    def ours(self, input: Tensor, rois: Tensor) -> Tensor:
        return functional.roi_pool(input, rois, self.size, self.scale)

    def peer(self, input: Tensor, rois: Tensor) -> Tensor:
        return torchvision.ops.roi_pool(input, rois, self.size, self.scale)


class CornerSample(Pooling):
    peer_name = "grid_sample"

    def ours(self, input: Tensor, rois: Tensor) -> Tensor:
        return functional.roi_sample(input, rois, self.size, self.scale)

    def peer(self, input: Tensor, rois: Tensor) -> Tensor:
        return stock.sample_corner_to_corner(input, rois, self.scale, self.size)


class Crop(Pooling):
    peer_name = "grid_sample"

    def coordinates_of(self, boxes: Tensor) -> Tensor:
        """Regular grids that span the rois."""
        rois = super().coordinates_of(boxes)
        x1, y1, x2, y2 = (self.scale * rois[:, 1:, None]).unbind(1)
        steps = torch.linspace(0, 1, self.size, device=rois.device)
        ys = (y1 + steps * (y2 - y1)) * (2 / (self.scale * self.height - 1)) - 1
        xs = (x1 + steps * (x2 - x1)) * (2 / (self.scale * self.width - 1)) - 1
        return stock.lattice(ys, xs)

    def ours(self, input: Tensor, grid: Tensor) -> Tensor:
        return functional.roi_crop(input, grid)

    def peer(self, input: Tensor, grid: Tensor) -> Tensor:
        return stock.crop(input, grid)
