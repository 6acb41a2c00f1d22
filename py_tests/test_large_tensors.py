"""Tensors of over 2^31 elements."""

import os
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import encoding_references
import interpolation_references
from correlation_cases import (
    POSITION_ARGUMENTS,
    correlation_problem,
    flownet_options,
    flownet_problem,
    local_problem,
    norm_problem,
    resample_problem,
)
from encoding_ops.functional import (
    aggregate,
    deform_conv2d,
    encode,
    match_anchors,
    moments,
    ms_deform_attn,
    scaled_l2,
    syncbn_forward,
    syncbn_forward_,
)
from flows import pixel_grid
from interpolation_cases import (
    FILLED,
    PROBLEMS,
    centroid_problem,
    each_of,
    filter_problem,
    separable_problem,
    splat_problem,
    warp_problem,
)
from operator_table import SAMPLES
from roi_cases import POOLERS
from support import (
    assert_rounded_from,
    assert_values,
    each_case,
    each_layout,
    in_layout,
    incoming_gradient,
)

NEEDED_BYTES = 15e9


def skip_without_memory(device, needed):
    if device == "cuda":
        available = torch.cuda.mem_get_info()[0]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - 4e9
    if available < needed:
        pytest.skip(f"needs {needed / 1e9:.0f} GB of memory")


@pytest.fixture(autouse=True)
def _enough_memory(device):
    skip_without_memory(device, NEEDED_BYTES)


def extremes(tensor):
    return [float(tensor.amin()), float(tensor.amax())]


@pytest.mark.parametrize(
    "shape",
    [(2, 8, 2**27 + 3), (2, 1, 2**30 + 3), (2**25 + 2, 64)],
    ids=["planar", "one_channel", "rows"],
)
def test_syncbn(device, shape):
    # Half of each channel is 1 and half is 5.
    x = torch.ones(shape, dtype=torch.bfloat16, device=device)
    half = len(x) // 2
    x[half:] = 5
    ones = torch.ones(shape[1], device=device)
    assert_close(moments(x), (3 * ones, 13 * ones))

    weight = ones.clone().requires_grad_()
    y = syncbn_forward_(x, weight, None, None, None)
    assert [extremes(part) for part in y.detach().split(half)] == [[-1, -1], [1, 1]]
    y.backward(y.detach())
    assert_close(weight.grad, ones * (y.numel() // shape[1]), rtol=1e-5, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_syncbn_and_moments_write_new_tensors(device):
    x = torch.ones(2, 8, 2**27 + 3, dtype=torch.bfloat16, device=device)
    x[1] = 5
    ones = torch.ones(8, device=device)
    y = syncbn_forward(x.requires_grad_(), None, None, 3 * ones, 4 * ones, training=False)
    assert [extremes(image) for image in y.detach()] == [[-1, -1], [1, 1]]
    (gradient,) = torch.autograd.grad(y, x, y.detach())
    assert [extremes(image) for image in gradient] == [[-0.5, -0.5], [0.5, 0.5]]
    del y, gradient

    (gradient,) = torch.autograd.grad(moments(x)[1], x, ones * (x.numel() // 8))
    assert [extremes(image) for image in gradient] == [[2, 2], [10, 10]]


@pytest.mark.parametrize(
    ("images", "positions", "innermost"),
    [
        (1, 2**24 + 2**18 + 3, "positions"),
        (1, 2**24 + 3, "features"),
        (2**12 + 1, 2**12, "positions"),
    ],
    ids=["one_planar_image", "one_image_of_rows", "many_images"],
)
def test_encode(device, images, positions, innermost):
    shape = (images, 128, positions) if innermost == "positions" else (images, positions, 128)
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    x = x if innermost == "positions" else x.mT
    # The last position belongs wholly to the last codeword, and all others lie on the middle one.
    x[-1, :, -1] = 3
    codewords = torch.tensor([[-2.0], [0.0], [2.0]], device=device).repeat(1, 128)

    encoded = encode(x.requires_grad_(), codewords, -torch.ones(3, device=device))
    expected = torch.zeros_like(encoded)
    expected[-1, -1] = 1
    assert_close(encoded, expected)

    (gradient,) = torch.autograd.grad(encoded, x, (codewords + 5).expand_as(encoded))
    assert extremes(gradient[-1, :, -1]) == [7, 7]
    gradient[-1, :, -1] = 5
    assert extremes(gradient) == [5, 5]


@pytest.mark.parametrize(
    ("features", "codewords"), [(128, 2), (2, 32)], ids=["large_x", "large_table"]
)
def test_scaled_l2_and_aggregate(device, features, codewords):
    positions = 2**31 // max(features, codewords) + 3
    x = torch.zeros(1, positions, features, dtype=torch.bfloat16, device=device)
    x[0, -1] = 2
    origins = x.new_zeros(codewords, features)

    # Each logit is the mean square of its position.
    table = scaled_l2(x.requires_grad_(), origins, x.new_full([codewords], 1 / features))
    assert [extremes(part) for part in table.detach().split(positions - 1, 1)] == [[0, 0], [4, 4]]
    last = torch.autograd.grad(table, x, table.detach())[0][0, -1].clone()
    assert_values(last, [2 * 4 * 2 * codewords / features] * features)

    table = table.detach().requires_grad_()
    encoded = aggregate(table, x, origins)
    assert extremes(encoded.detach()) == [8, 8]
    table_gradient, x_gradient = torch.autograd.grad(encoded, [table, x], torch.ones_like(encoded))
    assert_values(table_gradient[0, -2:], [0] * codewords + [2 * features] * codewords)
    assert_values(x_gradient[0, -2:], [0] * features + [4 * codewords] * features)


@each_layout
def test_rectify(device, layout):
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    shape = (2**11 + 1, 64, 128, 128)
    output = torch.empty(shape, dtype=torch.bfloat16, device=device, memory_format=memory_format)
    convolution = (shape[2:], [3, 3], [1, 1], [1, 1], [1, 1])
    expected = encoding_references.rectify(output[0].fill_(1), *convolution).bfloat16()

    for rectify in (torch.ops.encoding.rectify, torch.ops.encoding._rectify_):
        ends = rectify(output.fill_(1), *convolution)[[0, -2, -1]]
        assert_close(ends, expected.expand_as(ends), rtol=0, atol=0)


CORNER = 12  # pixels a side
MANY_IMAGES, ONE_IMAGE = (2**11 + 1, 64, 128, 128), (1, 64, 2**12 + 80, 2**13)
short_patch = partial(correlation_problem, patch_size=(1, 3))
nearby = partial(local_problem, motion="half_pixels")
warp = partial(resample_problem, motion="half_pixels")


def in_last_corner(tensor):
    return tensor[-1:, ..., -CORNER:, -CORNER:]


def assert_zero_but_for_last_corner(tensor, exact):
    corner = in_last_corner(tensor)
    values = corner.clone()
    assert_rounded_from(values, exact)
    corner.zero_()
    assert extremes(tensor) == [0, 0]
    corner.copy_(values)


@each_case(
    {
        "correlation": (short_patch, MANY_IMAGES, "contiguous"),
        "channelnorm": (norm_problem, ONE_IMAGE, "contiguous"),
    },
    {
        "correlation_one_image": (short_patch, ONE_IMAGE, "contiguous"),
        "correlation_channels_last": (short_patch, ONE_IMAGE, "channels_last"),
        "correlation_result": (
            partial(correlation_problem, patch_size=9),
            (1, 2, 3300, 2**13),
            "contiguous",
        ),
        "flownet_correlation": (
            partial(flownet_problem, **flownet_options(1, 1, 1, 1, 1)),
            MANY_IMAGES,
            "contiguous",
        ),
        "local_correlation": (partial(nearby, radius=1), ONE_IMAGE, "channels_last"),
        "local_correlation_result": (partial(nearby, radius=3), (2700, 2, 128, 128), "contiguous"),
        "resample2d": (warp, MANY_IMAGES, "contiguous"),
        "resample2d_one_image": (warp, ONE_IMAGE, "channels_last"),
        "channelnorm_channels_last": (norm_problem, MANY_IMAGES, "channels_last"),
    },
)
def test_correlation_family(device, case):
    """A small problem in the last corner of the last image, with zeros everywhere else."""
    make, (batch, channels, height, width), layout = case
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    small = make((1, channels, CORNER, CORNER), device, torch.bfloat16)

    def enlarged(tensor):
        tensor[..., : CORNER // 2, :] = tensor[..., : CORNER // 2] = 0  # nothing leaves the corner
        shape = (batch, tensor.shape[1], height, width)
        large = torch.empty(shape, dtype=tensor.dtype, device=device, memory_format=memory_format)
        in_last_corner(large.zero_()).copy_(tensor)
        return large

    features, large = enlarged(small.features), {}
    for key, tensor in small.tensors.items():
        if key in POSITION_ARGUMENTS:
            large[key] = enlarged(tensor)
        else:  # two maps share their memory
            small.tensors[key], large[key] = small.features, features.detach()
    if "coords" in large:  # these are absolute, so zeros would send every pixel to one place
        large["coords"] = pixel_grid(batch, height, width, device)
        corner = in_last_corner(large["coords"])
        corner.copy_(corner[..., :1, :1] + small.tensors["coords"])

    output = small.function(**{key: tensor.requires_grad_() for key, tensor in large.items()})
    small.grad_output = in_last_corner(output.detach()).clone()
    assert_zero_but_for_last_corner(output.detach(), small.exact["output"])
    for key, leaf in large.items():
        (gradient,) = torch.autograd.grad(output, leaf, output.detach(), retain_graph=True)
        assert_zero_but_for_last_corner(gradient, small.exact[key])
        del gradient


def in_last_row(tensor, rows, layout):
    memory_format = torch.contiguous_format if layout == "contiguous" else torch.channels_last
    options = {"dtype": tensor.dtype, "device": tensor.device, "memory_format": memory_format}
    large = torch.empty(rows, *tensor.shape[1:], **options).zero_()
    large[-1:] = tensor
    return large


def assert_last_row_is(got, exact):
    (assert_rounded_from if got.is_floating_point() else assert_close)(got[-1:].cpu(), exact)


@each_case(
    {"roi_align": ("roi_align", "contiguous")},
    {
        "roi_align_channels_last": ("roi_align", "channels_last"),
        "multiscale_roi_align": ("multiscale_roi_align", "contiguous"),
        "roi_sample": ("roi_sample", "channels_last"),
        "roi_pool": ("roi_pool", "contiguous"),
        "roi_crop": ("roi_crop", "channels_last"),
    },
)
def test_pooling_172_000_regions(device, case):
    """Copies of one region. Only the last has an incoming gradient."""
    name, layout = case
    if name == "roi_pool":
        skip_without_memory(device, NEEDED_BYTES + 9e9)  # for its argmax
    problem = POOLERS[name](device, torch.bfloat16, (1, 256, 8, 8), 1, (7, 7), "one_spot")
    changes = problem.in_layout(layout) | {
        problem.regions_key: lambda regions: regions.expand(172_000, *regions.shape[1:]),
        "grad_output": partial(in_last_row, rows=172_000, layout=layout),
    }
    for key, got in problem.run(changes).items():
        assert_last_row_is(got, problem.exact[key])


@each_case(
    {"roi_align": ("roi_align", "channels_last")},
    {
        "roi_sample": ("roi_sample", "contiguous"),
        "roi_pool": ("roi_pool", "channels_last"),
        "roi_crop": ("roi_crop", "contiguous"),
    },
)
def test_pooling_from_the_last_of_many_images(device, case):
    (name, layout), (batch, *image) = case, MANY_IMAGES
    problem = POOLERS[name](device, torch.bfloat16, (1, *image), 1, (3, 4), "interior")
    enlarged = ["input", "grid", "grad_output"] if name == "roi_crop" else ["input"]
    changes = dict.fromkeys(enlarged, partial(in_last_row, rows=batch, layout=layout))
    if name != "roi_crop":
        changes["rois"] = lambda rois: rois + rois.new_tensor([batch - 1, 0, 0, 0, 0])
    for key, got in problem.run(changes).items():
        assert_last_row_is(got, problem.exact[key])
        assert len(got) == 1 or extremes(got[:-1]) == [0, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_match_anchors_writes_the_last_of_many_images(device):
    """Only that image has a box, and every anchor equals it."""
    images, count = 2**13 + 1, 2**16
    box = torch.tensor([[0, 0, 2, 4]], dtype=torch.bfloat16, device=device)
    offsets = (torch.arange(images + 1, device=device) == images).long()
    targets, labels = match_anchors(box, offsets.new_tensor([7]), offsets, box.repeat(count, 1))
    assert_close(targets[-1], box.new_tensor([1, 2, 2, 4]).expand(count, 4), check_dtype=False)
    assert [extremes(part) for part in labels.split(images - 1)] == [[0, 0], [7, 7]]


def spread_out(tensor, dim):
    """A copy whose first and last slices along `dim` are far apart, in untouched memory."""
    strides = list(tensor.stride())
    strides[dim] += 2**31 // max(tensor.shape[dim] - 1, 1)
    spread = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return spread.copy_(tensor)


@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if not hasattr(interpolation_references, s.name)], ids=str
)
def test_reads_at_offsets_beyond_32_bits(device, sample):
    """Each dimension of each tensor in turn. The interpolation family has its own test below."""
    tensors = {name: t.detach() for name, t in sample.make(device, torch.bfloat16).items()}

    def results(changed):
        arguments = {name: t.clone() for name, t in tensors.items()} | changed
        leaves = [arguments[name].requires_grad_() for name in sample.differentiable]
        outputs = sample.bind(sample.op)(**arguments)
        floating = [output for output in outputs if output.requires_grad]
        incoming = [incoming_gradient(output) for output in floating]
        gradients = torch.autograd.grad(floating, leaves, incoming) if leaves else ()
        return [tensor.detach() for tensor in (*outputs, *gradients)]

    expected = results({})
    for name, tensor in tensors.items():
        if tensor.itemsize * 2**31 > NEEDED_BYTES:
            continue
        for dim in range(tensor.dim()):
            # Other strides may take another kernel, whose sums round to the next bfloat16.
            got = results({name: spread_out(tensor, dim)})
            assert_close(got, expected, rtol=2**-7, atol=2**-12)


@each_of(PROBLEMS)
def test_interpolation_reads_at_offsets_beyond_32_bits(device, make):
    """Each tensor in turn has its images, channels or rows far apart, in untouched memory."""
    problem = make((2, 3, 3, 9), device, torch.bfloat16)
    for key in [*problem.tensors, "grad_output"]:
        for dim in (0, 1, 2):
            problem.check({key: spread_out(problem.tensor(key), dim)})


@each_case(
    {
        "separable_conv_flow": partial(centroid_problem, size=64),
        "softsplat": partial(splat_problem, mode="soft"),
    },
    {
        "filter_interpolation": partial(filter_problem, size=1),
        "flow_warp": warp_problem,
        "separable_conv": partial(separable_problem, size=1),
    },
)
def test_interpolation_writes_the_last_of_many_images(device, case):
    """They are all one image, so only the results take memory."""
    batch, *image = MANY_IMAGES
    problem = case((1, *image), device, torch.bfloat16)
    changes = {
        key: t.expand(batch, -1, -1, -1) for key, t in problem.in_layout("channels_last").items()
    }
    for key, got in problem.run(changes, wanted=[next(iter(problem.tensors))]).items():
        for end in (got[:1], got[-1:]):
            assert_rounded_from(end, problem.exact[key], problem.magnitudes.get(key))


@each_case({}, FILLED)
def test_projection_writes_the_last_of_many_images(device, case):
    skip_without_memory(device, 35e9)
    problem = case((1, 2, 250, 260), device, torch.bfloat16)
    batch = 2**31 // problem.features.numel() + 2
    changes = {
        key: t.expand(batch, -1, -1, -1) for key, t in problem.in_layout("contiguous").items()
    }
    for key, got in problem.run(changes, wanted=["flow"]).items():
        for end in (got[:1], got[-1:]):
            assert_rounded_from(end, problem.exact[key], problem.magnitudes.get(key))


def assert_only_at(tensor, index, expected):
    assert_values(tensor[index], expected)
    tensor[index] = 0
    assert extremes(tensor) == [0, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("queries", [2**23, 100], ids=["encoder", "decoder"])
def test_ms_deform_attn(device, queries):
    """Each query samples one of the last pixels, and only the very last is not zero."""
    skip_without_memory(device, 40e9)
    height, width = 2**12, 2**11
    value = torch.zeros(1, height * width, 1, 264, dtype=torch.bfloat16, device=device)
    value[0, -1, 0, -1] = 3
    levels = torch.tensor([[height, width]], device=device), torch.tensor([0], device=device)
    centres = (pixel_grid(1, height, width, device)[0].flatten(1).T + 0.5) / levels[0].flip(1)
    locations = centres[-queries:].reshape(1, -1, 1, 1, 1, 2)
    weights = torch.zeros_like(locations[..., 0])
    weights[0, -1] = 2
    output = ms_deform_attn(value.requires_grad_(), *levels, locations, weights.requires_grad_())
    of_value, of_weights = torch.autograd.grad(output, (value, weights), output.detach())
    assert_only_at(output.detach(), (0, -1, -1), [6])
    assert_only_at(of_value, (0, -1, 0, -1), [12])
    assert_only_at(of_weights, (0, -1), [18])


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
@each_layout
def test_deform_conv2d(device, layout):
    """Every pixel samples the one to its left."""
    skip_without_memory(device, 40e9)
    shape = (1, 128, 2**12 + 1, 2**12)
    input = in_layout(torch.zeros(shape, dtype=torch.bfloat16, device=device), layout)
    input[0, -1, -1, -2] = 3
    offset = input.new_tensor([0, -1]).view(1, 2, 1, 1).expand(1, 2, *shape[2:])
    weight = (2 * torch.eye(128).to(input))[..., None, None].requires_grad_()
    output = deform_conv2d(input.requires_grad_(), offset, weight)
    of_input, of_weight = torch.autograd.grad(output, (input, weight), output.detach())
    assert_only_at(output.detach(), (0, -1, -1, -1), [6])
    assert_only_at(of_input, (0, -1, -1, -2), [12])
    assert_only_at(of_weight, (-1, -1), [18])
