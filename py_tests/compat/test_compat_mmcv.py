"""``mmcv._ext``, called as mmcv's Python calls it, and mmengine's checkpoints."""

import importlib.util
import itertools
import math
import pickle
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import correlation_references
import detection_references
from encoding_ops import compat
from encoding_ops.compat import _hook
from legacy import hook, randn
from repositories import inside, packages, write

SIZE, SCALE = (2, 3), 0.5
# Inside, overhanging, smaller than a pixel, outside and inverted.
ROIS = [
    [0, 1.3, 2.1, 13.2, 11.7],
    [1, -5.2, -3.3, 19.4, 8.6],
    [1, 4.2, 4.4, 4.9, 5.3],
    [0, 40.1, 40.2, 50.3, 50.4],
    [1, 9.3, 9.1, 2.4, 3.2],
]


@pytest.fixture
def ext(old):
    return old("mmcv._ext")


def with_gradient(reference, input, grad):
    leaf = input.detach().cpu().double().requires_grad_()
    output = reference(leaf)
    gradient = torch.autograd.grad(output, leaf, grad.cpu().double())[0]
    return output.detach().to(input), gradient.to(input)


def roi_align(ext, input, rois, grad, **options):
    output, grad_input = torch.zeros_like(grad), torch.zeros_like(input)
    argmax = [input.new_zeros(0 if options["pool_mode"] else grad.shape) for _ in "yx"]
    options |= {"aligned_height": SIZE[0], "aligned_width": SIZE[1], "spatial_scale": SCALE}
    ext.roi_align_forward(input, rois, output, *argmax, **options)
    ext.roi_align_backward(grad, rois, *argmax, grad_input, **options)
    return output, grad_input


def roi_pool(ext, input, rois, grad):
    output, grad_input = torch.zeros_like(grad), torch.zeros_like(input)
    argmax = torch.zeros_like(grad, dtype=torch.int)
    options = {"pooled_height": SIZE[0], "pooled_width": SIZE[1], "spatial_scale": SCALE}
    ext.roi_pool_forward(input, rois, output, argmax, **options)
    ext.roi_pool_backward(grad, rois, argmax, grad_input, **options)
    return output, grad_input


def pooling_problem(device, dtype=torch.float64):
    tensors = randn(2, 3, 7, 8), torch.tensor(ROIS), randn(len(ROIS), 3, *SIZE)
    return [tensor.to(device, dtype) for tensor in tensors]


def largest_samples(input, rois, ratio, aligned):
    """Each roi's samples are those of one with as many bins as it has samples."""
    outputs = []
    for roi in rois.cpu().double():
        extents = (roi[[4, 3]] - roi[[2, 1]]).mul(SCALE).clamp(min=None if aligned else 1, max=99)
        counts = [ratio or math.ceil(e / bins) for e, bins in zip(extents, SIZE, strict=True)]
        if min(counts) < 1:
            outputs.append(input.new_zeros(1, input.size(1), *SIZE))
            continue
        fine = SIZE[0] * counts[0], SIZE[1] * counts[1]
        samples = detection_references.roi_align(input, roi[None], SCALE, *fine, 1, aligned)
        outputs.append(torch.nn.functional.max_pool2d(samples, counts))
    return torch.cat(outputs)


def largest_pixels(input, rois):
    def span(low, high, index, bins):
        start, step = low * SCALE, (high + 1 - low) * SCALE / bins
        ends = math.floor(start + index * step), math.ceil(start + (index + 1) * step)
        return slice(*(max(end, 0) for end in ends)) if step > 0 else slice(0)

    output = input.new_zeros(len(rois), input.size(1), *SIZE)
    for r, (image, x1, y1, x2, y2) in enumerate(rois.tolist()):
        for i, j in itertools.product(*map(range, SIZE)):
            pixels = input[int(image), :, span(y1, y2, i, SIZE[0]), span(x1, x2, j, SIZE[1])]
            if pixels.numel():
                output[r, :, i, j] = pixels.flatten(1).max(1).values
    return output


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("pool_mode", [0, 1], ids=["max", "avg"])
def test_roi_align(ext, device, pool_mode, ratio, aligned):
    input, rois, grad = pooling_problem(device)

    def reference(input):
        if pool_mode == 0:
            return largest_samples(input, rois, ratio, aligned)
        return detection_references.roi_align(input, rois.cpu(), SCALE, *SIZE, ratio, aligned)

    options = {"sampling_ratio": ratio, "pool_mode": pool_mode, "aligned": aligned}
    assert_close(
        roi_align(ext, input, rois, grad, **options), with_gradient(reference, input, grad)
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_roi_pool_does_not_round_its_rois(ext, device, dtype):
    input, rois, grad = pooling_problem(device, dtype)
    expected = with_gradient(lambda input: largest_pixels(input, rois), input, grad)
    assert_close(roi_pool(ext, input, rois, grad), expected)


def test_no_rois(ext, device):
    input, rois, grad = pooling_problem(device)
    arguments = ext, input, rois[:0], grad[:0]
    results = [roi_pool(*arguments)] + [
        roi_align(*arguments, sampling_ratio=0, pool_mode=mode, aligned=True) for mode in (0, 1)
    ]
    assert_close(results, [(grad[:0], torch.zeros_like(input))] * 3)


def test_correlation(ext, device):
    pairs = {"k": (3, 1), "patch": (3, 5), "d": (2, 1), "pad": (1, 2)}
    pairs |= {"dilation": (1, 2), "dilation_patch": (2, 3)}
    sizes = {stem + axis: pair[i] for stem, pair in pairs.items() for i, axis in enumerate("HW")}
    maps = [randn(2, 3, 7, 8, device=device).requires_grad_() for _ in range(2)]
    expected = correlation_references.correlation(*maps, *pairs.values())
    output, grad = torch.zeros_like(expected), torch.randn_like(expected)
    gradients = [torch.zeros_like(map) for map in maps]
    ext.correlation_forward(*maps, output, **sizes)
    ext.correlation_backward(grad, *maps, *gradients, **sizes)
    assert_close([output, *gradients], [expected, *torch.autograd.grad(expected, maps, grad)])


def scored_boxes(device):
    corners = 12 * torch.rand(40, 2, dtype=torch.float64)
    boxes = torch.cat([corners, corners + 4 + 6 * torch.rand_like(corners)], 1)
    return boxes.to(device), torch.rand_like(boxes[:, 0]).to(device)


@pytest.mark.parametrize("offset", [0, 1])
def test_nms(ext, device, offset):
    boxes, scores = scored_boxes(device)
    expected = detection_references.nms(boxes, scores, 0.4, offset=offset)
    assert ext.nms(boxes, scores, iou_threshold=0.4, offset=offset).tolist() == expected.tolist()


def soft_nms(boxes, scores, method, offset):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    left, kept = dict(enumerate(scores)), {}
    while left:
        best = max(left, key=left.get)
        kept[best], a = left.pop(best), boxes[best]
        for index in left:
            b = boxes[index]
            shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
            iou = shared / (area(*a) + area(*b) - shared)
            left[index] *= [iou < 0.3, 1 - iou * (iou >= 0.3), math.exp(-iou * iou / 0.5)][method]
        left = {index: score for index, score in left.items() if score >= 0.1}
    return kept


@pytest.mark.parametrize("count", [0, 40])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("method", range(3))
def test_soft_nms(ext, device, method, offset, count):
    boxes, scores = (tensor[:count] for tensor in scored_boxes(device))
    dets, before = boxes.new_empty(count, 5), scores.clone()
    kept = ext.softnms(
        boxes, scores, dets, iou_threshold=0.3, sigma=0.5, min_score=0.1, method=method,
        offset=offset,
    )  # fmt: skip
    expected = soft_nms(boxes.tolist(), scores.tolist(), method, offset)
    assert kept.tolist() == list(expected)
    lowered = scores.new_tensor(list(expected.values()))
    assert_close(dets[: len(kept)], torch.cat([boxes[kept], lowered[:, None]], 1))
    assert torch.equal(scores, before)


@pytest.mark.portable
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", range(3))
def test_soft_nms_of_many_boxes(ext, method, dtype):
    corners, sides = torch.rand(2, 301, 2, dtype=dtype)
    boxes, scores = torch.cat([corners, corners + sides / 5], 1), torch.rand(301, dtype=dtype)
    dets = boxes.new_empty(301, 5)
    kept = ext.softnms(boxes, scores, dets, 0.3, 0.5, 0.1, method, 0)
    expected = soft_nms(boxes.tolist(), scores.tolist(), method, 0)
    assert 128 < len(kept) < 280  # so boxes are removed on the way
    assert kept.tolist() == list(expected)
    assert_close(dets[: len(kept), 4], scores.new_tensor(list(expected.values())))


@pytest.mark.parametrize(
    ("scores", "min_score", "expected"),
    [
        ([0.5, 0.5, 0.7, 0.5], 0.1, [2, 0, 1, 3]),
        ([0.5, 0.6, 0.7, 0.5], 2, [2]),  # as in mmcv, the best is kept whatever its score
        ([0.5, math.nan, 0.7, math.nan], 0.1, [1, 2, 0]),
        ([-math.inf, 0.5, -math.inf, -1], -math.inf, [1, 3, 0, 2]),
    ],
)
def test_soft_nms_orders_empty_boxes_by_score_and_index(ext, scores, min_score, expected):
    dets = torch.empty(4, 5)
    kept = ext.softnms(torch.ones(4, 4), torch.tensor(scores), dets, 0.3, 0.5, min_score, 2, 0)
    assert kept.tolist() == expected
    assert_close(dets[: len(kept), 4], torch.tensor(scores)[kept], equal_nan=True)


def focal_loss(ext, input, target, weight, gamma):
    output, gradient = torch.zeros_like(input), torch.zeros_like(input)
    ext.sigmoid_focal_loss_forward(input, target, weight, output, gamma=gamma, alpha=0.3)
    ext.sigmoid_focal_loss_backward(input, target, weight, gradient, gamma=gamma, alpha=0.3)
    return output, gradient


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize("weights", [[], [0.5, 2, 3]])
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss(ext, device, gamma, weights, dtype):
    input, classes = 3 * randn(5, 3, device=device).to(dtype), [0, 2, 3, 1, 3]  # 3 is background

    def reference(x):
        p, is_class = x.sigmoid(), torch.eye(4, 3, dtype=torch.bool)[classes]
        hit, miss = -0.3 * (1 - p) ** gamma * p.log(), -0.7 * p**gamma * (1 - p).log()
        return hit.where(is_class, miss) * x.new_tensor([*(weights or [1] * 3), 1])[classes, None]

    target = torch.tensor(classes, device=device)
    assert_close(
        focal_loss(ext, input, target, input.new_tensor(weights), gamma),
        with_gradient(reference, input, torch.ones_like(input)),
    )


def test_focal_loss_of_saturated_logits(ext, device):
    input = torch.tensor([[200.0, -200], [200, -200]], device=device)
    results = focal_loss(ext, input, torch.arange(2, device=device), input.new_empty(0), 2)
    assert_close(
        torch.stack(results), input.new_tensor([[[0, 0], [140, 60]], [[0, 0], [0.7, -0.3]]])
    )


def test_bad_arguments(ext):
    input, rois, grad = pooling_problem("cpu")
    options = {"sampling_ratio": 0, "aligned": True}
    with pytest.raises(ValueError, match="expected pool_mode to be 0"):
        roi_align(ext, input, rois, grad, pool_mode=2, **options)
    with pytest.raises(RuntimeError, match="at most 256 samples along a bin"):
        roi_align(ext, input, rois * 1000, grad, pool_mode=0, **options)
    with pytest.raises(RuntimeError, match=r"roi_pool_forward: expected output to be of shape \[5"):
        roi_pool(ext, input, rois, grad[:2])
    with pytest.raises(TypeError, match="correlation_forward: expected the keywords"):
        ext.correlation_forward(input, input, input, kH=1)
    with pytest.raises(RuntimeError, match="soft_nms: expected sigma to be positive"):
        ext.softnms(rois[:, 1:], rois[:, 0], rois, 0.3, 0, 0.1, 2, 0)
    with pytest.raises(RuntimeError, match=r"expected target to be of shape \[5\]"):
        focal_loss(ext, rois, torch.arange(4), rois.new_empty(0), 2)


def test_other_functions_exist_and_raise_when_called(ext):
    assert importlib.util.find_spec("mmcv._ext") is not None  # mmengine asks
    assert "encoding-ops" in ext.get_compiler_version()
    assert not hasattr(ext, "__file__")
    function = ext.deform_roi_pool_forward
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.deform_roi_pool_forward is not"):
        function(torch.ones(1), kW=3)


def test_an_extension_that_loads_is_kept(tmp_path):
    with hook(write(tmp_path, packages("mmcv") | {"mmcv/_ext.py": "OWN = 1"})) as old:
        assert old("mmcv._ext").OWN == 1


def test_an_extension_that_does_not_load_is_replaced(tmp_path):
    write(tmp_path, packages("mmcv") | {f"mmcv/_ext{EXTENSION_SUFFIXES[0]}": "no library"})
    with hook(tmp_path) as old, pytest.warns(UserWarning, match=r"mmcv\._ext does not load"):
        assert "nms" in old("mmcv._ext").__all__


MMENGINE = {
    "__init__.py": "",
    "logging/history_buffer.py": "class HistoryBuffer:\n  def mean(self): ...\n  def other(_): ...",
    "runner/checkpoint.py": """
        import torch

        class CheckpointLoader:
            @classmethod
            def load_checkpoint(cls, filename): return torch.load(filename)
    """,
}


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_mmengine_loads_its_logs_and_nothing_more(tmp_path, is_imported_first):
    file, allowed = tmp_path / "epoch_1.pth", set(torch.serialization.get_safe_globals())
    with hook(write(tmp_path, inside("mmengine", MMENGINE))) as old:
        if is_imported_first:
            sys.meta_path.remove(_hook.FINDER)
            old("mmengine.runner.checkpoint")
            compat.install()
        load = old("mmengine.runner.checkpoint").CheckpointLoader.load_checkpoint
        history = old("mmengine.logging.history_buffer").HistoryBuffer()
        vars(history).update(log=np.arange(3.0), statistic=type(history).mean)
        torch.save(history, file)
        assert load(file).log.tolist() == [0, 1, 2]
        assert load(file).statistic is type(history).mean
        with pytest.raises(pickle.UnpicklingError, match="HistoryBuffer"):
            torch.load(file)
        torch.save(type(history).other, file)
        with pytest.raises(pickle.UnpicklingError, match=r"only of a statistic .* got 'other'"):
            load(file)
    assert set(torch.serialization.get_safe_globals()) == allowed
