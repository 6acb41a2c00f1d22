"""One whole ResNet-50 training step, with torch's batch norm and with ours."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.models.resnet import Bottleneck, ResNet

import encoding_ops
from harness import timing
from harness.benchmark import Benchmark
from harness.sizes import capped
from harness.table import OURS, Row, Table

BATCH = 128
STOCK = "torchvision"


class FusedBottleneck(nn.Module):
    """A converted block, with its ReLUs and its addition moved into the normalization."""

    def __init__(self, block: Bottleneck) -> None:
        super().__init__()
        for norm in (block.bn1, block.bn2, block.bn3):
            norm.activation = "relu"
        self.body = nn.Sequential(block.conv1, block.bn1, block.conv2, block.bn2, block.conv3)
        self.last_norm = block.bn3
        self.shortcut = block.downsample or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.last_norm(self.body(x), self.shortcut(x))


def fused_copy(stock: ResNet) -> nn.Module:
    model: ResNet = encoding_ops.convert_sync_batchnorm(copy.deepcopy(stock))
    model.bn1.activation, model.relu = "relu", nn.Identity()
    for stage in (model.layer1, model.layer2, model.layer3, model.layer4):
        for index, block in enumerate(stage):
            stage[index] = FusedBottleneck(block)
    return model


def training_step() -> Iterator[Table]:
    stock = resnet50().to("cuda", memory_format=torch.channels_last)
    models = {OURS: fused_copy(stock), STOCK: stock}
    batch, side = capped(BATCH, 4), capped(224, 64)
    images = torch.randn(batch, 3, side, side).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device="cuda")

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    steps = {
        name: partial(step, model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
        for name, model in models.items()
    }
    torch.testing.assert_close(steps[OURS](), steps[STOCK](), rtol=0.02, atol=0)
    times = timing.wall_times(steps, "cuda", calls=5, rounds=7)
    peaks = {name: timing.peak_extra_bytes(step) / 1e9 for name, step in steps.items()}
    title = f"ResNet-50 training step, batch {BATCH}"
    setting = "bfloat16 autocast, channels-last"
    milliseconds = {name: time / 1000 for name, time in times.items()}
    table = partial(Table, subject=title, is_whole_model=True)
    yield table(
        f"{title}: eager wall time (ms)", [Row(setting, milliseconds)], quantity="wall time"
    )
    yield table(f"{title}: peak extra memory (GB)", [Row(setting, peaks)], quantity="memory")


def tables(device: str) -> Iterator[Table]:
    if device == "cuda":
        yield from training_step()


BENCHMARK = Benchmark(tables)
