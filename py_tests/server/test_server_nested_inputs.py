"""Scripts that take lists and tuples of tensors, as torchvision's detectors do."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import encoding_ops
from served_models import needs_server, scripted
from server_process import infer_request, serving
from support import needs_torchscript

pytestmark = [needs_server, needs_torchscript]


class Pair(NamedTuple):
    left: Tensor
    right: Tensor


class Mixed(nn.Module):
    """Returns each part as a vector of its own."""

    def forward(
        self,
        head: tuple[Tensor, Pair],
        items: list[Tensor],
        tail: Tensor,
        unused: list[Tensor] | None = None,
        extra: Tensor | None = None,
    ):
        parts = [
            torch.stack([head[0], head[1].left, head[1].right]),
            torch.stack(items),
            tail[None],
        ]
        return parts if extra is None else parts + [extra[None]]  # noqa: RUF005


class TwoLists(nn.Module):
    def forward(self, first: list[Tensor], second: list[Tensor]):
        return torch.stack(first), torch.stack(second)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(scripted(tmp_path_factory.mktemp("nested"), mixed=Mixed(), two=TwoLists())) as s:
        yield s


def ask(server, model, names):
    """Each tensor holds its place among the names. They travel in reverse order."""
    names = [f"INPUT__{name}" if name.isdigit() else name for name in names.split()]
    inputs = {name: torch.tensor(place) for place, name in reversed(list(enumerate(names)))}
    return server.ask(infer_request(model, inputs))


@pytest.mark.parametrize(
    ("model", "names", "parts"),
    [
        ("mixed", "0 1 2 3 4", [[0, 1, 2], [3], [4]]),
        ("mixed", "0 1 2 3 4 5 6 7 8 9 10 11", [[0, 1, 2], [*range(3, 11)], [11]]),
        ("mixed", "0 1 2 3 4 tail extra", [[0, 1, 2], [3, 4], [5], [6]]),
        ("mixed", "head.0 head.1.0 head.1.1 items.1 items.0 tail", [[0, 1, 2], [4, 3], [5]]),
        ("two", "first.0 second.0 second.1", [[0], [1, 2]]),
        ("two", "0 1 second", [[0, 1], [2]]),
    ],
)
def test_tensors_reach_their_places(server, model, names, parts):
    assert [part.tolist() for part in ask(server, model, names).outputs().values()] == parts


@pytest.mark.parametrize(
    ("model", "names", "message"),
    [
        ("mixed", "0 2 3 4", "input 'head.1.0' is missing"),
        ("mixed", "0 1 2 3", "input 'items' is missing"),
        ("mixed", "0 1 2 3 5 6", "item 1 of input 'items' is missing"),
        ("mixed", "0 1 2 3 items.0 tail", "input 'items' is given twice"),
        ("mixed", "0 1 2 3 4 tail.0", "no input 'tail.0'"),
        ("two", "0 1 2 3", "name its tensors 'second.0', 'second.1' and so on"),
    ],
)
def test_gap_or_ambiguity_is_refused(server, model, names, message):
    response = ask(server, model, names)
    assert response.status == 400
    assert message in response.json()["error"]


def test_metadata_names_each_part(server):
    names = [entry["name"] for entry in server.get("/v2/models/mixed").json()["inputs"]]
    assert names == ["head.0", "head.1.0", "head.1.1", "items", "tail", "extra"]


def detector():
    """Faster R-CNN with our pooler, and a mask head that keeps torchvision's."""
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.Tanh())
    backbone.out_channels = 8
    model = MaskRCNN(
        backbone,
        min_size=96,
        max_size=128,
        rpn_anchor_generator=AnchorGenerator(((24, 56),), ((0.5, 1.0, 2.0),)),
        rpn_post_nms_top_n_test=50,
        box_head=faster_rcnn.TwoMLPHead(8 * 5 * 5, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 4),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, [8], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 4),
    )
    model.roi_heads.box_roi_pool = encoding_ops.nn.MultiScaleRoIAlign(["0"], 5, 2)
    return model.double().eval()


@pytest.mark.filterwarnings("ignore:.*RCNN always returns")
def test_torchvisions_detector_gives_its_detections(served_device, tmp_path):
    paths = scripted(tmp_path, m=detector())
    model = torch.jit.load(paths["m"], served_device)
    images = [torch.rand(3, *frame, dtype=torch.float64) for frame in [(96, 128), (110, 96)]]
    with serving(paths, "--device", served_device) as server:
        for batch in (images, images[1:]):
            inputs = {f"INPUT__{i}": image for i, image in enumerate(batch)}
            outputs = server.ask(infer_request("m", inputs)).outputs()
            with torch.no_grad(), torch.jit.optimized_execution(False):
                _, detections = model([image.to(served_device) for image in batch])
            assert all(len(found["boxes"]) > 5 for found in detections)
            expected = [tensor for found in detections for tensor in found.values()]
            assert_close(list(outputs.values()), expected, check_device=False)
