"""PyTorch-Encoding's residual encoding, rectification and detection functions."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import detection_references
import encoding_references
from legacy import assert_same_function, hook, randn
from support import needs_torchscript


@pytest.fixture
def encoding(old):
    return old("encoding")


def test_functions(encoding, device):
    x, codewords = randn(2, 5, 4, device=device), randn(3, 4, device=device)
    scale, assignments = randn(3, device=device), randn(2, 5, 3, device=device)
    functions = encoding.functions
    assert_same_function(functions.scaled_l2, encoding_references.scaled_l2, x, codewords, scale)
    assert_same_function(functions.scaledL2, encoding_references.scaled_l2, x, codewords, scale)
    assert_same_function(
        functions.aggregate, encoding_references.aggregate, assignments, x, codewords
    )
    assert_same_function(functions.pairwise_cosine, lambda x, c: x @ c.T, x, codewords)
    assert_same_function(
        partial(functions.pairwise_cosine, normalize=True),
        lambda x, c: F.cosine_similarity(x[:, :, None], c, dim=3),
        x,
        codewords,
    )


def test_backward_uses_the_scales_of_its_forward(encoding):
    """A vendored EncodingDrop redraws them in between."""
    x, codewords, scale = randn(2, 5, 4).requires_grad_(), randn(3, 4), randn(3)
    expected = torch.autograd.grad(encoding_references.scaled_l2(x, codewords, scale).sum(), x)
    logits = encoding.functions.scaled_l2(x, codewords, scale)
    scale.data.uniform_(-1, 0)
    torch.testing.assert_close(torch.autograd.grad(logits.sum(), x), expected)


@pytest.mark.parametrize(("generation", "softmax_dim"), [(None, 2), ("0.5", 2), ("0.4", 1)])
@pytest.mark.parametrize("name", ["Encoding", "EncodingDrop"])
def test_layers(device, generation, softmax_dim, name):
    with hook(generation=generation) as old:
        layer_class = getattr(old("encoding.nn.encoding"), name)
        assert layer_class is getattr(old("encoding").nn, name)
    layer, x = layer_class(4, 3).to(device).double().eval(), randn(2, 4, 3, 3, device=device)
    y = layer(x)
    assert list(layer.state_dict()) == ["codewords", "scale"]
    assert layer.scale.eq(-0.5).all() == (name == "EncodingDrop")
    assert repr(layer).startswith(f"{name}(N x 4=>3x4")
    assert layer_class(4, 3, softmax_dim=3 - softmax_dim).softmax_dim == 3 - softmax_dim
    torch.testing.assert_close(
        y, encoding_references.encode(x, layer.codewords, layer.scale, softmax_dim)
    )

    del layer.softmax_dim  # as the original pickled it
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), y)


@pytest.mark.parametrize("module", ["encoding.functions", "rfconv.function"])
@pytest.mark.parametrize("average", [False, True])
def test_rectify(old, device, module, average):
    x, options = randn(2, 3, 9, 8, device=device), ((3, 5), (2, 1), (1, 2), (1, 1), average)
    assert_same_function(
        lambda y: old(module).rectify(y, x, *options),
        lambda y: encoding_references.rectify(y, (9, 8), *options),
        randn(2, 4, 5, 8, device=device),
    )


@needs_torchscript
def test_a_trace_of_rectify_takes_other_sizes(encoding):
    def rectify(x):
        return encoding.functions.rectify(x, x, 3, 1, 1, 1, False)

    x = torch.ones(1, 1, 6, 7)
    torch.testing.assert_close(torch.jit.trace(rectify, torch.ones(1, 1, 4, 4))(x), rectify(x))


@pytest.mark.parametrize("module", ["encoding.nn", "rfconv"])
def test_rectified_convolution(old, module):
    layer = old(module).RFConv2d(1, 1, 3, 1, 1, 1, 1, False, "zeros", True)
    torch.nn.init.ones_(layer.weight)
    torch.testing.assert_close(layer(torch.ones(1, 1, 4, 4)), torch.ones(1, 1, 4, 4))


def test_non_max_suppression(encoding, device):
    # As corners, the second would not overlap the first.
    boxes = torch.tensor([[[4.0, 4, 4, 4], [4, 4, 4, 5], [20, 20, 2, 2]]], device=device)
    scores = torch.tensor([[0.5, 0.9, 0.1]], device=device)
    for function in (encoding.functions.NonMaxSuppression, encoding.cpu.non_max_suppression):
        result = function(boxes, scores, 0.7)
        assert type(result) is list
        assert [tensor.dtype for tensor in result] == [torch.uint8, torch.int64]
        assert [tensor.tolist() for tensor in result] == [[[1, 0, 1]], [[1, 0, 2]]]


@pytest.mark.parametrize("module", ["encoding.cpu", "encoding.gpu"])
def test_roi_align(old, device, module):
    native, x = old(module), randn(2, 3, 9, 8, device=device).requires_grad_()
    rois = x.new_tensor([[1, 1, 2, 11, 15], [0, 3, 0, 9, 7]])
    expected = detection_references.roi_align(x, rois, 0.5, 2, 3, 2)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(native.roi_align_forward(x, rois, 2, 3, 0.5, 2), expected)
    torch.testing.assert_close(
        native.roi_align_backward(rois, grad, *x.shape, 2, 3, 0.5, 2),
        torch.autograd.grad(expected, x, grad)[0],
    )
    with pytest.raises(RuntimeError, match=r"expected grad_output to be of shape \[2, 3, 3, 2\]"):
        native.roi_align_backward(rois, grad, *x.shape, 3, 2, 0.5, 2)


def test_box_encoder(encoding, device):
    tensor = partial(torch.tensor, device=device)
    anchors = tensor([[0.0, 0, 2, 2], [4, 4, 8, 8]])
    arguments = tensor([[4.0, 4, 8, 10]]), tensor([0, 0, 1]).int(), tensor([7]), anchors, 0.5
    boxes, labels = result = encoding.gpu.box_encoder(2, *arguments)
    assert type(result) is list
    assert boxes.tolist() == [[1, 1, 2, 2], [6, 6, 4, 4], [1, 1, 2, 2], [6, 7, 4, 6]]
    assert labels.tolist() == [0, 0, 0, 7]
    with pytest.raises(
        RuntimeError, match=r"box_encoder: expected bbox_offsets .* \[4\], got \[3\]"
    ):
        encoding.gpu.box_encoder(3, *arguments)


@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_random_horiz_flip(encoding, device, nhwc, p):
    images, boxes = randn(8, 2, 3, 4, device=device), torch.rand(310, 4, device=device)
    offsets = [-5, 2, 2, 300, 301, 303, 304, 306, 309]
    expected_images, expected_boxes = images.clone(), boxes.clone()
    torch.manual_seed(1)
    for image in (torch.rand(8, device=device) >= p).nonzero().flatten().tolist():
        rows = slice(max(offsets[image], 0), offsets[image + 1])
        expected_images[image] = images[image].flip(1 if nhwc else 2)
        expected_boxes[rows, 0], expected_boxes[rows, 2] = 1 - boxes[rows, 2], 1 - boxes[rows, 0]

    torch.manual_seed(1)
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    result = encoding.gpu.random_horiz_flip(images, boxes, offsets, p, nhwc)
    assert type(result) is list
    assert result[1] is boxes
    torch.testing.assert_close(result, [expected_images, expected_boxes], rtol=0, atol=0)
    with pytest.raises(
        RuntimeError, match=r"expected bbox_offsets to be of shape \[9\], got \[8\]"
    ):
        encoding.gpu.random_horiz_flip(images, boxes, offsets[1:], p, nhwc)
