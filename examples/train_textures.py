"""Trains a small Deep-TEN texture classifier in two processes, and saves it for C++.

Its Encoding head takes any number of positions, so it is tested on larger crops than it trains on.
The data are the brick, grass and gravel photographs that ship in scikit-image (CC0).
"""

import argparse
import tempfile
from pathlib import Path

import skimage.data
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import encoding_ops.serving
from encoding_ops.nn import Encoding, SyncBatchNorm

TEXTURES = ("brick", "grass", "gravel")
PROCESSES = 2
TRAINING_CROP = 32
HELD_OUT_CROP = 56
BATCH_PER_PROCESS = 16
TRAINING_COLUMNS = 384  # of 512; the rest of each photograph is held out


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm1 = SyncBatchNorm(channels, activation="leaky_relu", inplace=True)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = SyncBatchNorm(channels, activation="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.norm2(self.conv2(self.norm1(self.conv1(x))), residual=x)


class EncodingHead(nn.Module):
    def __init__(self, features: int, codewords: int, classes: int) -> None:
        super().__init__()
        self.encoding = Encoding(features, codewords)
        self.classifier = nn.Linear(codewords * features, classes)

    def forward(self, x: Tensor) -> Tensor:
        # The encoding is a sum over positions. Normalizing it takes the image's size out.
        return self.classifier(F.normalize(self.encoding(x).flatten(1)))


def make_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False),
        SyncBatchNorm(16, activation="relu"),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        SyncBatchNorm(32, activation="relu"),
        ResidualBlock(32),
        EncodingHead(features=32, codewords=8, classes=len(TEXTURES)),
    )


def standardize(crops: Tensor) -> Tensor:
    """Removes brightness and contrast, which would give the photograph away."""
    std, mean = torch.std_mean(crops, dim=(1, 2), keepdim=True)
    return ((crops - mean) / (std + 1e-3)).unsqueeze(1)


def random_crops(photographs: Tensor) -> tuple[Tensor, Tensor]:
    windows = photographs.unfold(1, TRAINING_CROP, 1).unfold(2, TRAINING_CROP, 1)
    labels, rows, columns = (torch.randint(n, (BATCH_PER_PROCESS,)) for n in windows.shape[:3])
    return standardize(windows[labels, rows, columns]), labels.to(photographs.device)


def tiled_crops(photographs: Tensor) -> tuple[Tensor, Tensor]:
    size, stride = HELD_OUT_CROP, HELD_OUT_CROP // 2
    tiles = photographs.unfold(1, size, stride).unfold(2, size, stride).flatten(1, 2)
    labels = torch.arange(len(tiles), device=tiles.device).repeat_interleave(tiles.shape[1])
    return standardize(tiles.flatten(0, 1)), labels


def train(network: nn.Module, photographs: Tensor, steps: int) -> None:
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)
    for step in range(1, steps + 1):
        images, labels = random_crops(photographs)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if dist.get_rank() == 0 and step % 50 == 0:
            print(f"step {step:4}/{steps}  loss {loss.item():.4f}")


@torch.no_grad()
def evaluate_and_save(network: nn.Module, photographs: Tensor, output: Path, scripts: bool) -> None:
    torch.backends.cudnn.allow_tf32 = False  # as in the C++ program
    if not scripts:  # a package runs only on the kind of device that it was compiled for
        network, photographs = network.cpu(), photographs.cpu()
    images, labels = tiled_crops(photographs)
    logits = network.eval()(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    print(f"held-out accuracy: {accuracy:.1%} of {len(labels)} crops")

    output.mkdir(parents=True, exist_ok=True)
    held_out = {"images": images, "labels": labels, "logits": logits}
    torch.save(held_out | {"training_crop": TRAINING_CROP}, output / "held_out.pt")
    path = output / ("model.pt" if scripts else "model.pt2")
    if scripts:
        torch.jit.script(network).save(path)
    else:
        any_batch = {0: torch.export.Dim("batch", min=1, max=1024)}
        program = torch.export.export(network, (images,), dynamic_shapes=(any_batch,))
        encoding_ops.serving.package(program, path)
    print(f"saved {path}")


def run_process(rank: int, rendezvous: Path, args: argparse.Namespace) -> None:
    # gloo, because NCCL needs a GPU for each process.
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=PROCESSES)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    arrays = [getattr(skimage.data, name)() for name in TEXTURES]
    photographs = torch.stack([torch.tensor(array) for array in arrays]).to(args.device) / 255

    network = make_network().to(args.device)
    train(network, photographs[..., :TRAINING_COLUMNS], args.steps)
    if rank == 0:
        evaluate_and_save(
            network, photographs[..., TRAINING_COLUMNS:], args.output, args.format == "script"
        )
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    has_gpu = torch.cuda.is_available() and encoding_ops.build_info()["cuda"] is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="folder for the saved model")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cuda:0" if has_gpu else "cpu")
    formats = ["script", "package"] if hasattr(torch.jit, "script") else ["package"]
    parser.add_argument("--format", choices=formats, default=formats[0], help="of the saved model")
    args = parser.parse_args()

    print(f"{', '.join(TEXTURES)}: {PROCESSES} processes on {args.device}")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_process, (Path(folder, "rendezvous"), args), PROCESSES)


if __name__ == "__main__":
    main()
