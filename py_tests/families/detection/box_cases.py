"""Random boxes, drawn on the CPU so that both devices see the same numbers."""

import torch
from torch.testing import assert_close

import detection_references


def _around(centres, sides):
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def scattered(count, smallest=16.0, largest=400.0, span=1000.0):
    """Log-uniform in size, with aspect ratios from 1/2 to 2."""
    side = smallest * (largest / smallest) ** torch.rand(count, 1)
    aspect = 2 ** (torch.rand(count, 1) - 0.5)
    return _around(span * torch.rand(count, 2), side * torch.cat([aspect, 1 / aspect], 1))


def jittered(objects, count):
    """Noisy copies of random objects."""
    boxes = objects[torch.randint(len(objects), (count,))]
    return boxes + 0.1 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) * torch.randn(count, 4)


def clustered(*shape, per_object=20):
    """As a detector proposes them."""
    count = torch.Size(shape).numel()
    return jittered(scattered(shape[-1] // per_object + 1), count).view(*shape, 4)


def whole_boxes(*shape, span=12, largest=8):
    """Small integers, so every dtype holds them, and many overlaps are equal."""
    starts = torch.randint(span, (*shape, 2))
    return torch.cat([starts, starts + torch.randint(1, largest + 1, (*shape, 2))], -1).float()


def on_device(arguments, device):
    return {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in arguments.items()
    }


def check_exactly(name, device, **arguments):
    """The operator must give the reference's results, to the bit. Returns them."""
    expected = getattr(detection_references, name)(**arguments)
    got = getattr(torch.ops.encoding, name)(**on_device(arguments, device))
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
    return expected


def check_nms(device, boxes, scores, iou_threshold, **options):
    arguments = {"boxes": boxes, "scores": scores, "iou_threshold": iou_threshold}
    return check_exactly("nms", device, **arguments, **options)


def check_nms_mask(device, boxes, scores, iou_threshold, **options):
    arguments = {"boxes": boxes, "scores": scores, "iou_threshold": iou_threshold}
    return check_exactly("nms_mask", device, **arguments, **options)
