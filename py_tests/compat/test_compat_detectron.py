"""The names of Detectron.pytorch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import detection_references as references
from legacy import assert_same_function, randn


@pytest.fixture
def features_and_rois(device):
    features = randn(2, 3, 9, 8, device=device)
    return features, features.new_tensor([[1, 1, 2, 11, 15], [0, 3, 0, 9, 7]])


@pytest.mark.parametrize(
    ("package", "reference", "ratio"),
    [
        ("model.roi_align", references.roi_sample, ()),
        ("modeling.roi_xfrom.roi_align", references.roi_align, (3.0,)),
    ],
    ids=["model", "roi_xfrom"],
)
@pytest.mark.parametrize(
    ("folder", "name", "pool"),
    [
        ("functions", "RoIAlignFunction", None),
        ("modules", "RoIAlign", None),
        ("modules", "RoIAlignAvg", F.avg_pool2d),
        ("modules", "RoIAlignMax", F.max_pool2d),
    ],
)
def test_roi_align(old, features_and_rois, package, reference, ratio, folder, name, pool):
    def expected(features, rois):
        if pool is None:
            return reference(features, rois, 0.5, 2, 3, *map(int, ratio))
        return pool(reference(features, rois, 0.5, 3, 4, *map(int, ratio)), 2, 1)

    layer = getattr(old(f"{package}.{folder}.roi_align"), name)(2.0, 3.0, 0.5, *ratio)
    assert (layer.aligned_height, layer.aligned_width, layer.spatial_scale) == (2, 3, 0.5)
    assert_same_function(layer, expected, *features_and_rois, wanted=[0])


@pytest.mark.parametrize(
    ("folder", "name"), [("functions", "RoIPoolFunction"), ("modules", "_RoIPooling")]
)
def test_roi_pool(old, features_and_rois, folder, name):
    assert_same_function(
        getattr(old(f"model.roi_pooling.{folder}.roi_pool"), name)(2.0, 3.0, 0.5),
        lambda features, rois: references.roi_pool(features, rois, 0.5, 2, 3)[0],
        *features_and_rois,
        wanted=[0],
    )


def test_roi_crop(old, device):
    tensors = randn(2, 3, 9, 8, device=device), randn(4, 2, 3, 2, device=device).tanh()
    for layer in (
        old("model.roi_crop.functions.roi_crop").RoICropFunction(),
        old("model.roi_crop.functions.crop_resize").RoICropFunction(),
        old("model.roi_crop.modules.roi_crop")._RoICrop(layout="BCHW"),
    ):
        assert_same_function(layer, references.roi_crop, *tensors)


def test_nms_goes_by_row_and_counts_pixels_inclusively(old, device):
    dets = torch.tensor([[0, 0, 1, 1, 0.1], [1, 0, 2, 1, 0.9], [5, 5, 6, 6, 0.5]], device=device)
    nms = old("model.nms.nms_wrapper").nms
    for function in (old("model.nms.nms_gpu").nms_gpu, nms, partial(nms, force_cpu=True)):
        expected = torch.tensor([[0], [2]], dtype=torch.int32, device=device)
        torch.testing.assert_close(function(dets, 0.3), expected)
    assert nms(dets[:0], 0.3) == []
    with pytest.raises(RuntimeError, match=r"expected dets to be of shape \[\*, 5\], got \[3, 4\]"):
        nms(dets[:, :4], 0.3)


def test_the_extension_for_torch_1_0_pools(old, features_and_rois):
    native = old("model._C")
    features, rois = features_and_rois
    features = features.contiguous(memory_format=torch.channels_last).requires_grad_()
    grad = randn(2, 3, 2, 3, device=features.device)
    pooled, argmax = native.roi_pool_forward(features, rois, 0.5, 2, 3)
    results = [
        (
            native.roi_align_forward(features, rois, 0.5, 2, 3, 2),
            native.roi_align_backward(grad, rois, 0.5, 2, 3, *features.shape, 2),
            references.roi_align(features, rois, 0.5, 2, 3, 2),
        ),
        (
            pooled,
            native.roi_pool_backward(grad, features, rois, argmax, 0.5, 2, 3, *features.shape),
            references.roi_pool(features, rois, 0.5, 2, 3)[0],
        ),
    ]
    for output, gradient, expected in results:
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, features, grad)[0])
        assert output.is_contiguous()
        assert gradient.is_contiguous()


def test_the_extension_for_torch_1_0_keeps_ascending_rows(old, device):
    dets = torch.tensor([[0, 0, 1, 1, 0.1], [5, 5, 6, 6, 0.5], [1, 0, 2, 1, 0.9]], device=device)
    nms = old("model._C").nms
    assert nms(dets[:, :4], dets[:, 4], 0.3).tolist() == [1, 2]
    assert nms(torch.empty(0), torch.empty(0), 0.3).tolist() == []
