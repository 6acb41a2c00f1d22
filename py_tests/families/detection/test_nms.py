"""nms: its order and its decisions, which equal those of the reference on every device."""

import pytest
import torch

from box_cases import check_nms, check_nms_mask, clustered, scattered, whole_boxes
from support import DTYPES, each_dtype

NAN, INF = torch.nan, torch.inf


def kept(device, boxes, iou_threshold, scores=None, dtype=torch.float32, **options):
    """Unless `scores` are given, they fall from row to row."""
    scores = -torch.arange(float(len(boxes))) if scores is None else scores
    boxes = torch.tensor(boxes, dtype=dtype)
    return check_nms(device, boxes, scores, iou_threshold, **options).tolist()


def ranking(device, scores):
    """Of boxes that do not touch."""
    return kept(device, [[2 * i, 0, 2 * i + 1, 1] for i in range(len(scores))], 0.5, scores)


@each_dtype
@pytest.mark.parametrize("score_dtype", DTYPES, ids=str)
def test_dtypes(device, dtype, score_dtype):
    check_nms(device, clustered(700).to(dtype), torch.randn(700).to(score_dtype), 0.5)


@pytest.mark.parametrize("iou_threshold", [0.0, 1e-50, 0.1, 0.3, 0.5, 0.7, 0.95, 1.0, 2.0, INF])
@pytest.mark.parametrize("offset", [0.0, 1.0, 0.3])
def test_thresholds_and_offsets(device, iou_threshold, offset):
    for boxes in (clustered(600), whole_boxes(600, span=40)):
        check_nms(device, boxes, torch.rand(600), iou_threshold, offset=offset)


def test_equal_boxes_with_equal_scores_keep_the_first(device):
    assert kept(device, [[0, 0, 4, 4]] * 3, 0.5, torch.ones(3)) == [0]


def test_overlap_equal_to_the_threshold_is_kept(device):
    assert kept(device, [[0, 0, 2, 1], [0, 0, 1, 1]], 0.5) == [0, 1]
    assert kept(device, [[0, 0, 2, 1], [0, 0, 1, 1]], 0.5 - 2**-25) == [0]
    assert kept(device, [[0, 0, 4, 4]] * 2, 1.0) == [0, 1]


def test_threshold_is_rounded_to_the_compute_type(device):
    three_tenths = [[0, 0, 10, 1], [0, 0, 3, 1]]
    assert kept(device, three_tenths, 0.3) == [0, 1]
    assert kept(device, three_tenths, 0.3 - 1e-12, dtype=torch.float64) == [0]


@pytest.mark.portable
@pytest.mark.parametrize("iou_threshold", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_overlaps_within_rounding_of_the_threshold(device, iou_threshold, offset, dtype):
    """A fused multiply-add, or a product in place of the division, decides some pairs otherwise."""
    pairs = 800
    outer = scattered(pairs, 30, 90, span=20).double() * (1 + 1e-9)
    inner = outer.clone()
    inner[:, 2] = outer[:, 0] + iou_threshold * (outer[:, 2] - outer[:, 0] + offset) - offset
    boxes, labels = torch.cat([outer, inner]).to(dtype), torch.arange(pairs).repeat(2)
    options = {"labels": labels, "offset": offset}
    survivors = check_nms(device, boxes, torch.rand(2 * pairs), iou_threshold, **options)
    assert pairs * 1.05 < len(survivors) < pairs * 1.95


def test_offset_of_one_counts_inclusive_pixels(device):
    neighbours = [[0, 0, 1, 1], [1, 0, 2, 1]]
    assert kept(device, neighbours, 0.0) == [0, 1]
    assert kept(device, neighbours, 0.33, offset=1.0) == [0]
    assert kept(device, neighbours, 0.34, offset=1.0) == [0, 1]


def test_suppressed_box_suppresses_nothing(device):
    assert kept(device, [[0, 0, 4, 1], [1, 0, 5, 1], [2, 0, 6, 1]], 0.5) == [0, 2]


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_areas_are_not_kept_in_16_bits(device, autocast):
    with torch.autocast(device, torch.float16, enabled=autocast):
        assert kept(device, [[0, 0, 400, 400], [8, 8, 408, 408]], 0.5, dtype=torch.float16) == [0]


def test_autocast_narrows_neither_boxes_nor_scores(device):
    boxes = [[4096, 0, 4097, 1], [4097, 0, 4098, 1], [4096, 0, 4097, 1]]
    with torch.autocast(device, torch.bfloat16):
        assert kept(device, boxes, 0.5, torch.tensor([1, 1.0001, 1.0002])) == [2, 1]


@each_dtype
def test_nan_ranks_first_and_zeros_are_equal(device, dtype):
    scores = torch.tensor([-0.0, 1, NAN, 0.0, -INF, NAN, INF, -0.0, NAN, -1], dtype=dtype)
    bits = scores.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
    bits[5] = -1  # a NaN with its sign and all of its payload set
    assert ranking(device, scores) == [2, 5, 8, 6, 1, 0, 3, 7, 9, 4]


def test_scores_keep_their_last_bits(device):
    assert ranking(device, torch.tensor([1, 1 + 2**-52, 1e300, 2e300], dtype=torch.float64)) == [
        3,
        2,
        1,
        0,
    ]
    assert ranking(device, torch.tensor([-1e-45, 0, 1e-45, 3e-45])) == [3, 2, 1, 0]


@pytest.mark.parametrize("column", range(4))
def test_box_with_a_nan_neither_suppresses_nor_is_suppressed(device, column):
    good, bad = [0, 0, 4, 4], [0, 0, 4, 4]
    bad[column] = NAN
    assert kept(device, [bad, good, bad, good], 0.0) == [0, 1, 2]


def test_empty_and_inverted_boxes_are_kept(device):
    boxes = [[0, 0, 4, 4], [2, 2, 2, 2], [2, 2, 2, 2], [4, 4, 0, 0], [4, 4, 0, 0], [4, 0, 0, 4]]
    assert kept(device, boxes, 0.0) == list(range(6))


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("iou_threshold", [0.0, 0.5])
@pytest.mark.parametrize("count", [300, 2500])
def test_any_coordinates(device, offset, iou_threshold, count):
    extremes = torch.tensor([NAN, INF, -INF, 3e38, -3e38, 1e19, -1e19, 1e-30, 1e-45, 0])
    boxes = whole_boxes(count, span=300)
    boxes = boxes.where(torch.rand(count, 4) > 0.1, extremes[torch.randint(10, (count, 4))])
    check_nms(device, boxes, torch.rand(count), iou_threshold, offset=offset)


@pytest.mark.parametrize(
    "unit", [2.0**-78, 2.0**-70, 2.0**55], ids=["vanishing", "subnormal", "overflowing"]
)
def test_areas_at_the_ends_of_float32(device, unit):
    check_nms(device, clustered(1500) * unit, torch.rand(1500), 0.5)


@pytest.mark.parametrize(
    "values",
    [
        torch.arange(80),
        torch.tensor([-(2**63), -1, 0, 2**63 - 2, 2**63 - 1]),
        torch.tensor([5, 5 + 2**32, 5 + 2**33]),
        torch.tensor([-(2**31), -1, 2**24, 2**24 + 1, 2**31 - 1], dtype=torch.int32),
    ],
    ids=["classes", "int64_extremes", "equal_low_halves", "int32_extremes"],
)
def test_labels_of_any_value(device, values):
    labels = values[torch.randint(len(values), (900,))]
    check_nms(device, clustered(900, per_object=100), torch.rand(900), 0.5, labels=labels)


def test_labels_separate_boxes_with_negative_coordinates(device):
    """Shifting each class by the largest coordinate plus 1 would lay these on each other."""
    boxes = [[0, 0, 10, 10], [-11, -11, -1, -1]]
    assert kept(device, boxes, 0.5, labels=torch.tensor([0, 1])) == [0, 1]


@pytest.mark.parametrize("reach", [1, 2, 7])
def test_long_chain(device, reach):
    """Each box suppresses the next `reach`, so each decision waits for the one before."""
    left = torch.arange(3000.0)[:, None]
    boxes = left * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, reach + 0.5, 1])
    shuffled = torch.randperm(3000)
    survivors = check_nms(device, boxes[shuffled], -left[shuffled, 0], 0.0)
    assert shuffled[survivors].tolist() == list(range(0, 3000, reach + 1))


def test_first_box_suppresses_all(device):
    boxes = torch.tensor([0.0, 0, 9, 9]).expand(2, 5000, 4)
    mask, _ = check_nms_mask(device, boxes, torch.ones(()).expand(2, 5000), 0.5)
    assert mask.sum(1).tolist() == [1, 1]


def test_columns_of_one_table(device):
    table = torch.cat([clustered(600), torch.rand(600, 1)], 1)
    expected = check_nms(device, table[:, :4], table[:, 4], 0.5)
    table = table.to(device)
    assert torch.ops.encoding.nms(table[:, :4], table[:, 4], 0.5).tolist() == expected.tolist()
