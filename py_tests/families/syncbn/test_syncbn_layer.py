"""encoding_ops.nn.SyncBatchNorm in one process."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from encoding_ops.functional import syncbn_forward, syncbn_forward_
from encoding_ops.nn import PlainBatchNorm, SyncBatchNorm
from support import assert_values, column, needs_torchscript, run_python

each_setting = pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1}],
    ids=str,
)


def assert_same_behaviour(layer, expected_layer, device, residual=False):
    """Through training and evaluation: outputs, gradients and state."""
    for training in (True, True, True, False):
        inputs = [
            torch.randn(4, 3, 5, 6, device=device, requires_grad=True) for _ in range(1 + residual)
        ]
        grad_output = torch.randn_like(inputs[0])
        results = []
        for module in (layer, expected_layer):
            y = module.train(training)(*(tensor.clone() for tensor in inputs))
            gradients = torch.autograd.grad(y, [*inputs, *module.parameters()], grad_output)
            results.append((y, gradients, list(module.state_dict().values())))
        assert_close(*results, rtol=1e-4, atol=1e-5)


def test_arguments_are_those_of_torch():
    def positional(layer):
        parameters = inspect.signature(layer).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(SyncBatchNorm) == positional(nn.SyncBatchNorm)


@each_setting
def test_behaves_like_torch(device, settings):
    ours, theirs = (
        layer(3, **settings, device=device) for layer in (SyncBatchNorm, nn.BatchNorm2d)
    )
    assert_same_behaviour(ours, theirs, device)


@pytest.mark.parametrize(
    "activation", ["none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish", "gelu"]
)
@pytest.mark.parametrize("slope", [None, 0, 0.5])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("residual", [False, True])
def test_activation_and_residual(device, activation, slope, inplace, residual):
    options = {"activation": activation, "slope": slope, "device": device}
    ours, plain = SyncBatchNorm(3, inplace=inplace, **options), PlainBatchNorm(3, **options)
    assert_same_behaviour(ours, plain, device, residual)


@pytest.mark.parametrize(
    ("activation", "inplace", "overwrites"),
    [("leaky_relu", True, True), ("leaky_relu", False, False), ("relu", True, False)],
)
def test_when_the_input_is_overwritten(activation, inplace, overwrites):
    x = torch.randn(4, 3)
    assert (SyncBatchNorm(3, activation=activation, inplace=inplace)(x) is x) == overwrites


@each_setting
@pytest.mark.parametrize("layer_class", [SyncBatchNorm, PlainBatchNorm])
@needs_torchscript
def test_scripts(device, settings, layer_class):
    layer = layer_class(3, **settings, activation="elu", slope=0.5, device=device)
    assert_same_behaviour(torch.jit.script(copy.deepcopy(layer)), layer, device, residual=True)


@pytest.mark.parametrize("settings", [{}, {"momentum": None}, {"inplace": True}], ids=str)
def test_compiles_as_one_graph(device, settings):
    layer = SyncBatchNorm(3, **settings, activation="leaky_relu")
    model = nn.Sequential(nn.Softsign(), layer).to(device)
    assert_same_behaviour(torch.compile(copy.deepcopy(model), fullgraph=True), model, device)


def test_compiled_autograd():
    layer = SyncBatchNorm(3, activation="relu")
    x, residual = (torch.randn(4, 3, 5, requires_grad=True) for _ in range(2))
    leaves = [x, residual, *layer.parameters()]
    expected = torch.autograd.grad(layer(x, residual).square().sum(), leaves)
    loss = layer(x, residual).square().sum()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        loss.backward()
    assert_close([leaf.grad for leaf in leaves], expected)


@needs_torchscript
def test_saved_models_run_in_a_fresh_process(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), SyncBatchNorm(3, activation="elu", inplace=True))
    x, other = torch.randn(2, 2, 8, 8), torch.randn(3, 2, 12, 10)
    model(x)
    model.eval()
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    torch.jit.trace(model, x).save(tmp_path / "traced.pt")
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "frozen.pt")
    torch.save((other, model(other)), tmp_path / "expected.pt")
    code = """
import encoding_ops, torch
x, expected = torch.load("expected.pt")
for name in ("scripted", "traced", "frozen"):
    torch.testing.assert_close(torch.jit.load(name + ".pt")(x), expected)
    print(name)
"""
    assert run_python("-c", code, cwd=tmp_path).split() == ["scripted", "traced", "frozen"]


def test_aotinductor_package(tmp_path):
    layers = [SyncBatchNorm(3, activation="relu"), SyncBatchNorm(3, activation="elu", inplace=True)]
    model = nn.Sequential(*layers).eval()
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (torch.randn(2, 3, 4),), dynamic_shapes=(batch,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    x = torch.randn(5, 3, 4)
    assert_close(torch._inductor.aoti_load_package(path)(x), model(x))


def test_cumulative_average(device):
    layer = SyncBatchNorm(1, momentum=None, device=device)
    for batch in ([0, 2], [4, 8]):
        layer(column(batch, device))
    assert_values(torch.cat([layer.running_mean, layer.running_var]), [3.5, 5])
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("other_class", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_state_dict_goes_to_torch_and_back(other_class):
    trained, other, restored = SyncBatchNorm(3), other_class(3), SyncBatchNorm(3)
    trained(torch.randn(4, 3))
    other.load_state_dict(trained.state_dict(), strict=True)
    restored.load_state_dict(other.state_dict(), strict=True)
    assert_close(restored.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_checkpoint_without_a_batch_count_loads():
    old = {
        name: torch.full((3,), 2.0) for name in ("weight", "bias", "running_mean", "running_var")
    }
    layer = SyncBatchNorm(3)
    layer.load_state_dict(old, strict=True)
    assert_values(layer.running_var, [2, 2, 2])


def test_half_module_trains(device):
    layer = SyncBatchNorm(1, device=device).half()
    y = layer(column([1, 3], device).half())
    y.sum().backward()
    assert_values(y, [-1, 1])
    assert_values(torch.cat([layer.running_mean, layer.bias.grad]), [0.2, 2])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_refused_input_changes_nothing(momentum):
    layer = SyncBatchNorm(4, momentum=momentum)
    with pytest.raises(RuntimeError, match=r"expected weight to be of shape \[2\]"):
        layer(torch.randn(2, 2, 4, 4))
    assert_close(layer.state_dict(), SyncBatchNorm(4).state_dict(), rtol=0, atol=0)


def test_unknown_activation_is_refused_at_once():
    with pytest.raises(ValueError, match=r"SyncBatchNorm: expected activation .* got 'mish'"):
        SyncBatchNorm(3, activation="mish")


@pytest.mark.parametrize("function", [syncbn_forward, syncbn_forward_])
@pytest.mark.parametrize("training", [True, False])
def test_empty_input_of_one_dimension_as_in_torch(device, function, training):
    layer, x = nn.BatchNorm1d(3, device=device), torch.empty(0, device=device, requires_grad=True)
    y = function(
        x.clone(), layer.weight, layer.bias, layer.running_mean, layer.running_var, training
    )
    y.sum().backward()
    assert y.shape == x.grad.shape == (0,)
    assert_values(torch.cat([layer.weight.grad, layer.running_var]), [0, 0, 0, 1, 1, 1], atol=0)
    assert SyncBatchNorm(3, device=device).train(training)(x).shape == (0,)
