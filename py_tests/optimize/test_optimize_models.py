"""Other people's models give the same outputs, gradients and statistics, from our kernels."""

import copy
from collections import Counter

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from comparing import assert_same_step, operators_run_by, step, with_random_norms
from encoding_ops import (
    convert_sync_batchnorm,
    optimization_report,
    optimize,
    revert_sync_batchnorm,
    unoptimize,
)
from encoding_ops.nn import SyncBatchNorm
from harness.timing import bytes_kept_for_backward

# Each with an outcome, and how many of its norms have that.
TORCHVISION = {
    "resnet18": ("norm + residual + relu", 8),
    "regnet_x_400mf": ("norm + residual + relu", 22),
    "efficientnet_b0": ("norm + silu", 33),
    "densenet121": ("norm + relu", 121),
    "mobilenet_v2": ("norm + relu6", 35),
    "mobilenet_v3_small": ("norm + hardswish", 18),
    "shufflenet_v2_x0_5": ("norm + relu", 37),
    "mnasnet0_5": ("norm + relu", 35),
    "lraspp_mobilenet_v3_large": ("norm + relu", 12),
    "deeplabv3_resnet50": ("norm + residual + relu", 16),
}
TIMM = {
    "resnet10t": ("norm + residual + relu", 4),
    "seresnet18": ("norm + relu", 9),
    "legacy_seresnet18": ("norm + relu", 17),
    "res2net50_26w_4s": ("norm + residual + relu", 16),
    "resnest14d": ("norm + residual + relu", 4),
    "skresnet18": ("norm + residual + relu", 8),
    "regnetx_002": ("norm + residual + relu", 13),
    "efficientnet_b0": ("norm + silu", 33),
    "mobilenetv3_small_050": ("norm + hardswish", 18),
    "densenet121": ("norm + relu", 121),
    "dla46_c": ("norm + residual + relu", 12),
    "cs3darknet_focus_m": ("norm + silu", 41),
    "hrnet_w18_small": ("norm + residual + relu", 23),
    "ghostnet_050": ("norm + relu", 34),
    "repvgg_a0": ("norm + residual + relu", 5),
    "efficientnet_lite0": ("norm + relu6", 33),
    "ese_vovnet19b_dw": ("norm + relu", 23),
}


def images(device, size=32):
    # With fewer, the last norms see so few values that rounding decides their gradients.
    return torch.randn(6, 3, size, size, dtype=torch.float64, device=device)


def check_classifier(model, device, outcome, count):
    model = with_random_norms(model).to(device, torch.float64)
    optimized = optimize(copy.deepcopy(model))
    for layer in model.modules():
        if isinstance(layer, nn.Hardswish):  # on a GPU, torch's has a sixth in float32
            layer.forward = lambda x: x * (x + 3).clamp(0, 6) / 6
    report = assert_same_step(optimized, model, images(device))
    assert Counter(report.values())[outcome] == count
    x = images(device)
    with torch.no_grad():
        assert_same_step(optimized.eval(), model.eval(), x)
        ran = operators_run_by(lambda: optimized.train()(x))
    assert "encoding::_syncbn_track" in ran
    assert "aten::batch_norm" not in ran


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name, device):
    options = {"weights_backbone": None} if name.startswith(("lraspp", "deeplab")) else {}
    check_classifier(torchvision.models.get_model(name, **options), device, *TORCHVISION[name])


@pytest.mark.parametrize("name", TIMM)
def test_timm(name, device):
    check_classifier(timm.create_model(name), device, *TIMM[name])


def test_hugging_face(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[1, 2], hidden_sizes=[32, 64], embedding_size=8)
    model = transformers.ResNetForImageClassification(config)
    check_classifier(model, device, "norm + residual + relu", 3)


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050", "regnetx_002"])
def test_timms_norms_convert_freeze_and_revert(name, device):
    model = with_random_norms(timm.create_model(name)).to(device, torch.float64)
    converted, x = convert_sync_batchnorm(copy.deepcopy(model)), images(device)
    assert not any(isinstance(layer, timm.layers.BatchNormAct2d) for layer in converted.modules())
    assert any(isinstance(layer, SyncBatchNorm) for layer in converted.modules())
    assert_same_step(convert_sync_batchnorm(converted), model, x)
    report = assert_same_step(optimize(converted), model, x)
    assert not any(outcome.startswith("left") for outcome in report.values())

    reverted = revert_sync_batchnorm(copy.deepcopy(converted))
    assert repr(reverted) == repr(model)
    assert_same_step(reverted, copy.deepcopy(model), x)
    for frozen in (converted, model):
        timm.utils.freeze(frozen)
    assert_close(converted(x), model(x))


DETECTORS = {
    "maskrcnn_resnet50_fpn": {"_multiscale_roi_align", "batched_nms"},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"batched_nms"},
    "retinanet_resnet50_fpn": {"batched_nms"},
}


def freeze_norms(model):
    """As torchvision does for a pretrained backbone."""
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and name.startswith("backbone"):
            parent, _, child = name.rpartition(".")
            frozen = torchvision.ops.FrozenBatchNorm2d(norm.num_features)
            frozen.load_state_dict(norm.state_dict())
            frozen.weight *= 0.5
            setattr(model.get_submodule(parent), child, frozen)
    return model


@pytest.mark.parametrize("name", DETECTORS)
def test_detectors(name, device):
    small = {"min_size": 64, "box_batch_size_per_image": 8, "rpn_post_nms_top_n_test": 8}
    dense = {"min_size": 64, "score_thresh": 0.0, "topk_candidates": 20}
    small = small | {"box_detections_per_img": 4} if "rcnn" in name else dense
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **small)
    model = freeze_norms(with_random_norms(model)).to(device, torch.float64)
    optimized = optimize(copy.deepcopy(model))
    pictures = list(images(device, 64)[:2].sigmoid())
    target = {
        "boxes": pictures[0].new_tensor([[4, 8, 40, 50]]),
        "labels": torch.tensor([1], device=device),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8, device=device),
    }
    assert_same_step(optimized, model, pictures, [target] * 2)
    with torch.no_grad():
        report = assert_same_step(optimized.eval(), model.eval(), pictures)
        ours, theirs = (operators_run_by(lambda m=m: m(pictures)) for m in (optimized, model))
    assert {name for name, outcome in report.items() if outcome == "ours"} == DETECTORS[name]
    assert "encoding::nms" in ours
    assert "torchvision::nms" not in ours
    assert not any(name.startswith("encoding::") for name in theirs)


def test_raft(device):
    model = torchvision.models.optical_flow.raft_small().to(device).eval()
    first, second = images(device, 128)[:2, None].float()  # it makes float32 coordinates
    optimized = optimize(copy.deepcopy(model))
    with torch.backends.cudnn.flags(allow_tf32=False), optimization_report(optimized) as report:
        got, expected = (step(each, (first, second, 2)) for each in (optimized, model))
    assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert report["corr_block"] == "ours"
    assert "encoding::local_correlation" in operators_run_by(lambda: optimized(first, second, 1))
    assert repr(unoptimize(optimized)) == repr(model)


def test_a_frozen_backbone_under_autocast_keeps_less_for_backward(device):
    model = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d).to(device)
    x = images(device, 64).float()

    def run(model):
        with torch.autocast(device, torch.bfloat16):
            return model(x), bytes_kept_for_backward(lambda: model(x))

    (got, ours), (stock, theirs) = run(optimize(copy.deepcopy(model))), run(model)
    exact = model(x)
    assert (got - exact).norm() < 2 * (stock - exact).norm()
    assert ours < theirs
