"""NMS at the sizes where its kernels change their method.

The GPU takes the boxes in chunks of 512, and uses a rank sort up to B * N² = 2^29. A spatial hash
of the kept boxes takes over beyond 1,024 of them on the CPU, and on the GPU from 65,536 of them if
N exceeds 131,072.
"""

import pytest
import torch

from box_cases import check_nms, check_nms_mask, clustered, jittered, on_device, scattered

nms, nms_mask = torch.ops.encoding.nms, torch.ops.encoding.nms_mask

HASHED_ON_THE_GPU = 200_000
KEPT_FOR_A_SEARCH = 72_000  # the later chunks then find a long list
# Changes to boxes that lie in [0, 20,000]².
PLACES = {
    "plain": lambda boxes: boxes,
    "negative": lambda boxes: boxes - 15_000,
    "unit_square": lambda boxes: boxes / 20_000,
    "coarsely_rounded": lambda boxes: boxes + 3e7,
    "huge": lambda boxes: (boxes - 10_000) * 1e12,
    "far_apart": lambda boxes: boxes.double() + 1e13 * torch.randint(-1, 2, (len(boxes), 1)),
    "slivers": lambda boxes: boxes * torch.tensor([1, 1e-3, 1, 1e-3]),
}


def of_mixed_sizes(count, largest=2000, span=20_000):
    """From a fraction of a pixel up. Each object has two boxes on average."""
    return jittered(scattered(count // 2, 0.3, largest, span), count)


def tied_scores(*shape):
    scores = torch.randint(-50, 50, shape) / 8 * torch.randn(shape).sign()
    return scores.masked_fill(torch.rand(shape) < 0.01, torch.nan) * torch.randn(shape).sign()


@pytest.mark.portable
@pytest.mark.parametrize("count", [0, 1, 2, 31, 32, 33, 64, 65, 511, 512, 513, 1024, 1025, 5000])
@pytest.mark.parametrize("classes", [None, 4])
def test_counts(device, count, classes):
    labels = torch.randint(classes, (count,)) if classes else None
    check_nms(device, clustered(count), torch.rand(count), 0.5, labels=labels)


@pytest.mark.parametrize("shape", [(1, 23_170), (1, 30_000), (3, 14_000), (140, 2000)], ids=str)
@pytest.mark.parametrize("score_dtype", [torch.float32, torch.float64], ids=str)
def test_either_sort_is_stable(device, shape, score_dtype):
    boxes = clustered(*shape, per_object=1000)
    check_nms_mask(device, boxes, tied_scores(*shape).to(score_dtype), 0.3)


def test_every_option_in_a_large_batch(device):
    boxes = clustered(2, 30_000, per_object=1000)
    boxes[..., 2:] -= boxes[..., :2]
    options = {"offset": 1.0, "xywh": True, "score_threshold": -1.0}
    labels = torch.randint(3, (2, 30_000))
    check_nms_mask(device, boxes, tied_scores(2, 30_000).half(), 0.4, labels=labels, **options)


@pytest.mark.parametrize("iou_threshold", [0.0, 0.01, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("offset", [0.0, 1.0, 50.0])
def test_thousands_kept(device, iou_threshold, offset):
    kept = check_nms(
        device, of_mixed_sizes(4000, 500), torch.rand(4000), iou_threshold, offset=offset
    )
    assert len(kept) > 1200


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("iou_threshold", [0.0, 0.5])
def test_thousands_kept_anywhere(device, place, iou_threshold):
    boxes, labels = place(of_mixed_sizes(3000)), torch.randint(3, (3000,))
    assert len(check_nms(device, boxes, torch.rand(3000), iou_threshold, labels=labels)) > 1200


@pytest.mark.parametrize("iou_threshold", [0.0, 0.2])
def test_thousands_kept_of_any_aspect(device, iou_threshold):
    starts, sides = 20_000 * torch.rand(2000, 2), 1000 ** torch.rand(2000, 2)
    boxes = jittered(torch.cat([starts, starts + sides], 1), 4000)
    assert len(check_nms(device, boxes, torch.rand(4000), iou_threshold)) > 1200


@pytest.mark.parametrize("iou_threshold", [0.0, 0.5])
def test_distant_copies_of_one_problem(device, iou_threshold):
    """Whole coordinates stay exact when they are moved, so every copy keeps the same boxes."""
    count, side = HASHED_ON_THE_GPU // 100, 10
    boxes, scores = of_mixed_sizes(count, 300, 5000).round(), torch.randperm(count).float()
    labels = torch.randint(2, (count,))
    kept = check_nms(device, boxes, scores, iou_threshold, labels=labels, offset=1.0)
    shifts = 8000.0 * (torch.cartesian_prod(*[torch.arange(side)] * 2) - 3).repeat(1, 2)
    copies = {
        "boxes": (boxes + shifts[:, None]).flatten(0, 1),
        "scores": scores.repeat(side**2),
        "labels": labels.repeat(side**2),
    }
    got = nms(**on_device(copies, device), iou_threshold=iou_threshold, offset=1.0)
    assert len(got) > KEPT_FOR_A_SEARCH
    assert torch.equal(got.cpu(), (kept[:, None] + count * torch.arange(side**2)).flatten())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("plain", {"iou_threshold": 0.5}),
        ("plain", {"iou_threshold": 0.0}),
        ("negative", {"iou_threshold": 0.3, "offset": 1.0, "score_threshold": 0.02}),
        ("coarsely_rounded", {"iou_threshold": 0.7}),
        ("far_apart", {"iou_threshold": 0.5}),
    ],
)
def test_hashes_of_the_gpu_and_the_cpu_agree(place, options):
    shape = (2, HASHED_ON_THE_GPU)
    boxes = PLACES[place](of_mixed_sizes(2 * HASHED_ON_THE_GPU, 200)).view(*shape, 4)
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 0]).to(boxes)
    boxes[0, :24] = boxes[0, :24].where(
        torch.eye(4).repeat(6, 1) == 0, extremes.repeat_interleave(4)[:, None]
    )
    tensors = {"boxes": boxes, "scores": torch.rand(shape), "labels": torch.randint(3, shape)}
    expected = nms_mask(**tensors, **options)
    assert expected[0].sum(1).min() > KEPT_FOR_A_SEARCH
    got = nms_mask(**on_device(tensors, "cuda"), **options)
    torch.testing.assert_close(got, expected, check_device=False)


def test_400_000_disjoint_boxes_are_all_kept(device):
    starts = 2.0 * torch.cartesian_prod(torch.arange(500), torch.arange(800))
    scores = torch.rand(400_000)
    kept = nms(torch.cat([starts, starts + 1], 1).to(device), scores.to(device), 0.5)
    assert torch.equal(kept.cpu(), scores.argsort(descending=True, stable=True))
