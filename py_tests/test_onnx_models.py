"""Whole models with random weights, run in onnxruntime at sizes other than the example's."""

import runpy

import pytest
import torch
from torchvision.models import resnet
from torchvision.models.detection import faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.optical_flow import raft_small

import encoding_ops
from encoding_ops import functional, nn
from every_operator import EveryOperator, random_inputs
from support import ROOT
from through_onnx import Exported, needs_exporter, quiet

pytestmark = [needs_exporter, quiet]


def with_statistics(model, x):
    """Running statistics other than 0 and 1."""
    model.train()(x)
    return model.eval()


def test_deep_ten():
    network = runpy.run_path(ROOT / "examples/train_textures.py")["make_network"]()
    x = torch.randn(2, 1, 32, 32)
    exported = Exported(with_statistics(network, x), x)
    exported.check(torch.randn(3, 1, 56, 41))
    assert "BatchNormalization" not in exported.node_types  # each is folded into its convolution


@pytest.mark.parametrize("converts", [pytest.param(False, marks=pytest.mark.slow), True])
def test_optimized_resnet(converts):
    model, x = resnet.ResNet(resnet.BasicBlock, [1] * 4, num_classes=10), torch.randn(2, 3, 64, 64)
    model = encoding_ops.convert_sync_batchnorm(model) if converts else model
    model = with_statistics(encoding_ops.optimize(model), x)
    Exported(model, x).check(torch.randn(3, 3, 70, 97))


class Backbone(torch.nn.ModuleList):
    out_channels = 8

    def __init__(self):
        super().__init__([torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Conv2d(8, 8, 2, 2)])

    def forward(self, x):
        fine = self[0](x).tanh()
        return {"0": fine, "1": self[1](fine).tanh()}


class Detector(faster_rcnn.FasterRCNN):
    """Without torchvision's resizing of a list of images, which torch.export cannot follow."""

    def forward(self, images):
        sizes = [images.shape[2:]] * len(images)
        features = self.backbone(images)
        proposals, _ = self.rpn(ImageList(images, sizes), features)
        for boxes in proposals:
            torch._check(boxes.size(0) > 0)  # the box coder asks
        return self.roi_heads(features, proposals, sizes)[0]


@pytest.mark.slow
def test_faster_rcnn(monkeypatch):
    # torchvision's own branches on the number of boxes, which torch.export refuses.
    monkeypatch.setattr("torchvision.ops.boxes.batched_nms", functional.batched_nms)
    model = Detector(
        Backbone(),
        rpn_anchor_generator=AnchorGenerator(((24,), (56,)), ((0.5, 1.0, 2.0),) * 2),
        rpn_pre_nms_top_n_test=50,
        box_head=faster_rcnn.TwoMLPHead(8 * 3 * 3, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
    )
    model.roi_heads.box_roi_pool = nn.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=80)
    exported = Exported(model, torch.rand(1, 3, 96, 128), varying=[(2, 3)])
    image = torch.rand(1, 3, 160, 112)
    assert len(exported(image)[0]) > 10
    exported.check(image)


class Flow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.raft = raft_small()
        self.raft.corr_block = nn.CorrelationPyramid(num_levels=4, radius=3)

    def forward(self, first, second):
        return self.raft(first, second, num_flow_updates=2)[-1]


@pytest.mark.slow
def test_raft():
    """Its batch is fixed: the exporter fails on torchvision's `chunk` of a dynamic one."""
    exported = Exported(Flow(), *torch.rand(2, 1, 3, 136, 144), varying=[(2, 3)] * 2)
    # The tolerance is that of RAFT in float32 in test_correlation_pyramid.py.
    exported.check(*torch.rand(2, 1, 3, 168, 128), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_pyramid_concatenates_its_levels():
    def look_up(first, second, coords):
        return nn.CorrelationPyramid(first, second, num_levels=2, radius=1)(coords)

    tensors = *torch.randn(2, 2, 4, 6, 7), 6 * torch.rand(2, 2, 6, 7)
    exported = Exported(look_up, *tensors, varying=[()] * 3)
    exported.check(*tensors)
    assert "ScatterND" not in exported.node_types


class EveryLayer(EveryOperator):
    def boxes(self, boxes, scores):  # without match_anchors
        return {"nms": functional.nms(boxes, scores, 0.25)}


@pytest.mark.slow
def test_every_layer():
    def inputs(*sizes):
        return [tensor.float() for tensor in random_inputs(*sizes).values()]

    Exported(EveryLayer().float(), *inputs()).check(*inputs(3, 10, 13, 5))
