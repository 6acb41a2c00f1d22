"""What the detection family keeps for backward, and what it allocates on the way."""

from functools import partial

import pytest
import torch

import timing
from box_cases import clustered, scattered
from roi_cases import each_pooler
from support import deterministic_algorithms, each_layout, in_layout, peak_bytes


def forward_of(problem, layout="contiguous"):
    """The call, and the tensors on the device that it takes. Only the maps require grad."""
    maps = [in_layout(t.to(problem.device), layout).requires_grad_() for t in problem.maps.values()]
    regions = problem.regions.to(problem.device)
    operator = getattr(torch.ops.encoding, problem.name)
    return partial(operator, maps[0] if len(maps) == 1 else maps, regions, **problem.options), maps


@each_pooler()
@each_layout
@pytest.mark.parametrize("placement", ["anywhere", "one_spot"])
def test_a_pass_needs_at_most_two_copies_of_its_tensors(device, make, layout, placement):
    """Its own results included."""
    problem = make(device, shape=(2, 64, 50, 76), count=1000, bins=(7, 7), placement=placement)
    forward, maps = forward_of(problem, layout)
    outputs = forward()
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    backward = partial(torch.autograd.grad, outputs[0], maps, torch.ones_like(outputs[0]))
    with deterministic_algorithms():
        peaks = {"forward": peak_bytes(forward, device), "backward": peak_bytes(backward, device)}
    assert peaks["forward"] >= outputs[0].nbytes
    assert max(peaks.values()) <= 2 * sum(tensor.nbytes for tensor in (*maps, *outputs)), peaks


@each_pooler()
def test_backward_keeps_a_map_only_for_the_slopes_of_a_grid(device, make):
    problem = make(device)
    besides_the_regions = {
        "roi_pool": 4 * problem.grad_output.numel(),
        "roi_crop": problem.features.nbytes,
    }
    kept = timing.bytes_kept_for_backward(forward_of(problem)[0])
    assert kept == problem.regions.nbytes + besides_the_regions.get(problem.name, 0)


@pytest.mark.parametrize(
    "draw",
    [partial(clustered, per_object=50), partial(scattered, largest=40, span=20_000)],
    ids=["clustered", "scattered"],
)
@pytest.mark.parametrize("classes", [None, 80])
def test_nms_of_100_000_boxes_needs_under_64_mb(device, draw, classes):
    boxes, scores = draw(100_000).to(device), torch.rand(100_000).to(device)
    labels = torch.randint(classes, (100_000,)).to(device) if classes else None
    assert peak_bytes(partial(torch.ops.encoding.nms, boxes, scores, 0.5, labels), device) < 64e6


def test_match_anchors_holds_no_table_of_overlaps(device):
    boxes, anchors = scattered(2000).to(device), scattered(8732).to(device)
    labels, offsets = torch.arange(2000).to(device), torch.tensor([0, 2000]).to(device)
    work = partial(torch.ops.encoding.match_anchors, boxes, labels, offsets, anchors)
    assert peak_bytes(work, device) < len(boxes) * len(anchors) / 4
