"""The detection family's functions and layers: the forms of their arguments."""

import math

import pytest
import torch
from torch.testing import assert_close

from box_cases import clustered, scattered
from encoding_ops import functional, nn
from support import each_16_bit_dtype, each_dtype, needs_torchscript, run_python, waiting_raises

operators = torch.ops.encoding

POOLERS = {
    "roi_align": functional.roi_align,
    "roi_sample": functional.roi_sample,
    "roi_pool": functional.roi_pool,
    "multiscale_roi_align": lambda input, boxes, output_size: functional.multiscale_roi_align(
        [input], boxes, output_size, [1.0]
    ),
}

each_pooler = pytest.mark.parametrize("name", POOLERS)


def boxes_of_images(counts, device="cpu", dtype=torch.float32):
    return [scattered(count, 2, 12, span=12).to(device, dtype) for count in counts]


def with_images(boxes):
    rows = [[image, *box] for image, own in enumerate(boxes) for box in own.tolist()]
    return torch.tensor(rows, dtype=torch.float64, device=boxes[0].device)


def pyramid(heights, device="cpu"):
    return {
        str(i): torch.randn(2, 3, height, height).to(device) for i, height in enumerate(heights)
    }


@each_pooler
@each_dtype
@pytest.mark.parametrize("counts", [[3, 0, 5], [4]], ids=["each_image", "first_image"])
def test_list_of_boxes(device, name, dtype, counts):
    input = torch.randn(3, 4, 12, 12, dtype=torch.float64).to(device)
    boxes = [box * (1 + 1e-9) for box in boxes_of_images(counts, device, dtype)]
    expected = POOLERS[name](input, with_images(boxes), 3)
    assert_close(POOLERS[name](input, boxes, 3), expected, rtol=0, atol=0)
    assert_close(POOLERS[name](input, tuple(boxes), 3), expected, rtol=0, atol=0)


@each_pooler
@pytest.mark.parametrize("counts", [[], [0, 0]], ids=str)
def test_no_boxes(device, name, counts):
    input = torch.ones(2, 4, 5, 5, device=device, requires_grad=True)
    output = POOLERS[name](input, boxes_of_images(counts, device), 2)
    assert output.shape == (0, 4, 2, 2)
    assert_close(torch.autograd.grad(output.sum(), input)[0], torch.zeros_like(input))


@each_16_bit_dtype
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_image_indices_stay_exact_with_16_bit_boxes(device, dtype, autocast):
    images = torch.arange(2100.0, device=device)
    boxes = [torch.zeros(1, 4, device=device, dtype=dtype)] * len(images)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_close(functional.roi_pool(images.view(-1, 1, 1, 1), boxes, 1).flatten(), images)


@each_pooler
def test_output_size(name):
    input, boxes = torch.randn(1, 4, 12, 12), boxes_of_images([2])
    shapes = [POOLERS[name](input, boxes, size).shape[2:] for size in (3, (2, 5), [5, 2])]
    assert shapes == [(3, 3), (2, 5), (5, 2)]


@each_pooler
@pytest.mark.parametrize(
    ("boxes", "output_size", "message"),
    [
        ([torch.ones(1, 4)] * 3, 2, "boxes to be a list of at most 2 tensors.*, got 3"),
        ([torch.ones(1, 4), torch.ones(3, 5)], 2, r"boxes\[1\] to be of shape .*, got \[3, 5\]"),
        ([torch.ones(4)], 2, r"boxes\[0\] to be of shape .*, got \[4\]"),
        ([torch.ones(1, 4).long()], 2, r"boxes\[0\] to be floating-point, got torch.int64"),
        ([torch.ones(1, 4, device="meta")], 2, r"boxes\[0\] to be on device cpu, got meta"),
        (torch.ones(1, 5), (2, 2, 2), r"output_size to be .*, got \[2, 2, 2\]"),
        (torch.ones(1, 5), [2], r"output_size to be .*, got \[2\]"),
    ],
)
def test_bad_arguments(name, boxes, output_size, message):
    with pytest.raises(ValueError, match=f"^{name}: expected {message}"):
        POOLERS[name](torch.ones(2, 3, 4, 4), boxes, output_size)


def test_no_levels():
    with pytest.raises(ValueError, match=r"^multiscale_roi_align: expected features to be"):
        functional.multiscale_roi_align([], [], 2, [])


def test_batched_nms_is_nms_with_labels(device):
    boxes, scores, labels = (
        t.to(device) for t in (clustered(200), torch.rand(200), torch.randint(3, (200,)))
    )
    expected = operators.nms(boxes, scores, 0.5, labels)
    assert_close(functional.batched_nms(boxes, scores, labels, 0.5), expected)


def test_layers_pass_on_their_settings(device):
    input, grid = torch.randn(2, 3, 6, 6).to(device), torch.rand(4, 2, 3, 2).to(device)
    boxes = boxes_of_images([2, 3], device)
    rois = with_images(boxes)
    aligned = operators.roi_align(input, rois, 0.5, 2, 3, 3, True)
    assert_close(nn.RoIAlign((2, 3), 0.5, 3, aligned=True)(input, boxes), aligned)
    assert_close(nn.RoIPool(2, 0.5)(input, rois), operators.roi_pool(input, rois, 0.5, 2, 2)[0])
    assert_close(nn.RoICrop()(input, grid), operators.roi_crop(input, grid))


def test_layers_have_no_state_and_show_their_settings():
    layers = torch.nn.ModuleList(
        [
            nn.RoIAlign(7, 1, 2),
            nn.RoIPool((7, 3), 0.5),
            nn.RoICrop(),
            nn.MultiScaleRoIAlign(["0"], 7, 2, canonical_level=3),
        ]
    )
    assert not layers.state_dict()
    assert [layer.extra_repr() for layer in layers] == [
        "output_size=7, spatial_scale=1.0, sampling_ratio=2, aligned=False",
        "output_size=(7, 3), spatial_scale=0.5",
        "",
        "featmap_names=['0'], output_size=(7, 7), sampling_ratio=2, canonical_level=3",
    ]


def test_pyramid_layer_infers_the_scales(device):
    options = {"canonical_scale": 6, "canonical_level": 1, "aligned": True}
    maps, boxes = pyramid([40, 20, 10, 5], device), boxes_of_images([4, 5], device)
    for tallest, finest in [(20, 1.0), (28, 1.0), (29, 0.5), (40, 0.5), (80, 0.25), (14, 2.0)]:
        layer = nn.MultiScaleRoIAlign(["2", "1", "absent"], (2, 3), 2, **options)
        expected = operators.multiscale_roi_align(
            [maps["1"], maps["2"]], with_images(boxes), [finest, finest / 2], 2, 3, 2, **options
        )
        assert_close(layer(maps, boxes, [(9, tallest), (tallest, 9)]), expected)


def centre_of_box(layer, image, canvas, side, rounding=math.ceil):
    """Of a square at x = 20, read from maps whose pixels hold their own x in the image."""
    maps = {}
    for stride in (4, 8, 16, 32):
        rows, columns = (rounding(size / stride) for size in canvas)
        maps[str(stride)] = (stride * torch.arange(float(columns))).expand(1, 1, max(rows, 1), -1)
    return layer(maps, [torch.tensor([[20.0, 0, 20 + side, side]])], [image]).item() - side / 2


@pytest.mark.parametrize(
    ("image", "canvas", "rounding"),
    [
        ((42, 1333), (64, 1344), math.ceil),
        ((1333, 42), (1344, 64), math.ceil),
        ((800, 850), (800, 1344), math.ceil),
        ((300, 1024), (1024, 1024), math.ceil),
        ((11, 1333), (11, 1333), math.floor),
    ],
    ids=["short", "narrow", "fixed_canvas", "square_canvas", "rounded_down"],
)
def test_padding_does_not_mislead_the_pyramid_layer(image, canvas, rounding):
    layer = nn.MultiScaleRoIAlign(["4", "8", "16", "32"], 1, 2, canonical_scale=24)
    assert centre_of_box(layer, image, canvas, 8, rounding) == pytest.approx(20)


@pytest.mark.parametrize("form", ["eager", pytest.param("scripted", marks=needs_torchscript)])
def test_pyramid_layer_remembers_what_a_better_image_showed(form):
    layer = nn.MultiScaleRoIAlign(["4", "8", "16", "32"], 1, 2)
    layer = torch.jit.script(layer) if form == "scripted" else layer
    centre_of_box(layer, (42, 42), (64, 64), 8)  # nothing tells its strides yet
    for image, canvas in [((800, 800), (800, 800)), ((42, 42), (64, 64)), ((99, 99), (800, 800))]:
        assert centre_of_box(layer, image, canvas, 8) == pytest.approx(20)


@pytest.mark.parametrize(
    ("names", "heights", "image_shapes", "error", "message"),
    [
        (
            ["a"],
            [8],
            [(8, 8)],
            ValueError,
            r"x to be a dict with one of the keys \['a'\], got \['0'\]",
        ),
        (["0"], [8], [], ValueError, "x and image_shapes to be at least 1 pixel a side"),
        (["0"], [0], [(8, 8)], ValueError, "x and image_shapes to be at least 1 pixel a side"),
        (["0", "1"], [4, 8], [(8, 8)], RuntimeError, "spatial_scales"),
    ],
    ids=["no_map", "no_image", "empty_map", "coarsest_first"],
)
def test_pyramid_layer_refuses(names, heights, image_shapes, error, message):
    with pytest.raises(error, match=f": expected {message}"):
        nn.MultiScaleRoIAlign(names, 2, 2)(pyramid(heights), boxes_of_images([1]), image_shapes)


def test_pyramid_layer_refuses_three_sizes():
    with pytest.raises(ValueError, match=r"^MultiScaleRoIAlign: expected output_size to be"):
        nn.MultiScaleRoIAlign(["0"], [2, 2, 2], 2)


@pytest.mark.cuda
def test_pyramid_layer_never_waits():
    layer = nn.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=6, canonical_level=1)
    maps, boxes = pyramid([12, 6], "cuda"), boxes_of_images([4, 5], "cuda", torch.float16)
    leaves = [level.requires_grad_() for level in maps.values()]

    def step():
        output = layer(maps, boxes, [(12, 9)] * 2)
        return output, torch.autograd.grad(output.sum(), leaves)

    with waiting_raises():
        got = step()
    assert_close(got, step(), rtol=0, atol=0)


def test_torchvision_is_not_imported():
    assert (
        run_python("-c", "import sys, encoding_ops; print('torchvision' in sys.modules)")
        == "False\n"
    )
