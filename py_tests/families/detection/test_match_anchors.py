"""match_anchors, whose results equal those of the reference on every device."""

import pytest
import torch

from box_cases import check_exactly, jittered, scattered, whole_boxes
from support import DTYPES, each_dtype, each_non_finite

ANCHORS = [[0, 0, 4, 4], [10, 0, 14, 4], [20, 0, 24, 4]]


def check(device, boxes, offsets, anchors, labels=None, **options):
    """Unless `labels` are given, they count the boxes from 1."""
    labels = torch.arange(1, len(boxes) + 1) if labels is None else labels
    tensors = {
        "boxes": boxes,
        "labels": labels,
        "offsets": torch.as_tensor(offsets),
        "anchors": anchors,
    }
    return check_exactly("match_anchors", device, **tensors, **options)


def matches(device, boxes, anchors=ANCHORS, dtype=torch.float32, **options):
    """For one image: the number of each anchor's box, or 0."""
    boxes, anchors = (torch.tensor(rows, dtype=dtype) for rows in (boxes, anchors))
    return check(device, boxes, [0, len(boxes)], anchors, **options)[1][0].tolist()


@pytest.mark.portable
@pytest.mark.parametrize(
    ("counts", "anchors"),
    [
        ([1], 1),
        ([8, 0, 3, 60], 8732),
        ([31, 32, 33], 255),
        ([255, 256, 257], 257),
        ([3000, 1, 1025], 300),
        ([40], 7),
        ([2] * 300, 65),
        ([5, 2], 70_001),
    ],
    ids=[
        "one",
        "ssd300",
        "warps",
        "blocks",
        "thousands",
        "few_anchors",
        "many_images",
        "many_anchors",
    ],
)
def test_sizes(device, counts, anchors, unwritten_memory_is_nan):
    anchors = scattered(anchors)
    check(device, jittered(anchors, sum(counts)), torch.tensor([0, *counts]).cumsum(0), anchors)


def test_more_images_than_a_grid_dimension(device):
    boxes, anchors = (torch.tensor(ANCHORS, dtype=torch.float32, device=device) for _ in range(2))
    offsets = torch.tensor([0, 3], device=device).repeat(33_001)
    labels = torch.ops.encoding.match_anchors(
        boxes, torch.arange(1, 4, device=device), offsets, anchors
    )[1]
    assert labels.shape == (66_001, 3)
    assert labels[::2].tolist() == [[1, 2, 3]] * 33_001
    assert not labels[1::2].any()


@each_dtype
@pytest.mark.parametrize("box_dtype", DTYPES, ids=str)
def test_dtypes(device, dtype, box_dtype):
    anchors = scattered(500)
    boxes = jittered(anchors, 30).double() * (1 + 1e-9)
    check(device, boxes.to(box_dtype), [0, 10, 30], anchors.to(dtype))


@pytest.mark.parametrize("label_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("offset_dtype", [torch.int32, torch.int64], ids=str)
def test_labels_of_any_value(device, label_dtype, offset_dtype):
    limits = torch.iinfo(label_dtype)
    labels = torch.tensor([limits.min, 0, limits.max], dtype=label_dtype)
    anchors = torch.tensor(ANCHORS, dtype=torch.float32)
    _, got = check(device, anchors + 1, torch.tensor([0, 3], dtype=offset_dtype), anchors, labels)
    assert got.tolist() == [labels.tolist()]


@pytest.mark.parametrize("iou_threshold", [0.0, 0.25, 1 / 3, 0.5, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_many_ties(device, iou_threshold, dtype):
    boxes, anchors = (whole_boxes(count, span=6, largest=4).to(dtype) for count in (400, 1500))
    check(device, boxes, [0, 3, 40, 400], anchors, iou_threshold=iou_threshold)


def test_targets_are_centres_and_sizes(device):
    anchors = torch.tensor(ANCHORS[:2], dtype=torch.float32)
    boxes, labels = check(
        device, torch.tensor([[1.0, 0, 4, 5]]), [0, 1], anchors, torch.tensor([7])
    )
    assert boxes.tolist() == [[[2.5, 2.5, 3, 5], [12, 2, 4, 4]]]
    assert labels.tolist() == [[7, 0]]


def test_overlap_must_exceed_the_threshold(device):
    anchors = [[0, 0, 10, 1], [0, 0, 5, 1], [0, 0, 3, 1]]
    assert matches(device, anchors[:1], anchors) == [1, 0, 0]
    assert matches(device, anchors[:1], anchors, iou_threshold=0.3) == [1, 1, 0]
    assert matches(device, anchors[:1], anchors, torch.float64, iou_threshold=0.3 - 1e-12) == [
        1,
        1,
        1,
    ]


def test_overlaps_within_rounding_of_the_threshold(device):
    box = torch.tensor([[0.1, 0.3, 70.7, 50.9]])
    widths = 0.5 + 0.4 * torch.rand(3000, 1, dtype=torch.float64)
    sides = (box[:, 2:] - box[:, :2]) * torch.cat([widths, 0.45 / widths], 1)
    anchors = torch.cat([box[:, :2].expand(3000, 2), box[:, :2] + sides], 1).float()
    _, labels = check(device, box, [0, 1], anchors, iou_threshold=0.45)
    assert 300 < labels.sum() < 2700


def test_anchor_takes_the_first_of_equal_boxes_and_the_last_claim_wins(device):
    assert matches(device, [ANCHORS[0]] * 3, [ANCHORS[0]] * 2) == [3, 1]


def test_claim_overrides_a_better_overlap(device):
    assert matches(device, [ANCHORS[1], [10, 0, 11, 1]]) == [0, 2, 0]


def test_box_that_overlaps_nothing_claims_the_first_anchor(device):
    assert matches(device, [[50, 50, 60, 60]]) == [1, 0, 0]


def test_box_claims_the_first_of_equal_anchors(device):
    anchors = [ANCHORS[2]] * 1000
    anchors[255] = anchors[256] = anchors[768] = ANCHORS[0]
    assert matches(device, [[0, 0, 1, 1]], anchors).index(1) == 255


@each_non_finite
@pytest.mark.parametrize("column", range(4))
def test_non_finite_box_is_ignored(device, value, column):
    bad = list(ANCHORS[1])
    bad[column] = value
    assert matches(device, [bad]) == [0, 0, 0]
    assert matches(device, [bad, ANCHORS[1], bad]) == [0, 2, 0]


def test_nan_overlap_counts_as_zero(device):
    point, broken = [2, 2, 2, 2], [torch.nan, 0, 4, 4]
    assert matches(device, [point], [point, ANCHORS[0]], iou_threshold=0.0) == [1, 0]
    assert matches(device, [[0, 0, 1, 1]], [broken, ANCHORS[0]]) == [0, 1]
    assert matches(device, [ANCHORS[2]], [broken, ANCHORS[0]]) == [1, 0]


def test_any_coordinates(device):
    """Inverted boxes have negative areas, and so overlaps of -0."""
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 1e-30, 0, 9])
    boxes, anchors = (
        whole_boxes(n).where(torch.rand(n, 4) > 0.15, extremes[torch.randint(8, (n, 4))])
        for n in (120, 600)
    )
    check(device, boxes, torch.arange(0, 121, 4), anchors)


@pytest.mark.parametrize(
    "offsets",
    [
        [0, 30, 10, 40, 0, 40],
        [40, 20, 0],
        [-5, 7, 99, 3],
        [5, 5, 12],
        [-(2**63), 2**63 - 1, 2**32 + 3, 2, 2**32],
    ],
    ids=["overlapping", "reversed", "out_of_range", "rows_unused", "beyond_32_bits"],
)
def test_any_offsets(device, offsets):
    anchors = scattered(300)
    check(device, jittered(anchors, 40), offsets, anchors)


@pytest.mark.parametrize(
    ("boxes", "offsets", "anchors"),
    [(0, [0, 0, 4], 5), (3, [0], 5), (3, [0, 3], 0)],
    ids=["no_boxes", "no_images", "no_anchors"],
)
def test_empty(device, boxes, offsets, anchors, unwritten_memory_is_nan):
    _, labels = check(device, scattered(boxes), offsets, scattered(anchors))
    assert labels.shape == (len(offsets) - 1, anchors)
    assert not labels.any()
