"""Other people's models as they come, after `optimize`, and under torch.compile."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

import encoding_ops
from families.models.hugging_face import WithoutHeads
from harness import timing
from harness.benchmark import Benchmark
from harness.sizes import capped
from harness.table import COMPILE_TIME, COMPILED, OURS, STOCK, Row, Table, wall_time_table


def mask_rcnn() -> nn.Module:
    """With the frozen norms that its pretrained backbone has."""
    backbone = models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=FrozenBatchNorm2d
    )
    for name, buffer in backbone.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.1)  # or random weights overflow float16
    boxes = {"box_batch_size_per_image": capped(512, 4), "min_size": capped(800, 64)}
    return models.detection.MaskRCNN(backbone, num_classes=91, **boxes)


def images_and_targets(images: Tensor) -> tuple[Any, ...]:
    height, width = images.shape[2:]
    corners = torch.rand(8, 2, device=images.device) * images.new_tensor([width, height]) / 2
    target = {
        "boxes": torch.cat([corners, corners + height / 3], 1),
        "labels": torch.arange(1, 9, device=images.device),
        "masks": images.new_ones(8, height, width, dtype=torch.uint8),
    }
    return list(images), [target] * len(images)


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], nn.Module]
    trains: bool
    shape: tuple[int, int, int]  # batch, height and width
    autocast: torch.dtype | None = None
    channels_last: bool = False
    arguments: Callable[[Tensor], tuple[Any, ...]] = lambda images: (images,)
    compiles: bool = False
    least_side: int = 32  # in tests; some need more, or rounding decides what the last norms give

    @property
    def label(self) -> str:
        batch, height, width = self.shape
        dtype = str(self.autocast or torch.float32).removeprefix("torch.")
        mode = "training" if self.trains else "inference"
        layout = ", channels-last" * self.channels_last
        return f"{self.name} {mode}, {batch}×{height}×{width}, {dtype}{layout}"


def classifier(
    name: str,
    make: Callable[[], nn.Module],
    batch: int,
    trains: bool = True,
    compiles: bool = False,
) -> Workload:
    return Workload(name, make, trains, (batch, 224, 224), torch.bfloat16, True, compiles=compiles)


def raft(height: int, width: int) -> Workload:
    make = models.optical_flow.raft_large

    def pair(images: Tensor) -> tuple[Any, ...]:
        return images, images.roll(3, -1), capped(12, 1)

    return Workload("RAFT", make, False, (1, height, width), arguments=pair, least_side=128)


def transformer(
    name: str, trains: bool, shape: tuple[int, int, int], autocast: torch.dtype | None = None
) -> Workload:
    return Workload(name, partial(WithoutHeads, name), trains, shape, autocast, least_side=64)


deeplab = partial(models.segmentation.deeplabv3_resnet50, weights_backbone=None)
WORKLOADS = {
    "cuda": [
        classifier("ResNet-50", models.resnet50, 128, compiles=True),
        classifier("ResNet-50", models.resnet50, 128, trains=False, compiles=True),
        classifier("ResNet-50", models.resnet50, 1),
        classifier("ResNet-50", models.resnet50, 1, trains=False),
        classifier("EfficientNet-B0", models.efficientnet_b0, 128),
        classifier("EfficientNet-B0", models.efficientnet_b0, 256),
        replace(classifier("MobileNetV3", models.mobilenet_v3_large, 128), least_side=64),
        classifier("MobileNetV3", models.mobilenet_v3_large, 1, trains=False),
        replace(classifier("RegNetY-1.6GF", models.regnet_y_1_6gf, 128), least_side=64),
        classifier("DenseNet-121", models.densenet121, 128),
        Workload("DeepLabV3", deeplab, True, (16, 520, 520), torch.bfloat16, True),
        Workload(
            "Mask R-CNN", mask_rcnn, True, (4, 800, 1216), torch.float16, False, images_and_targets
        ),
        raft(1080, 1920),
        transformer("Deformable DETR", True, (2, 800, 1216)),
        transformer("Mask2Former", True, (2, 1024, 1024), torch.bfloat16),
        transformer("Grounding DINO", False, (1, 800, 1216)),
        transformer("RT-DETR", False, (16, 640, 640), torch.bfloat16),
    ],
    "cpu": [
        Workload("ResNet-50", models.resnet50, True, (8, 224, 224), compiles=True),
        Workload("ResNet-50", models.resnet50, False, (1, 224, 224), compiles=True),
        Workload("DenseNet-121", models.densenet121, True, (8, 224, 224)),
        Workload("MobileNetV3", models.mobilenet_v3_small, False, (1, 224, 224)),
        raft(368, 496),
        transformer("Deformable DETR", False, (1, 480, 640)),
    ],
}


def step_of(model: nn.Module, work: Workload, images: Tensor) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    arguments = work.arguments(images)
    # The rate is 0 so that all contenders keep the same weights, but the update is timed.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

    def step() -> Tensor:
        with (
            torch.set_grad_enabled(work.trains),
            torch.autocast(images.device.type, work.autocast, enabled=work.autocast is not None),
        ):
            results = tree_leaves(model(*arguments))
        loss = torch.stack([result.abs().mean(dtype=torch.float32) for result in results]).sum()
        if work.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def rows_of(work: Workload, device: str) -> tuple[Row, Row]:
    """The time, and on a GPU the memory."""
    layout = torch.channels_last if work.channels_last else torch.contiguous_format
    stock = work.make().to(device, memory_format=layout).train(work.trains)  # type: ignore[call-overload]
    batch, height, width = work.shape
    sides = (capped(side, work.least_side + 32 * (batch == 1)) for side in (height, width))
    images = torch.rand(capped(batch, 2), 3, *sides).to(device, memory_format=layout)
    contenders = {OURS: encoding_ops.optimize(copy.deepcopy(stock)), STOCK: stock}
    if work.compiles:
        contenders[COMPILED] = torch.compile(copy.deepcopy(stock))
    steps = {name: step_of(model, work, images) for name, model in contenders.items()}

    losses, seconds = {}, {}
    for name, step in steps.items():
        torch.manual_seed(0)
        start = time.perf_counter()
        losses[name] = step().item()
        seconds[name] = time.perf_counter() - start
    torch.testing.assert_close(losses[OURS], losses[STOCK], rtol=0.05, atol=1e-6)
    # A few steps of some milliseconds would measure only a shared CPU's noise.
    is_short = device == "cpu" and seconds[STOCK] < 0.5
    calls = 5 if device == "cuda" else 1
    times = timing.wall_times(steps, device, calls, rounds=51 if is_short else 7)
    context = {COMPILE_TIME: seconds[COMPILED]} if work.compiles else {}
    memory = Row(work.label)
    if device == "cuda":
        memory.measured = {
            name: timing.peak_extra_bytes(step) / 1e6 for name, step in steps.items()
        }
    return Row(work.label, {name: each / 1000 for name, each in times.items()}, context), memory


def tables(device: str) -> Iterator[Table]:
    times, peaks = zip(*(rows_of(work, device) for work in WORKLOADS[device]), strict=True)
    yield wall_time_table("`optimize`", "Whole models: eager wall time (ms)", list(times))
    if device == "cuda":
        yield Table("Whole models: peak extra memory (MB)", list(peaks), quantity="memory")


BENCHMARK = Benchmark(tables)
