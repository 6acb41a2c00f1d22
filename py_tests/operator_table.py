"""One row per operator and mode. test_operators.py runs every shared check on each row."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import correlation_references
import detection_references
import encoding_references
import interpolation_references
import syncbn_references
from box_cases import whole_boxes
from correlation_cases import flownet_options
from encoding_cases import ARGUMENTS
from roi_cases import aligned_sides, as_rois, lattice_sides, off_the_pixels, random_extents
from support import compute_dtype

IMAGE = (0, 2, 3)
POSITIONS = (0, 1)


@dataclass(frozen=True)
class Sample:
    name: str
    label: str
    # (batch, side, dtype) -> the tensor arguments by name, in schema order
    tensors: Callable
    differentiable: tuple[str, ...]  # empty if the operator has no derivative
    reference: Callable
    options: dict = field(default_factory=dict)
    # tensors -> the further options that follow from their sizes
    size_options: Callable | None = None
    # The dimensions that follow `batch` and `side`. The first tensor decides device and dtype.
    varying: dict[str, tuple[int, ...]] = field(default_factory=lambda: {"input": IMAGE})
    overwrites: str | None = None
    # A linear operator saves no tensor, and is its own derivative.
    linear: bool = False
    # Matrix products give float32 under autocast, and may keep 16 bits of each operand of 16-bit x.
    has_products: bool = False
    needs_pixels: bool = False
    # A gradient is summed with atomics, so it repeats only under deterministic algorithms.
    scatters: bool = False
    # A tensor that backward needs, if the first differentiable one is not kept.
    saves: str | None = None
    # The arguments that are lists, each with the names that `tensors` gives its members.
    lists: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The size of the result depends on values, so the host may wait for it.
    data_dependent: bool = False
    # Where encoding_ops.functional differs: the operator's arguments -> the function's, and how
    # many of the outputs it returns.
    function_arguments: Callable = dict
    function_outputs: int | None = None

    @property
    def op(self):
        return getattr(torch.ops.encoding, self.name).default

    @property
    def public_name(self):
        """An inner operator reports errors under the name of the one that it serves."""
        return self.name.strip("_") if self.name.startswith("_") else self.name

    def make(self, device, dtype=torch.float32, batch=2, side=5):
        tensors = {name: t.to(device) for name, t in self.tensors(batch, side, dtype).items()}
        for name in self.differentiable:
            tensors[name].requires_grad_()
        return tensors

    def arguments(self, tensors):
        by_size = self.size_options(**tensors) if self.size_options else {}
        arguments = {**tensors, **self.options, **by_size}  # torch 2.6 cannot compile |
        for name, members in self.lists.items():
            arguments[name] = [arguments.pop(member) for member in members]
        return arguments

    def bind(self, function):
        """`function` as one from tensors to a tuple, with an overwritten argument copied first."""

        def call(**tensors):
            if self.overwrites:
                tensors[self.overwrites] = tensors[self.overwrites].clone()
            result = function(**self.arguments(tensors))
            return result if isinstance(result, tuple) else (result,)

        return call

    def __str__(self):
        return f"{self.name}-{self.label}"


def _image(batch, side, dtype):
    return torch.randn(batch, 4, side, side).to(dtype)


def _normalization(batch, side, dtype):
    wide = compute_dtype(dtype)
    return {
        "input": _image(batch, side, dtype),
        "weight": torch.rand(4, dtype=wide) + 0.5,
        "bias": torch.randn(4, dtype=wide) / 4,
        "running_mean": torch.randn(4, dtype=wide) / 4,
        "running_var": torch.rand(4, dtype=wide) + 0.5,
    }


def _syncbn(label, residual=False, in_place=False, **options):
    extra = ("residual",) if residual else ()
    return Sample(
        "syncbn_forward_" if in_place else "syncbn_forward",
        label,
        lambda *size: _normalization(*size) | {name: _image(*size) for name in extra},
        ("input", "weight", "bias", *extra),
        syncbn_references.syncbn_forward,
        options,
        varying=dict.fromkeys(["input", *extra], IMAGE),
        overwrites="input" if in_place else None,
    )


def _codebook(name, label, **varying):
    """Small values, so that sums in another order stay within the default tolerances."""

    def tensors(batch, side, dtype):
        positions = (batch, side * side)
        every = {
            "assignments": torch.rand(*positions, 3) / 4,
            "x": torch.randn((batch, 4, side, side) if name == "encode" else (*positions, 4)) / 2,
            "codewords": torch.randn(3, 4) / 2,
            "scale": -torch.rand(3),
        }
        return {key: every[key].to(dtype) for key in ARGUMENTS[name]}

    reference = getattr(encoding_references, name)
    return Sample(
        name, label, tensors, ARGUMENTS[name], reference, varying=varying, has_products=True
    )


def _rectify(label, in_place=False, **options):
    """After a convolution that keeps the size."""
    geometry = {"kernel_size": [3, 5], "stride": [1, 1], "padding": [1, 2], "dilation": [1, 1]}
    return Sample(
        "_rectify_" if in_place else "rectify",
        label,
        lambda *size: {"output": _image(*size)},
        ("output",),
        encoding_references.rectify,
        geometry | options,
        size_options=lambda output: {"input_size": list(output.shape[2:])},
        varying={"output": IMAGE},
        overwrites="output" if in_place else None,
        linear=True,
        needs_pixels=True,
    )


def _correlation_family(name, label, arguments, options, **traits):
    def tensors(batch, side, dtype):
        planes = torch.rand(batch, 2, side, side, dtype=compute_dtype(dtype))
        positions = {"coords": planes * (side + 2) - 1, "flow": 4 * planes - 2}
        return {key: positions.get(key, _image(batch, side, dtype) / 2) for key in arguments}

    reference = getattr(correlation_references, name)
    varying = dict.fromkeys(arguments, IMAGE)
    return Sample(name, label, tensors, arguments, reference, options, varying=varying, **traits)


def _cost_volume(name, label, **options):
    return _correlation_family(name, label, ("input1", "input2"), options, needs_pixels=True)


BINS = (2, 3)
LEVELS = ("features[0]", "features[1]")


def _pooled_map(batch, side, dtype, level=0):
    """Its side is not 5, or the compiler would tie it to the length of a roi."""
    return _image(batch, side + 4 - 2 * level, dtype)


def _in_torchvisions_form(rois, pooled_height, pooled_width, **others):
    return {"boxes": rois, "output_size": (pooled_height, pooled_width), **others}


def _pooler(name, label, options, maps=("input",), **traits):
    """Every position is exact in float32, also at half the scale."""

    def tensors(batch, side, dtype):
        starts, sides = random_extents(batch * side, (side + 4, side + 4))
        sides = sides + 1  # at least a pixel of the second level
        sides = (
            lattice_sides(sides, BINS) if name == "roi_sample" else aligned_sides(sides, BINS, 2)
        )
        levels = {key: _pooled_map(batch, side, dtype, level) for level, key in enumerate(maps)}
        return levels | {"rois": as_rois(batch, starts, sides, 0.5).to(compute_dtype(dtype))}

    return Sample(
        name,
        label,
        tensors,
        maps,
        getattr(detection_references, name),
        {"pooled_height": BINS[0], "pooled_width": BINS[1]} | options,
        varying=dict.fromkeys(maps, IMAGE) | {"rois": (0,)},
        needs_pixels=True,
        saves="rois",
        function_arguments=_in_torchvisions_form,
        **traits,
    )


def _crops(batch, side, dtype):
    grid = off_the_pixels(2.4 * torch.rand(batch * side, 3, 4, 2) - 1.2)
    return {"input": _pooled_map(batch, side, dtype), "grid": grid.to(compute_dtype(dtype))}


def _suppression(name, label, shape, options, **traits):
    """`shape` maps batch and side to that of the scores."""

    def tensors(batch, side, dtype):
        sizes = shape(batch, side)
        return {
            "boxes": whole_boxes(*sizes, span=side + 1).to(dtype),
            "scores": torch.rand(sizes).to(dtype),
            "labels": torch.randint(2, sizes),
        }

    varying = dict.fromkeys(["boxes", "scores", "labels"], tuple(range(len(shape(1, 1)))))
    reference = getattr(detection_references, name)
    return Sample(name, label, tensors, (), reference, options, varying=varying, **traits)


def _ground_truth(batch, side, dtype):
    return {
        "boxes": whole_boxes(3 * batch, span=side + 1).to(dtype),
        "labels": torch.randint(1, 9, (3 * batch,)),
        "offsets": 3 * torch.arange(batch + 1),
        "anchors": whole_boxes(side * side, span=side + 1).to(dtype),
    }


def _interpolation(name, label, arguments, scatters=True, **options):
    """No pixel lands on a whole or half position, where a result may jump."""

    def tensors(batch, side, dtype):
        def planes(count, draw=torch.rand, side=side):
            return draw(batch, count, side, side)

        flow = (3 * planes(2) - 1.5).floor() + (2 * planes(2)).floor() / 2 + 0.25
        makers = {
            "input": lambda: planes(4, torch.randn, side + 2 * (name == "separable_conv")) / 2,
            "flow": lambda: flow + (planes(2) * 8).floor() / 32 - 0.125,
            "inv_depth": lambda: planes(1) + 0.5,
            "metric": lambda: planes(1) + 0.5,
            "filter": lambda: planes(16, torch.randn) / 2,
            "vertical": lambda: planes(3) + 0.25,
            "horizontal": lambda: planes(3) + 0.25,
        }
        return {key: makers[key]().to(dtype) for key in arguments}

    return Sample(
        name,
        label,
        tensors,
        arguments,
        getattr(interpolation_references, name),
        options,
        varying=dict.fromkeys(arguments, IMAGE),
        scatters=scatters,
    )


SAMPLES = [
    _syncbn("train", activation="leaky_relu", slope=0.2),
    _syncbn("train-residual", residual=True, activation="relu"),
    _syncbn("eval-residual", residual=True, training=False),
    _syncbn("train", in_place=True, activation="leaky_relu", slope=0.2),
    _syncbn("eval", in_place=True, training=False, activation="leaky_relu"),
    Sample(
        "moments",
        "4d",
        lambda *size: {"input": _image(*size)},
        ("input",),
        syncbn_references.moments,
    ),
    _codebook("encode", "4d", x=IMAGE),
    _codebook("scaled_l2", "3d", x=POSITIONS),
    _codebook("aggregate", "3d", x=POSITIONS, assignments=POSITIONS),
    _rectify("border"),
    _rectify("border", in_place=True),
    _rectify("average", in_place=True, average=True),
    _cost_volume("correlation", "patch", patch_size=[3, 2], dilation_patch=[1, 2]),
    _cost_volume("correlation", "windows", patch_size=[1, 3], kernel_size=[2, 2], stride=[2, 1]),
    _cost_volume("flownet_correlation", "plain", **flownet_options(1, 1, 1, 1, 1)),
    _correlation_family("local_correlation", "random", ("fmap1", "fmap2", "coords"), {"radius": 1}),
    _correlation_family("resample2d", "bilinear", ("input", "flow"), {}, scatters=True),
    _correlation_family("channelnorm", "euclidean", ("input",), {}),
    _pooler("roi_align", "aligned", {"spatial_scale": 0.5, "sampling_ratio": 2, "aligned": True}),
    _pooler(
        "multiscale_roi_align",
        "two_levels",
        {"spatial_scales": [0.5, 0.25], "sampling_ratio": 2, "canonical_scale": 36.0},
        LEVELS,
        lists={"features": LEVELS},
    ),
    _pooler("roi_sample", "lattice", {"spatial_scale": 0.5}),
    _pooler("roi_pool", "bins", {"spatial_scale": 0.5}, function_outputs=1, scatters=True),
    Sample(
        "roi_crop",
        "irregular",
        _crops,
        ("input", "grid"),
        detection_references.roi_crop,
        varying={"input": IMAGE, "grid": (0,)},
        needs_pixels=True,
    ),
    _suppression(
        "nms",
        "labels",
        lambda batch, side: (2 * batch * side,),
        {"iou_threshold": 0.25},
        data_dependent=True,
    ),
    _suppression(
        "nms_mask",
        "padded",
        lambda batch, side: (batch, 4 * side),
        {"iou_threshold": 0.25, "offset": 1.0, "score_threshold": 0.125},
    ),
    Sample(
        "match_anchors",
        "whole_boxes",
        _ground_truth,
        (),
        detection_references.match_anchors,
        varying=dict.fromkeys(["anchors", "boxes", "labels", "offsets"], (0,)),
    ),
    _interpolation("flow_projection", "holes", ("flow",)),
    _interpolation("depth_flow_projection", "filled", ("flow", "inv_depth"), fill_holes=True),
    _interpolation("min_depth_flow_projection", "holes", ("flow", "inv_depth"), scatters=False),
    _interpolation("min_depth_flow_projection", "filled", ("flow", "inv_depth"), fill_holes=True),
    _interpolation("filter_interpolation", "4x4", ("input", "flow", "filter")),
    _interpolation("flow_warp", "bilinear", ("input", "flow")),
    _interpolation("separable_conv", "3x3", ("input", "vertical", "horizontal")),
    _interpolation("separable_conv_flow", "3x3", ("vertical", "horizontal"), scatters=False),
    _interpolation("softsplat", "sum", ("input", "flow")),
    _interpolation("softsplat", "soft", ("input", "flow", "metric"), mode="soft"),
]
