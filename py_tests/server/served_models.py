"""Models for the server's tests."""

import zipfile

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

from encoding_ops import functional
from encoding_ops.nn import Encoding, SyncBatchNorm
from server_process import PROGRAM, infer_request
from support import attempt

needs_server = pytest.mark.skipif(not PROGRAM.exists(), reason=f"{PROGRAM} has not been built")
each_form = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


class Families(nn.Module):
    """An output or more from each family of operators. One model, since each takes long to
    compile."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.norm = SyncBatchNorm(4, activation="relu")
        self.encoding = Encoding(4, 3)
        for tensor in [*self.parameters(), self.norm.running_mean]:
            tensor.data.uniform_(-1, 0, generator=generator)

    def forward(
        self, first: Tensor, second: Tensor, flow: Tensor, rois: Tensor, scores: Tensor
    ) -> dict[str, Tensor]:
        return {
            "syncbn": self.norm(first),
            "encoding": self.encoding(first),
            "correlation": functional.correlation(first, second, patch_size=3),
            "pooled": functional.roi_align(first, rois, 2),
            "kept": functional.nms(rois[:, 1:], scores, 0.5),
            "interpolation": functional.flow_warp(second, flow),
        }


def family_inputs(batch=2, height=6, width=7, boxes=9, dtype=torch.float32):
    corners = 3 * torch.rand(boxes, 2)
    return {
        "first": torch.randn(batch, 4, height, width).to(dtype),
        "second": torch.randn(batch, 4, height, width).to(dtype),
        "flow": torch.randn(batch, 2, height, width).to(dtype),
        "rois": torch.cat([torch.randint(batch, (boxes, 1)), corners, corners + 3], 1).to(dtype),
        "scores": torch.rand(boxes).to(dtype),
    }


def exported_families(device):
    image = {0: Dim("batch", min=1, max=8), 2: Dim("height", min=3), 3: Dim("width", min=3)}
    boxes = {0: Dim("boxes")}
    inputs = tuple(tensor.to(device) for tensor in family_inputs().values())
    sizes = (image, image, image, boxes, boxes)
    return torch.export.export(Families().eval().to(device), inputs, dynamic_shapes=sizes)


@torch.no_grad()
def eager_families(inputs, device):
    model = Families().eval().to(device)
    if inputs["first"].dtype == torch.float64:
        model.double()
    outputs = model(**{name: tensor.to(device) for name, tensor in inputs.items()})
    return {name: tensor.cpu() for name, tensor in outputs.items()}


class Echo(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Correlate(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return functional.correlation(first, second, patch_size=3) + 1


class Optionals(nn.Module):
    def forward(self, x: Tensor, gain: float = 2.0, shift: Tensor | None = None):
        if x.dim() != 1:
            raise ValueError("x must be a vector")
        return gain * x, x.sum() if shift is None else x + shift


class Nested(nn.Module):
    def forward(self, x: Tensor):
        return x.t(), list(x.unbind())


class Expand(nn.Module):
    """A large output that costs the model nothing, and a small one."""

    def forward(self, count: Tensor):
        return torch.ones(1).expand(int(count)), count


def expand_request(count, binary=True):
    return infer_request("expand", {"count": torch.tensor(count)}, binary)


def refusal_to_load(path, *flags):
    result = attempt(PROGRAM, f"--model=m={path}", "--port=0", *flags, timeout=120)
    assert result.returncode == 1
    assert f"cannot load {path}: " in result.stderr
    return result.stderr


def damaged(path, ending, folder):
    """A copy with one bit changed, in the middle of the entry whose name ends so."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read(next(n for n in archive.namelist() if n.endswith(ending)))
    data = bytearray(path.read_bytes())
    data[data.index(content) + len(content) // 2] ^= 1
    copy = folder / f"damaged{path.suffix}"
    copy.write_bytes(data)
    return copy


def scripted(folder, **modules):
    """The saved files by name. The modules are left in training mode."""
    paths = {name: folder / f"{name}.pt" for name in modules}
    for name, module in modules.items():
        torch.jit.script(module).save(paths[name])
    return paths
