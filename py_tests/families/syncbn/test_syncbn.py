"""syncbn_forward in one process."""

import math

import pytest
import torch
from torch.testing import assert_close

import syncbn_references
from encoding_ops.functional import syncbn_forward
from support import assert_values, column, each_dtype, each_layout
from syncbn_cases import check_against_reference, each_shape, random_arguments, run

pytestmark = pytest.mark.portable

ACTIVATIONS = [
    ("none", None),
    ("relu", -3.0),  # ignored
    ("leaky_relu", None),
    ("leaky_relu", 0.0),
    ("leaky_relu", -0.5),
    ("elu", None),
    ("elu", -0.7),
    ("silu", None),
    ("relu6", None),
    ("hardswish", None),
    ("gelu", None),
]


def normalize(x, **options):
    return syncbn_forward(x, None, None, None, None, **options)


@each_shape
@each_dtype
@each_layout
@pytest.mark.parametrize(
    ("residual", "training", "activation"),
    [(False, True, "leaky_relu"), (True, True, "relu"), (True, False, "leaky_relu")],
    ids=["train", "train-residual", "eval-residual"],
)
def test_shapes(device, shape, dtype, layout, residual, training, activation):
    arguments = random_arguments(shape, dtype, device, layout, residual)
    got = check_against_reference(
        syncbn_forward, arguments, training=training, activation=activation
    )
    assert got["output"].dtype == dtype
    if len(shape) >= 4:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        expected = torch.contiguous_format if layout == "contiguous" else formats[len(shape)]
        assert got["output"].is_contiguous(memory_format=expected)


@pytest.mark.parametrize("channels", [2, 3, 8, 82])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_rows_that_the_cpu_folds(channels, training):
    """The number of rows is odd, so some are left over."""
    arguments = random_arguments((3, channels, 19, 21), torch.float32, "cpu", "channels_last")
    check_against_reference(syncbn_forward, arguments, training=training, activation="leaky_relu")


@pytest.mark.parametrize(("activation", "slope"), ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@each_layout
def test_activations(device, activation, slope, dtype, residual, training, layout):
    arguments = random_arguments((3, 11, 6, 5), dtype, device, layout, residual)
    options = {"training": training, "activation": activation, "slope": slope}
    check_against_reference(syncbn_forward, arguments, momentum=0.3, eps=0.01, **options)


@pytest.mark.parametrize(
    ("activation", "atol"),
    # As in torch's own, the last two have a factor that errs by an ulp of 1 where it is near 0.
    [("elu", 1e-35), ("silu", 1e-35), ("relu6", 0), ("hardswish", 3e-7), ("gelu", 5e-7)],
)
def test_activations_over_their_whole_range(device, activation, atol):
    corners = torch.tensor([3.0, 6.0])
    magnitudes = torch.cat([torch.logspace(-30, 38, 500), torch.linspace(0, 110, 2000), corners])
    x = torch.cat([-magnitudes, magnitudes]).to(device).reshape(1, 1, -1).requires_grad_()
    zero, one = x.new_zeros(1), x.new_ones(1)
    y = syncbn_forward(x, None, None, zero, one, training=False, eps=0.0, activation=activation)
    exact = syncbn_references.activate(x.double(), activation)
    assert_close(y.double(), exact, rtol=1e-6, atol=atol)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(exact.sum(), x))


@pytest.mark.parametrize(
    "absent",
    [("weight",), ("bias",), ("weight", "bias"), ("running_mean", "running_var")],
    ids="-".join,
)
def test_absent_tensors(device, absent):
    arguments = random_arguments((4, 6, 9), torch.float32, device, residual=True)
    check_against_reference(syncbn_forward, arguments | dict.fromkeys(absent), activation="elu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_parameters(device, dtype):
    arguments = random_arguments((4, 6, 9), dtype, device)
    narrow = {name: tensor.to(dtype) for name, tensor in arguments.items()}
    got = check_against_reference(syncbn_forward, narrow, activation="silu", unbiased=False)
    assert {tensor.dtype for tensor in got.values()} == {dtype}


def test_autocast_casts_only_the_residual(device):
    arguments = random_arguments((4, 6, 9), torch.bfloat16, device, residual=True)
    expected = syncbn_forward(**arguments)
    with torch.autocast(device, torch.bfloat16):
        got = syncbn_forward(**arguments | {"residual": arguments["residual"].float()})
    assert_close(got, expected, rtol=0, atol=0)


def test_known_values(device):
    large = normalize(column([10000, 10001, 10002, 10003], device))
    assert_values(large, [-1.3416, -0.4472, 0.4472, 1.3416])
    assert_values(normalize(column([-0.01, 0.01], device), eps=1e-4), [-0.7071, 0.7071])


@each_layout
@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e3), (torch.float64, 1e10)], ids=str)
def test_variance_survives_a_large_mean(device, layout, dtype, mean):
    arguments = random_arguments((8, 16, 64, 64), dtype, device, layout)
    x = arguments["input"].mul_(0.1).add_(mean)
    syncbn_forward(**arguments, momentum=1.0)
    expected = (x.double() - mean).var((0, 2, 3))
    assert_close(arguments["running_var"].double(), expected, rtol=1e-4, atol=0)


@each_layout
def test_variance_survives_an_outlier_in_first_place(device, layout):
    arguments = random_arguments((8, 8, 128, 128), torch.float32, device, layout)
    x = arguments["input"]
    x[0, :, 0, 0] = 12345.678
    syncbn_forward(**arguments, momentum=1.0)
    assert_close(arguments["running_var"].double(), x.double().var((0, 2, 3)), rtol=1e-3, atol=0)


def test_half_statistics_are_kept_in_float32(device):
    x = torch.tensor([-300, 300], dtype=torch.half, device=device)
    x = x.reshape(2, 1, 1, 1).repeat(1, 3, 256, 256)
    bias, mean, var = (torch.full((3,), value, device=device) for value in (0.0, 0.0, 1.0))
    y = syncbn_forward(x, None, bias.requires_grad_(), mean, var)
    y.sum().backward()
    assert_close(y, x.sign())
    assert_values(var, [9001] * 3, atol=1)
    assert_values(bias.grad, [131072] * 3)


@each_layout
@each_dtype
def test_constant_channel(device, layout, dtype):
    x = random_arguments((7, 5, 61, 67), dtype, device, layout)["input"]
    x[:, 2] = 1234.567
    assert not normalize(x)[:, 2].any()
    assert normalize(x, eps=0.0)[:, 2].isnan().all()


@each_layout
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [0, -1])
def test_a_bad_value_spoils_only_its_channel(device, layout, value, place):
    arguments = random_arguments((3, 5, 7, 7), torch.float32, device, layout)
    grad_output = torch.randn_like(arguments["input"])
    clean = run(syncbn_forward, arguments, grad_output, activation="relu")
    arguments["input"][place, 2, place, place] = value
    spoiled = run(syncbn_forward, arguments, grad_output, activation="relu")

    assert spoiled["output"][:, 2].isnan().all()
    assert not spoiled["running_mean"][2].isfinite()
    assert not spoiled["running_var"][2].isfinite()
    for name, tensor in spoiled.items():
        others = (slice(None), [0, 1, 3, 4]) if tensor.dim() > 1 else [0, 1, 3, 4]
        assert torch.equal(tensor[others], clean[name][others]), name


@each_dtype
@pytest.mark.parametrize("activation", dict(ACTIVATIONS))
def test_in_evaluation_nan_spoils_only_its_element(device, dtype, activation):
    arguments = random_arguments((3, 5, 20), dtype, device)
    arguments["input"][1, 2, 3] = math.nan
    y = syncbn_forward(**arguments, training=False, activation=activation)
    assert torch.equal(y.isnan(), arguments["input"].isnan())


@each_shape
@each_dtype
@each_layout
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])
def test_overwriting_in_inference_gives_the_same_bits(device, shape, dtype, layout, residual):
    arguments = random_arguments(shape, dtype, device, layout, residual) | {"activation": "relu"}
    arguments["weight"][0] = 0  # which the invertible in-place operator would not keep
    expected = syncbn_forward(**arguments, training=False)
    arguments = {"eps": 1e-5, "slope": None, "residual": None} | arguments
    arguments["bias"].requires_grad_()
    with pytest.raises(RuntimeError, match="expected gradients to be off"):
        torch.ops.encoding._syncbn_overwrite(**arguments)
    with torch.no_grad():
        torch.ops.encoding._syncbn_overwrite(**arguments)
    assert torch.equal(arguments["input"], expected)


@each_shape
@each_layout
def test_tracking_gives_the_same_bits_and_counts_the_batch_once(device, shape, layout):
    arguments = random_arguments(shape, torch.bfloat16, device, layout, residual=True)
    options = {"momentum": 0.1, "eps": 1e-5, "activation": "relu", "slope": None, "group": None}
    count = torch.tensor(41, device=device)

    def tracking(**arguments):
        return torch.ops.encoding._syncbn_track(**arguments, num_batches_tracked=count)[0]

    grad_output = torch.randn_like(arguments["input"])
    got, expected = (run(f, arguments, grad_output, **options) for f in (tracking, syncbn_forward))
    assert_close(got, expected, rtol=0, atol=0)
    assert count == 42


def test_frozen_statistics_are_not_trained_through(device):
    x = column([3, 5], device).requires_grad_()
    weight, bias, mean, var = (
        torch.tensor([value], device=device) for value in (3.0, 0.0, 1.0, 4.0)
    )
    y = syncbn_forward(x, weight.requires_grad_(), bias.requires_grad_(), mean, var, training=False)
    mean.add_(100)  # backward must use the values of its own forward call
    var.mul_(9)
    y.sum().backward()
    assert_values(y, [3, 6])
    assert_values(torch.cat([x.grad.flatten(), weight.grad, bias.grad]), [1.5, 1.5, 3, 2])


def test_autograd_hears_of_updated_running_tensors(device):
    arguments = random_arguments((4, 3), torch.float32, device)
    product = arguments["running_var"] * torch.ones(3, device=device, requires_grad=True)
    syncbn_forward(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_no_channels(device):
    x = torch.empty(3, 0, 4, device=device, requires_grad=True)
    assert torch.autograd.grad(normalize(x).sum(), x)[0].shape == x.shape


def test_default_group_means_this_process_when_there_is_none(device):
    x = torch.randn(4, 3, device=device)
    assert torch.equal(normalize(x, group="default"), normalize(x))


def test_evaluation_does_not_look_the_group_up(device):
    arguments = random_arguments((4, 3), torch.float32, device) | {"training": False}
    assert torch.equal(syncbn_forward(**arguments, group="nowhere"), syncbn_forward(**arguments))


@pytest.mark.parametrize(
    ("activation", "residual", "expected"),
    [
        ("leaky_relu", False, {"input"}),
        ("silu", False, {"input"}),
        ("none", True, {"input"}),
        ("relu", True, {"input", "output"}),
        ("silu", True, {"input", "residual"}),
        ("gelu", False, {"input"}),
        ("hardswish", True, {"input", "residual"}),
    ],
)
def test_what_is_kept_for_backward(device, activation, residual, expected):
    arguments = random_arguments((4, 3, 9), torch.float32, device, residual=residual)
    arguments["input"].requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        output = syncbn_forward(**arguments, activation=activation)
    names = {tensor.data_ptr(): name for name, tensor in (arguments | {"output": output}).items()}
    assert {names[tensor.data_ptr()] for tensor in saved if tensor.numel() > 2 * 3} == expected


@each_layout
def test_thread_count_does_not_change_the_result(layout):
    arguments = random_arguments((6, 40, 50, 50), torch.float32, "cpu", layout)
    grad_output = torch.randn_like(arguments["input"])
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(run(syncbn_forward, arguments, grad_output))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("activation", "has_residual"), [("none", False), ("relu", True)])
def test_a_frozen_norm_keeps_no_input_for_backward(device, activation, has_residual):
    source, residual = torch.randn(2, 4, 3, 5, 5, dtype=torch.float64, device=device)
    weight, bias, mean, var = torch.rand(4, 3, 1, 1, dtype=torch.float64, device=device) + 0.5
    x = source.requires_grad_() * 1
    expected = (x - mean) * weight * (var + 1e-5).rsqrt() + bias
    expected = (expected + residual).relu() if has_residual else expected
    y = torch.ops.encoding.syncbn_forward(
        x,
        *(tensor.flatten() for tensor in (weight, bias, mean, var)),
        training=False,
        activation=activation,
        residual=residual if has_residual else None,
    )
    x.fill_(torch.nan)  # autograd would refuse this, had it been kept
    gradients = [
        torch.autograd.grad(z.sin().sum(), source, retain_graph=True) for z in (y, expected)
    ]
    torch.testing.assert_close(*gradients)
