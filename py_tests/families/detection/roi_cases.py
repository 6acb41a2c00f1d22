"""Random problems for the poolers, and their comparison with float64.

They are drawn on the CPU, so both devices see the same numbers.
"""

from functools import cached_property, partial

import pytest
import torch
from torch.testing import assert_close

import detection_references
from support import LAYOUTS, assert_matches, compute_dtype, deterministic_algorithms, in_layout

SHAPE = (2, 8, 13, 19)


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, dtype=torch.float64)


def random_extents(count, frame, placement="anywhere"):
    """The first corners and the sides, both (count, 2), x first, in pixels of a map."""
    size = torch.tensor(frame[::-1])
    if placement == "interior":  # no tap is within two pixels of the border
        return 2 + (size - 6) * uniform(0, 0.5, count, 2), (size - 6) * uniform(0.2, 0.5, count, 2)
    if placement == "one_spot":
        return size / 2 + uniform(-2, -1, count, 2), uniform(2, 3, count, 2)
    sides = (1.3 * size) ** uniform(0, 1, count, 2)
    return size * uniform(-0.1, 1.1, count, 2) - sides / 2, sides


def aligned_sides(sides, bins, sampling_ratio):
    """Slightly longer sides, on which the samples of roi_align are multiples of 1/256 apart."""
    bins = torch.tensor(bins[::-1])
    samples = bins * (sampling_ratio if sampling_ratio > 0 else (sides / bins).ceil())
    return samples * (256 * sides / samples).ceil() / 256


def lattice_sides(sides, bins):
    """The same for roi_sample."""
    steps = torch.tensor(bins[::-1]) - 1
    return steps * (256 * (sides + 1) / steps).ceil() / 256 - 1


def off_the_pixels(positions):
    """Odd multiples of 1/1024: exact in float32, and never where a weight or a slope jumps."""
    return ((512 * positions).floor() + 0.5) / 512


def as_rois(batch, starts, sides, scale):
    """In random images."""
    starts = off_the_pixels(starts)
    images = torch.randint(max(batch, 1), (len(starts), 1))
    return torch.cat([images, starts / scale, (starts + sides) / scale], 1)


def _evaluate(function, tensors, grad_output, wanted):
    """`tensors` holds the maps and then the rois or the grid."""
    tensors = {
        key: tensor.detach().requires_grad_(key in wanted) for key, tensor in tensors.items()
    }
    *maps, regions = tensors.values()
    outputs = function(maps[0] if "input" in tensors else maps, regions)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    gradients = torch.autograd.grad(outputs[0], [tensors[key] for key in wanted], grad_output)
    results = dict(zip(["output", "argmax"], outputs, strict=False))
    results["output"] = outputs[0].detach()
    return results | dict(zip(wanted, gradients, strict=True))


class Problem:
    """A call and its incoming gradient, on the CPU. Both may be edited until the first check."""

    def __init__(self, name, device, maps, regions, bins, options, draw):
        self.name, self.device, self.maps, self.options = name, device, maps, options
        self.features = next(iter(maps.values()))
        self.regions_key = "grid" if name == "roi_crop" else "rois"
        self.regions = regions.to(compute_dtype(self.features.dtype))
        shape = (len(regions), self.features.shape[1], *bins)
        self.grad_output = draw(shape, dtype=self.features.dtype)
        self.differentiable = [*maps, "grid"] if name == "roi_crop" else list(maps)
        # Unless it must repeat, its backward adds atomically, in a kernel of its own.
        self.may_scatter = name == "roi_pool" and device == "cuda"

    @property
    def tensors(self):
        return self.maps | {self.regions_key: self.regions}

    def reference(self, maps, grad_output):
        function = partial(getattr(detection_references, self.name), **self.options)
        tensors = {key: tensor.double() for key, tensor in (self.tensors | maps).items()}
        with deterministic_algorithms(False):  # torch's ordered scatter is slow
            return _evaluate(function, tensors, grad_output.double(), self.differentiable)

    @cached_property
    def exact(self):
        return self.reference(self.maps, self.grad_output)

    @cached_property
    def magnitudes(self):
        """The largest sums of absolute terms, which the rounding of a sum is relative to."""
        maps = {key: tensor.abs() for key, tensor in self.maps.items()}
        if self.name == "roi_pool":  # the maxima must stay where they are
            maps = self.maps
        sums = self.reference(maps, self.grad_output.abs())
        return {key: float(sums[key].abs().max()) for key in ["output", *maps] if sums[key].numel()}

    def run(self, changes=None, wanted=None):
        """The outputs and gradients, on the device. `changes` holds functions of some tensors."""
        tensors = self.tensors | {"grad_output": self.grad_output}
        tensors = {key: tensor.to(self.device) for key, tensor in tensors.items()}
        tensors |= {key: change(tensors[key]) for key, change in (changes or {}).items()}
        function = partial(getattr(torch.ops.encoding, self.name), **self.options)
        grad_output = tensors.pop("grad_output")
        return _evaluate(function, tensors, grad_output, wanted or self.differentiable)

    def check(self, changes=None, wanted=None, allowance=0.0):
        """`allowance` is relative to the magnitude of each result."""
        for key, got in self.run(changes, wanted).items():
            exact, magnitude = self.exact[key], self.magnitudes.get(key)
            try:
                if key == "argmax":
                    assert_close(got.cpu(), exact)
                else:
                    assert got.dtype == self.tensors.get(key, self.features).dtype
                    assert_matches(got.cpu(), exact, magnitude, allowance * (magnitude or 0))
            except AssertionError as error:
                raise AssertionError(f"{key} of {self.name}, with {changes}: {error}") from None

    def in_layout(self, layout):
        """The changes that put the maps and the incoming gradient in `layout`."""
        return dict.fromkeys([*self.maps, "grad_output"], partial(in_layout, layout=layout))

    def check_both_layouts(self, wanted=None, allowance=0.0):
        for layout in LAYOUTS:
            self.check(self.in_layout(layout), wanted, allowance)
        if self.may_scatter:
            with deterministic_algorithms(not torch.are_deterministic_algorithms_enabled()):
                self.check(None, wanted, allowance)


def _sizes(bins, **options):
    return {"pooled_height": bins[0], "pooled_width": bins[1], **options}


def _one_map(
    name,
    device,
    dtype=torch.float32,
    shape=SHAPE,
    count=12,
    bins=(3, 4),
    placement="anywhere",
    draw=torch.randn,
    rois=None,
    spatial_scale=0.25,
    **options,
):
    """Unless `rois` are given, every position is exact in float32."""
    if rois is None:
        starts, sides = random_extents(count, shape[2:], placement)
        if name == "roi_align":
            sides = aligned_sides(sides, bins, options.get("sampling_ratio", -1))
        elif name == "roi_sample":
            sides = lattice_sides(sides, bins)
        rois = as_rois(shape[0], starts, sides, spatial_scale)
    options = _sizes(bins, spatial_scale=spatial_scale, **options)
    rois = torch.as_tensor(rois, dtype=torch.float64)
    return Problem(name, device, {"input": draw(shape, dtype=dtype)}, rois, bins, options, draw)


align_problem = partial(_one_map, "roi_align")
sample_problem = partial(_one_map, "roi_sample")
pool_problem = partial(_one_map, "roi_pool")


def pyramid_problem(
    device,
    dtype=torch.float32,
    shape=SHAPE,
    count=12,
    bins=(3, 4),
    placement="anywhere",
    draw=torch.randn,
    levels=3,
    finest=2,
    sampling_ratio=2,
    aligned=False,
):
    """`shape` is that of the first map, whose scale is 2^-finest. Rois take turns in the levels.

    A roi of 3 to 6 pixels on a level belongs to it. Interior rois and those on one spot are all on
    the first.
    """
    frames = [[-(-side // 2**level) for side in shape[2:]] for level in range(levels)]
    maps = {f"features[{i}]": draw((*shape[:2], *f), dtype=dtype) for i, f in enumerate(frames)}
    scales = [2.0 ** -(finest + level) for level in range(levels)]
    if placement == "anywhere":
        level = torch.arange(count) % levels
        aspect = 2 ** uniform(-1, 1, count, 1)
        sides = uniform(3.2, 5, count, 1) * torch.cat([aspect, 1 / aspect], 1)
        starts = torch.tensor(frames).flip(1)[level] * uniform(-0.1, 1.1, count, 2) - sides / 2
    else:
        level = torch.zeros(count, dtype=torch.long)
        starts, sides = random_extents(count, shape[2:], placement)
    sides = aligned_sides(sides, bins, sampling_ratio)
    rois = as_rois(shape[0], starts, sides, torch.tensor(scales)[level, None])
    options = _sizes(bins, spatial_scales=scales, sampling_ratio=sampling_ratio, aligned=aligned)
    options |= {"canonical_scale": 3 * 2.0**4, "canonical_level": 4}
    return Problem("multiscale_roi_align", device, maps, rois, bins, options, draw)


def regular_grids(starts, sides, bins, frame):
    """Lattices over the boxes, as a detector makes them."""
    steps = torch.meshgrid(*(torch.linspace(0, 1, n) for n in bins), indexing="ij")
    points = starts.flip(1)[:, None, None] + torch.stack(steps, -1) * sides.flip(1)[:, None, None]
    return 2 * points / (torch.tensor(frame) - 1).clamp(min=1) - 1


def crop_problem(
    device,
    dtype=torch.float32,
    shape=SHAPE,
    count=12,
    bins=(3, 4),
    placement="anywhere",
    draw=torch.randn,
):
    """`count` is rounded up to a multiple of the batch."""
    count = -(-count // shape[0]) * shape[0] if shape[0] else 0
    grid = regular_grids(*random_extents(count, shape[2:], placement), bins, shape[2:])
    maps = {"input": draw(shape, dtype=dtype)}
    return Problem("roi_crop", device, maps, off_the_pixels(grid), bins, {}, draw)


ROI_POOLERS = {
    "roi_align": partial(align_problem, sampling_ratio=2),
    "roi_align_adaptive": partial(align_problem, aligned=True),
    "multiscale_roi_align": pyramid_problem,
    "roi_sample": sample_problem,
    "roi_pool": pool_problem,
}
POOLERS = ROI_POOLERS | {"roi_crop": crop_problem}


def each_pooler(*excluded):
    chosen = {name: make for name, make in POOLERS.items() if name not in excluded}
    return pytest.mark.parametrize("make", chosen.values(), ids=chosen)


def each_backward(channels):
    """The GPU scatters the gradient of up to 16 channels and gathers more, so it gets both."""
    other = 40 if channels <= 16 else 3
    on_gpu = [pytest.param("cuda", each, marks=pytest.mark.cuda) for each in (channels, other)]
    return pytest.mark.parametrize(("device", "channels"), [("cpu", channels), *on_gpu])


def ramp(height, width, device):
    """One plane whose value is the index of the pixel."""
    return torch.arange(height * width, dtype=torch.float32, device=device).view(
        1, 1, height, width
    )
