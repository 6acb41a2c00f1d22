"""nms_mask: batches, padding and (left, top, width, height)."""

import pytest
import torch

from box_cases import check_nms_mask, clustered
from support import DTYPES, each_dtype

nms_mask = torch.ops.encoding.nms_mask


def test_mask_is_indexed_by_rank(device):
    boxes = torch.tensor([[[0.0, 0, 4, 4], [9, 9, 12, 12], [0, 0, 4, 4]]])
    mask, order = check_nms_mask(device, boxes, torch.tensor([[0.5, 0.1, 0.9]]), 0.5)
    assert order.tolist() == [[2, 0, 1]]
    assert mask.tolist() == [[True, False, True]]


@pytest.mark.parametrize(
    "shape", [(1, 1), (7, 1), (3, 33), (5, 513), (300, 20), (16, 2000)], ids=str
)
@pytest.mark.parametrize("classes", [None, 3])
def test_batches(device, shape, classes, unwritten_memory_is_nan):
    labels = torch.randint(classes, shape, dtype=torch.int32) if classes else None
    check_nms_mask(device, clustered(*shape, per_object=100), torch.rand(shape), 0.4, labels=labels)


@pytest.mark.parametrize("xywh", [False, True], ids=["corners", "xywh"])
def test_areas_are_not_kept_in_16_bits(device, xywh):
    boxes = torch.tensor([[[0, 0, 400, 400], [8, 8, 408, 408]]], dtype=torch.half, device=device)
    mask, _ = nms_mask(boxes, boxes.new_tensor([[0.9, 0.8]]), 0.5, xywh=xywh)
    assert mask.tolist() == [[True, False]]


def test_more_images_than_a_grid_dimension(device):
    boxes, scores = clustered(7, 3), torch.rand(7, 3)
    expected = check_nms_mask(device, boxes, scores, 0.6)
    got = nms_mask(boxes.repeat(9500, 1, 1).to(device), scores.repeat(9500, 1).to(device), 0.6)
    for result, few in zip(got, expected, strict=True):
        assert torch.equal(result.cpu(), few.repeat(9500, 1))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=str)
def test_empty(device, shape):
    mask, order = nms_mask(
        torch.ones(*shape, 4, device=device), torch.ones(shape, device=device), 0.5
    )
    assert (mask.shape, mask.dtype, order.shape, order.dtype) == (
        shape,
        torch.bool,
        shape,
        torch.int64,
    )


@each_dtype
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_xywh(device, dtype, offset):
    boxes = clustered(2, 600)
    boxes[..., 2:] -= boxes[..., :2]
    check_nms_mask(device, boxes.to(dtype), torch.rand(2, 600), 0.5, xywh=True, offset=offset)


def test_xywh_takes_areas_from_the_rounded_corners(device):
    """From 2^24 on, float32 has steps of 2, so a width of 0.9 vanishes and one of 1.1 becomes 2."""
    boxes = torch.tensor([[[2.0**24, 0, width, 1]] * 2 for width in (0.9, 1.1)])
    mask, _ = check_nms_mask(device, boxes, torch.ones(2, 2), 0.9, xywh=True)
    assert mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("score_threshold", [-torch.inf, -0.0, 0.3, 0.5, 1.0, torch.inf, torch.nan])
@pytest.mark.parametrize("score_dtype", DTYPES, ids=str)
def test_score_thresholds(device, score_threshold, score_dtype):
    values = torch.tensor(
        [torch.nan, torch.inf, -torch.inf, *(i / 10 for i in range(11))], dtype=torch.float64
    )
    scores = values[torch.randint(len(values), (2, 600))].to(score_dtype)
    check_nms_mask(device, clustered(2, 600), scores, 0.5, score_threshold=score_threshold)


def test_box_at_or_below_the_score_threshold_suppresses_nothing(device):
    boxes = torch.tensor([[[0.0, 0, 4, 4], [0, 0, 4, 4], [9, 9, 12, 12]]])
    scores = torch.tensor([[torch.nan, 0.9, 0.5]])
    mask, order = check_nms_mask(device, boxes, scores, 0.5, score_threshold=0.5)
    assert (mask.tolist(), order.tolist()) == ([[False, True, False]], [[0, 1, 2]])


@pytest.mark.parametrize(
    ("box_dtype", "score_dtype", "passes"),
    [
        (torch.float64, torch.float32, False),
        (torch.float32, torch.float64, True),
        (torch.float16, torch.float16, True),
    ],
    ids=str,
)
def test_score_threshold_is_float32_unless_the_scores_are_float64(
    device, box_dtype, score_dtype, passes
):
    """0.3 rounds up in float32, and further up in float16."""
    boxes, scores = torch.ones(1, 1, 4, dtype=box_dtype), torch.tensor([[0.3]]).to(score_dtype)
    assert check_nms_mask(device, boxes, scores, 0.5, score_threshold=0.3)[0].item() == passes


def test_padding_a_ragged_batch_changes_nothing(device):
    counts = [0, 1, 511, 512, 1100]
    boxes, scores = clustered(5, 1100).to(device), torch.rand(5, 1100).to(device)
    for image, count in enumerate(counts):
        boxes[image, count:], scores[image, count:] = torch.nan, -torch.inf
    mask, order = nms_mask(boxes, scores, 0.5, score_threshold=-1.0)
    for image, count in enumerate(counts):
        alone = torch.ops.encoding.nms(boxes[image, :count], scores[image, :count], 0.5)
        assert order[image][mask[image]].tolist() == alone.tolist()
