"""rectify, and the in-place form that RFConv2d calls."""

import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import encoding_references
from support import assert_values, compute_dtype, each_dtype, each_layout, in_layout, thread_count

pytestmark = pytest.mark.portable


class Convolution(NamedTuple):
    input_size: tuple[int, int]
    kernel_size: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)

    def output_size(self):
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(*self, strict=True)]

    def random_output(self, device, dtype=torch.float32, planes=(2, 3)):
        return torch.randn(*planes, *self.output_size(), device=device, dtype=dtype)

    def factors(self, function, device, average=False):
        return function(torch.ones(1, *self.output_size(), device=device), *self, average)[0]


# Those whose factors are the true ratio of taps.
EXACT = {
    "3x3": Convolution((16, 24)),
    "odd_rows": Convolution((7, 13)),
    "stem": Convolution((32, 31), (7, 7), (2, 2), (3, 3)),
    "no_padding": Convolution((6, 7), padding=(0, 0)),
    "axes_differ": Convolution((11, 14), (5, 2), (1, 3), (2, 1)),
    "one_axis_padded": Convolution((9, 70), (1, 7), padding=(0, 3)),
    "stride_skips_the_far_edge": Convolution((8, 8), stride=(2, 2)),
    "all_border": Convolution((2, 3), (7, 7), padding=(3, 3)),
    "one_pixel": Convolution((1, 1)),
    "dilated": Convolution((12, 17), padding=(4, 2), dilation=(4, 2)),
}
CONVOLUTIONS = EXACT | {
    "dilated_small_map": Convolution((6, 5), padding=(4, 4), dilation=(4, 4)),
    "dilated_5x5": Convolution((12, 11), (5, 5), padding=(4, 4), dilation=(2, 2)),
    "dilated_1x2": Convolution((9, 10), (1, 2), padding=(0, 1), dilation=(3, 2)),
    "windows_wholly_in_padding": Convolution((4, 5), padding=(6, 3)),
}
# Changes to a good call, the argument that is blamed, and part of what the error says came.
REFUSALS = [
    ({"output": torch.ones(4, 4)}, "output", "[4, 4]"),
    ({"output": torch.ones(1, 1, 1, 4, 4)}, "output", "[1, 1, 1, 4, 4]"),
    ({"output": torch.ones(1, 1, 4, 5)}, "output", "5"),
    ({"stride": (2, 1)}, "output", "4"),
    ({"kernel_size": (9, 3)}, "output", "4"),
    ({"input_size": (4, 0)}, "input_size", "0"),
    ({"kernel_size": (0, 3)}, "kernel_size", "0"),
    ({"stride": (1, 0)}, "stride", "0"),
    ({"padding": (-1, 1)}, "padding", "-1"),
    ({"dilation": (1, -2)}, "dilation", "-2"),
    ({"input_size": (4,)}, "input_size", "4"),
    ({"kernel_size": (3, 3, 3)}, "kernel_size", "3"),
    ({"stride": ()}, "stride", ""),
]


def out_of_place(*arguments):
    return torch.ops.encoding.rectify(*arguments)


def in_place(output, *arguments):
    return torch.ops.encoding._rectify_(output.clone(), *arguments)


each_form = pytest.mark.parametrize("function", [out_of_place, in_place])
each_mode = pytest.mark.parametrize("average", [False, True], ids=["rectify", "average"])


def check_bit_for_bit(function, output, convolution, average):
    """One division and one product, both correctly rounded, leave no room for a tolerance."""
    factors = convolution.factors(encoding_references.rectify, output.device, average)
    factors = factors.to(compute_dtype(output.dtype))
    incoming = torch.randn_like(output)
    result = function(output.requires_grad_(), *convolution, average)
    (gradient,) = torch.autograd.grad(result, output, incoming)
    expected = [(tensor * factors).to(output.dtype) for tensor in (output, incoming)]
    assert_close([result, gradient], expected, rtol=0, atol=0)
    if output.dim() == 4:
        assert result.squeeze().stride() == output.squeeze().stride()


@pytest.mark.parametrize("convolution", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
@each_layout
@each_mode
@each_form
def test_convolutions(device, convolution, layout, average, function):
    output = in_layout(convolution.random_output(device), layout)
    check_bit_for_bit(function, output, convolution, average)


@pytest.mark.parametrize(
    ("planes", "input_size"),
    [
        pytest.param((3, 64), (28, 32), id="whole_vectors"),
        pytest.param((5, 19), (33, 35), id="odd"),
        pytest.param((7,), (9, 10), id="unbatched"),
        pytest.param((1, 2), (1, 66_001), id="wide"),
        pytest.param((1, 2), (66_001, 2), id="tall"),
        pytest.param((1, 66_001), (3, 3), id="many_channels"),
        pytest.param((66_001, 2), (2, 3), id="many_images"),
    ],
)
@each_dtype
@each_form
def test_sizes(device, planes, input_size, dtype, function):
    convolution = Convolution(input_size)
    output = convolution.random_output(device, dtype, planes)
    for average in (False, True):
        for layout in ("contiguous", "channels_last"):
            check_bit_for_bit(function, in_layout(output.detach(), layout), convolution, average)


@each_layout
def test_a_plane_with_more_rows_than_the_cpu_tabulates(layout):
    convolution = Convolution((150, 70), (7, 5), padding=(3, 2))
    output = in_layout(convolution.random_output("cpu", planes=(3, 3)), layout)
    with thread_count(2):
        check_bit_for_bit(out_of_place, output, convolution, average=False)


@each_dtype
def test_a_result_that_bypasses_the_cpu_caches(dtype):
    convolution = Convolution((61, 67))
    output = convolution.random_output("cpu", dtype, planes=(2, 2100 // dtype.itemsize))
    assert output.nbytes > 16 << 20
    check_bit_for_bit(out_of_place, output, convolution, average=False)


@pytest.mark.parametrize("convolution", EXACT.values(), ids=EXACT)
@each_form
def test_average_divides_by_the_taps_inside_the_input(device, convolution, function):
    image, kernel = torch.ones(1, *convolution.input_size), torch.ones(convolution.kernel_size)
    taps = F.conv2d(image, kernel[None, None], None, *convolution[2:])[0]
    assert_close(convolution.factors(function, device, average=True).cpu(), 1 / taps)


@pytest.mark.parametrize(
    ("size", "kernel", "padding", "dilation", "expected"),
    [
        pytest.param(6, 3, 4, 4, [1.5] * 6, id="window_overhangs_both_ends"),
        pytest.param(12, 5, 4, 2, [2, 2, 4 / 3, 4 / 3, *[1] * 6, 4 / 3, 4 / 3], id="short_window"),
        pytest.param(2, 2, 3, 1, [2, 2, 2, 1, 2, 2, 2], id="window_wholly_in_padding"),
    ],
)
@each_form
def test_known_factors(device, size, kernel, padding, dilation, expected, function):
    convolution = Convolution((1, size), (1, kernel), (1, 1), (0, padding), (1, dilation))
    assert_values(convolution.factors(function, device), expected, atol=1e-6)


@each_form
def test_gradient_shared_with_a_shortcut_is_not_scaled(device, function):
    convolution = EXACT["3x3"]
    output, shortcut = (convolution.random_output(device).requires_grad_() for _ in range(2))
    total = function(output, *convolution) + shortcut * 1
    total.backward(torch.ones_like(total))
    assert (shortcut.grad == 1).all()
    assert_values(output.grad[0, 0, :2, :2], [2.25, 1.5, 1.5, 1])


@each_form
def test_no_channels(device, function):
    convolution = EXACT["3x3"]
    output = convolution.random_output(device, planes=(2, 0))
    assert function(output, *convolution).shape == output.shape


@each_layout
@each_mode
def test_in_place_writes_only_to_its_view(device, layout, average):
    convolution = Convolution((5, 4))
    whole = in_layout(torch.randn(3, 6, 7, 8, device=device), layout)
    part = (slice(1, None), slice(1, 5), slice(1, 6), slice(None, None, 2))
    expected = whole.clone()
    expected[part] = out_of_place(whole[part], *convolution, average)
    view = whole[part]
    assert torch.ops.encoding._rectify_(view, *convolution, average) is view
    assert_close(whole, expected, rtol=0, atol=0)


@each_layout
def test_in_place_leaves_the_interior_alone(device, layout):
    signalling_nan = 0x7F800001  # any arithmetic would set its quiet bit
    bits = torch.full((2, 8, 20, 20), signalling_nan, dtype=torch.int32, device=device)
    bits = in_layout(bits, layout)
    torch.ops.encoding._rectify_(bits.view(torch.float32), *Convolution((20, 20)))
    assert (bits[..., 1:-1, 1:-1] == signalling_nan).all()
    assert (bits[..., 0, :] != signalling_nan).all()


@pytest.mark.parametrize("recording", [False, True], ids=["no_grad", "grad"])
def test_in_place_tells_autograd_of_the_change(device, recording):
    convolution = EXACT["3x3"]
    saves_its_result = convolution.random_output(device).requires_grad_().exp()
    loss = saves_its_result.sum()
    with torch.set_grad_enabled(recording):
        torch.ops.encoding._rectify_(saves_its_result, *convolution)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda output: output.requires_grad_(), "changeable in place"),
        (lambda output: output[:1].expand_as(output), "free of overlapping elements"),
    ],
    ids=["leaf", "expanded"],
)
def test_in_place_refuses_what_torch_would(device, spoil, expected):
    output = torch.ones(2, 3, 4, 4, device=device)
    with pytest.raises(RuntimeError, match=f"rectify: expected output to be {expected}"):
        torch.ops.encoding._rectify_(spoil(output), *Convolution((4, 4)))
    assert (output == 1).all()


@pytest.mark.parametrize("name", ["rectify", "_rectify_"])
@pytest.mark.parametrize(("changes", "blamed", "got"), REFUSALS)
def test_refusal(device, name, changes, blamed, got):
    arguments = {"output": torch.ones(1, 1, 4, 4), **Convolution((4, 4))._asdict(), **changes}
    output = arguments.pop("output").to(device)
    message = f"^rectify: expected {blamed} to be .+, got .*{re.escape(got)}"
    with pytest.raises(RuntimeError, match=message):
        getattr(torch.ops.encoding, name)(output, **arguments)
    assert (output == 1).all()
