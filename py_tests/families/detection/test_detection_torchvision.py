"""The detection family against torchvision: on random cases, and inside its Faster R-CNN.

Results that are sums are compared in float64, where the order of the terms does not show.
"""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
import torchvision
from torch import Tensor
from torch.testing import assert_close
from torchvision.models.detection import faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from box_cases import clustered, scattered
from encoding_ops import functional, nn
from support import DTYPES, needs_torchscript

LEVELS = ["0", "1", "2"]
PYRAMID = {"featmap_names": LEVELS, "output_size": 5, "sampling_ratio": 2, "canonical_scale": 96}


@pytest.fixture(params=range(12))
def choose(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


def random_call(choose, dtype):
    """An input, the boxes of its images, an output size and a scale."""
    batch, scale = choose.randint(1, 3), choose.choice([1.0, 0.3, 0.25, 1 / 16])
    input = torch.randn(batch, *(choose.randint(1, 40) for _ in range(3)), dtype=dtype)
    side = max(input.shape[2:]) / scale
    boxes = [scattered(choose.randint(1, 20), side / 50, side, side).to(dtype) for _ in input]
    return input, boxes, (choose.randint(1, 9), choose.randint(1, 9)), scale


def results(function, maps, boxes, device):
    """Of `function(maps, boxes)`, with the gradients of the maps."""
    maps = [tensor.to(device, copy=True).requires_grad_() for tensor in maps]
    output = function(maps, [tensor.to(device) for tensor in boxes])
    incoming = (torch.arange(output.numel()) % 7 - 3).view(output.shape).to(output)
    return [tensor.cpu() for tensor in (output, *torch.autograd.grad(output, maps, incoming))]


@pytest.mark.parametrize(
    "name",
    ["roi_align", "roi_pool", "nms", "batched_nms", "RoIAlign", "RoIPool", "MultiScaleRoIAlign"],
)
def test_arguments_have_the_same_names_and_defaults(name):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs, ours = (
        getattr(torchvision.ops, name),
        getattr(functional if name.islower() else nn, name),
    )
    assert parameters(ours)[: len(parameters(theirs))] == parameters(theirs)
    if not name.islower():
        assert parameters(ours.forward) == parameters(theirs.forward)


def test_roi_align(device, choose):
    input, boxes, *settings = random_call(choose, torch.float64)
    settings += [choose.choice([-1, 0, 1, 2, 3]), choose.choice([False, True])]

    def through(module):
        return lambda maps, boxes: module.roi_align(maps[0], boxes, *settings)

    expected = results(through(torchvision.ops), [input], boxes, "cpu")
    assert_close(
        results(through(functional), [input], boxes, device), expected, rtol=1e-10, atol=1e-10
    )


def test_roi_pool(device, choose):
    input, boxes, *settings = random_call(choose, torch.float32)

    def through(module):
        return lambda maps, boxes: module.roi_pool(maps[0], boxes, *settings)

    expected = results(through(torchvision.ops), [input], boxes, "cpu")
    assert_close(results(through(functional), [input], boxes, device), expected, rtol=0, atol=0)


def test_multiscale_roi_align(device, choose):
    shapes = [(choose.randint(200, 256), choose.randint(200, 320)) for _ in range(2)]
    strides = [4, 8, 16, 32][choose.randint(0, 1) : choose.randint(2, 4)]
    maps = [torch.randn(2, 5, 256 // s, 320 // s, dtype=torch.float64) for s in strides]
    boxes = [scattered(choose.randint(10, 30), 8, 600, 256).double() for _ in shapes]
    names = [str(stride) for stride in strides]
    settings = (names, choose.choice([7, (3, 5)]), choose.choice([-1, 2]))
    options = {
        "canonical_scale": choose.choice([224, 100]),
        "canonical_level": choose.choice([4, 3]),
    }

    def through(module):
        layer = module.MultiScaleRoIAlign(*settings, **options)
        return lambda maps, boxes: layer(dict(zip(names, maps, strict=True)), boxes, shapes)

    expected = results(through(torchvision.ops), maps, boxes, "cpu")
    assert_close(results(through(nn), maps, boxes, device), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "strides", [(32, 32), (16, 32, 32), (8, 8, 16), (4, 8, 8, 16, 16)], ids=str
)
def test_multiscale_roi_align_with_repeated_strides(device, strides):
    maps = [torch.randn(1, 3, 256 // s, 320 // s, dtype=torch.float64) for s in strides]
    boxes, names = [scattered(60, 8, 900, 256).double()], list("abcde"[: len(strides)])

    def through(module):
        layer = module.MultiScaleRoIAlign(names, 3, 2)
        return lambda maps, boxes: layer(dict(zip(names, maps, strict=True)), boxes, [(256, 320)])

    expected = results(through(torchvision.ops), maps, boxes, "cpu")
    assert_close(results(through(nn), maps, boxes, device), expected, rtol=1e-10, atol=1e-10)


def test_mobilenet_detector_with_our_pooler():
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, box_score_thresh=0.0, box_detections_per_img=5, num_classes=3
    )
    images = [torch.rand(3, 96, 128)]
    with torch.no_grad():
        expected = model.eval()(images)
        model.roi_heads.box_roi_pool = nn.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
        assert len(expected[0]["boxes"]) > 0
        assert_close(model(images), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, *DTYPES],
    ids=str,
)
def test_batched_nms_takes_classes_of_any_dtype(device, dtype):
    boxes, scores = clustered(300).round().abs(), torch.randperm(300).float()
    classes = torch.tensor([0.0, -0.0, 1, 1.5, 3])[torch.randint(5, (300,))].to(dtype)
    distinct = classes.double().unique(return_inverse=True)[1]
    expected = torchvision.ops.batched_nms(boxes, scores, distinct, 0.5)
    got = functional.batched_nms(boxes.to(device), scores.to(device), classes, 0.5)
    assert_close(got.cpu(), expected)


@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 5), (2, 0, 4)], ids=str)
def test_batched_nms_of_nothing(device, shape):
    nothing = torch.empty(shape, device=device)
    expected = torch.empty(0, dtype=torch.int64, device=device)
    assert_close(functional.batched_nms(nothing, nothing, nothing, 0.5), expected)
    assert_close(functional.batched_nms(nothing, None, None, None), expected)


@pytest.mark.parametrize(
    "size",
    [
        np.int64(3),
        np.array(3),
        (np.int32(3), 3),
        np.array([3, 3]),
        torch.Size([3, 3]),
        torch.tensor([3, 3]),
    ],
    ids=repr,
)
def test_sizes_may_be_any_integers(size):
    x, boxes = torch.randn(1, 2, 8, 8), (scattered(3, 2, 6, 8),)
    scale, ratio = np.float32(0.5), np.int64(2)
    expected = torchvision.ops.roi_align(x, boxes, 3, 0.5, 2)
    assert_close(functional.roi_align(x, boxes, size, scale, ratio), expected)
    assert_close(nn.RoIAlign(size, scale, ratio)(x, boxes), expected)
    assert_close(nn.MultiScaleRoIAlign(["0"], size, ratio)({"0": x}, boxes, [(16, 16)]), expected)
    assert_close(nn.RoIPool(size, scale)(x, boxes), torchvision.ops.roi_pool(x, boxes, 3, 0.5))


@pytest.mark.parametrize("boxes", [torch.zeros(1, 4), [torch.zeros(1, 3)]], ids=["tensor", "list"])
def test_boxes_of_a_wrong_shape_fail_an_assertion_as_in_torchvision(boxes):
    with pytest.raises(AssertionError, match="roi_align: expected boxes"):
        functional.roi_align(torch.zeros(1, 1, 4, 4), boxes, 2)


def test_nms(device, choose):
    count, iou_threshold = choose.randint(1, 3000), choose.choice([0.3, 0.5, 0.7])
    boxes, scores = clustered(count), torch.randperm(count).float()
    expected = torchvision.ops.nms(boxes, scores, iou_threshold)
    assert_close(functional.nms(boxes.to(device), scores.to(device), iou_threshold).cpu(), expected)


def test_batched_nms(device, choose):
    """torchvision moves the classes apart, which is exact for whole coordinates from 0 up."""
    count = choose.randint(1, 3000)
    boxes = clustered(count).round().clamp(min=0).double()
    tensors = boxes, torch.randperm(count).double(), torch.randint(choose.randint(1, 20), (count,))
    expected = torchvision.ops.batched_nms(*tensors, 0.5)
    assert_close(functional.batched_nms(*(t.to(device) for t in tensors), 0.5).cpu(), expected)


class Backbone(torch.nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.stages = torch.nn.ModuleList(
            [torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Conv2d(8, 8, 2, 2), torch.nn.Conv2d(8, 8, 2, 2)]
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        levels: dict[str, Tensor] = {}
        for index, stage in enumerate(self.stages):
            x = stage(x).tanh()
            levels[str(index)] = x
        return levels


def detector():
    """With random weights, and anchors that reach every level."""
    return faster_rcnn.FasterRCNN(
        Backbone(),
        min_size=96,
        max_size=128,
        rpn_anchor_generator=AnchorGenerator(((24,), (56,), (110,)), ((0.5, 1.0, 2.0),) * 3),
        rpn_pre_nms_top_n_train=150,
        rpn_pre_nms_top_n_test=150,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(**PYRAMID),
        box_head=faster_rcnn.TwoMLPHead(8 * 5 * 5, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 4),
        box_batch_size_per_image=64,
    ).double()


def detections_losses_and_gradients(model, device):
    torch.manual_seed(1)  # training samples the proposals
    # These need no resizing, which torchvision rounds differently when scripted.
    images = [torch.rand(3, *frame).to(device, torch.float64) for frame in [(96, 128), (110, 96)]]
    boxes = torch.tensor([[8, 10, 40, 36], [30, 20, 95, 90]]).to(device, torch.float64)
    targets = [{"boxes": boxes + i, "labels": torch.tensor([1, 2 + i]).to(device)} for i in (0, 1)]
    detections, losses = model.eval()(images), model.train()(images, targets)
    if isinstance(model, torch.jit.ScriptModule):  # it always returns both
        detections, losses = detections[1], losses[0]
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(sum(losses.values()), parameters)
    return detections, losses, dict(zip(names, gradients, strict=True))


@pytest.mark.parametrize(
    ("device", "scripted"),
    [
        ("cpu", False),
        pytest.param("cpu", True, marks=needs_torchscript),
        pytest.param("cuda", False, marks=pytest.mark.cuda),
    ],
    ids=["cpu-eager", "cpu-scripted", "cuda-eager"],
)
@pytest.mark.filterwarnings("ignore:.*RCNN always returns")
def test_faster_rcnn(device, scripted, monkeypatch):
    theirs = detector().to(device)
    ours = copy.deepcopy(theirs)
    expected = detections_losses_and_gradients(theirs, device)
    assert all(len(image["boxes"]) > 20 for image in expected[0])

    ours.roi_heads.box_roi_pool = nn.MultiScaleRoIAlign(**PYRAMID)
    monkeypatch.setattr(torchvision.ops.boxes, "batched_nms", functional.batched_nms)
    ours = torch.jit.script(ours) if scripted else ours
    with torch.jit.optimized_execution(False), torch.autograd.profiler.profile() as profile:
        got = detections_losses_and_gradients(ours, device)
    assert_close(got, expected)

    called = {event.name() for event in profile.kineto_results.events()}
    assert {"encoding::nms", "encoding::multiscale_roi_align"} <= called
    assert not any(name.startswith("torchvision::") for name in called)
