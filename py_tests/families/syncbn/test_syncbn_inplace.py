"""syncbn_forward_ in one process."""

import pytest
import torch
from torch.testing import assert_close

import syncbn_references
from encoding_ops.functional import syncbn_forward, syncbn_forward_
from support import assert_rounded_from, assert_values, column, each_dtype, each_layout
from syncbn_cases import check_against_reference, each_shape, random_arguments, run, safe_gradient

pytestmark = pytest.mark.portable


@each_shape
@each_layout
def test_shapes(device, shape, layout):
    arguments = random_arguments(shape, torch.float32, device, layout)
    check_against_reference(syncbn_forward_, arguments, activation="leaky_relu")


@each_dtype
@each_layout
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize(
    ("activation", "slope"), [("none", None), ("leaky_relu", 0.1), ("elu", 1.5)]
)
def test_activations(device, dtype, layout, training, activation, slope):
    arguments = random_arguments((4, 11, 6, 5), dtype, device, layout)
    arguments["weight"] /= 2  # keeps elu from saturating, where z cannot be recovered
    options = {"training": training, "activation": activation, "slope": slope}
    grad_output = safe_gradient(arguments, **options)
    got = run(syncbn_forward_, arguments, grad_output, **options)
    exact = run(syncbn_references.syncbn_forward, arguments, grad_output, torch.float64, **options)
    assert_rounded_from(got["output"], exact["output"])
    # The gradients come from the rounded output, so they carry its error.
    for name in ("input", "weight", "bias"):
        assert (got[name] - exact[name]).norm() < 8 * torch.finfo(dtype).eps * exact[name].norm()


def test_keeps_only_its_output_and_leaves_it_alone(device):
    arguments = random_arguments((4, 3, 9), torch.float32, device)
    x = arguments["input"] = arguments["input"].requires_grad_().clone()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = syncbn_forward_(**arguments, activation="elu")
    assert y is x
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 2 * 3] == [x.data_ptr()]
    before = y.detach().clone()
    y.backward(torch.randn_like(y))
    assert torch.equal(y, before)


@pytest.mark.parametrize(
    "part",
    [lambda t: t[:, 3:], lambda t: t.transpose(2, 3), lambda t: t[1:], lambda t: t[..., ::2]],
    ids=["channel_slice", "transposed", "later_images", "every_other"],
)
def test_view_changes_only_its_part_of_the_base(device, part):
    leaf = torch.randn(3, 6, 5, 7, device=device, requires_grad=True)
    got, expected = leaf.clone(), leaf.clone()
    options = {"activation": "leaky_relu", "slope": 0.3}
    syncbn_forward_(part(got), None, None, None, None, **options)
    part(expected).copy_(syncbn_forward(part(leaf), None, None, None, None, **options))
    assert_close(got, expected)
    grad_output = torch.randn_like(got)
    assert_close(*(torch.autograd.grad(y, leaf, grad_output) for y in (got, expected)))


def test_negative_weight_keeps_its_sign(device):
    weight = torch.tensor([-2.0], device=device)
    y = syncbn_forward_(column([-1, 1], device), weight, None, None, None, activation="leaky_relu")
    assert_values(y, [2, -0.02])


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_tiny_weights_are_raised_and_still_learn(device, training):
    arguments = random_arguments((8, 5, 9), torch.float64, device) | {"bias": None}
    weight = arguments["weight"].new_tensor([0.0, -0.0, 1e-7, -1e-7, -3e-5])
    raised = weight.new_tensor([1e-5, 1e-5, 1e-5, -1e-5, -3e-5])
    grad_output = torch.randn_like(arguments["input"])
    options = {"training": training, "activation": "leaky_relu"}
    got = run(syncbn_forward_, arguments | {"weight": weight}, grad_output, **options)
    exact = run(
        syncbn_references.syncbn_forward, arguments | {"weight": raised}, grad_output, **options
    )
    assert_close(got, exact, rtol=1e-9, atol=1e-16)

    syncbn_forward_(**arguments | {"weight": weight})
    assert weight[0] == 0


@each_dtype
def test_saturated_elu_has_finite_gradients(device, dtype):
    arguments = random_arguments((8, 5, 9), dtype, device)
    arguments["weight"] *= 100
    grad_output = torch.randn_like(arguments["input"])
    results = run(syncbn_forward_, arguments, grad_output, activation="elu", slope=0.7)
    assert all(tensor.isfinite().all() for tensor in results.values())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autograd_hears_of_the_change_without_gradients(device, mode):
    x = torch.randn(4, 3, device=device)
    product = x * torch.ones(3, device=device, requires_grad=True)
    with mode():
        syncbn_forward_(x, None, None, None, None)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compiled_graph_that_overwrites_its_own_input(device, training, memory_format):
    arguments = random_arguments((4, 3, 5, 6), torch.float32, device)
    arguments["input"] = arguments["input"].contiguous(memory_format=memory_format)
    compiled = torch.compile(syncbn_forward_, fullgraph=True)
    check_against_reference(compiled, arguments, training=training, activation="leaky_relu")
