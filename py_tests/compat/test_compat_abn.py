"""inplace_abn: the package, and the 0.x copies inside other projects."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import syncbn_references as references
from legacy import assert_same_function, hook, randn
from repositories import BUILDS, inside, write
from support import needs_torchscript, saved_and_loaded

EPS = 0.01  # large enough to show in the weight
LAYERS = ["ABN", "InPlaceABN", "InPlaceABNSync"]


def version_0(argument="training"):
    return {
        "__init__.py": "from .bn import *",
        "bn.py": "from .functions import *",
        "src/inplace_abn.cpp": "",
        "functions.py": f"{BUILDS}\nclass InPlaceABNSync:\n  def forward(ctx, x, {argument}): ...",
    }


def reference(x, weight, bias, mean, var, training, activation, slope, inplace=True):
    weight = weight.abs() + EPS if inplace else weight
    return references.syncbn_forward(
        x, weight, bias, mean, var, training, 0.1, EPS, activation, slope
    )


def statistics(device):
    return randn(3, device=device), randn(3, device=device).exp()


def inputs(device):
    weight = torch.tensor([0.7, -1.2, 0.3], dtype=torch.float64, device=device)
    return randn(4, 3, 5, 2, device=device), weight, randn(3, device=device)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "identity"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(old, device, name, activation, training):
    layer = getattr(old("inplace_abn"), name)(3, EPS, activation=activation, activation_param=0.2)
    layer.to(device, torch.float64).train(training)
    mean, var = statistics(device)
    layer.running_mean, layer.running_var = mean.clone(), var.clone()
    tensors = inputs(device)

    def ours(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x.clone())

    def expected(*tensors, running=None):
        running = running or (mean.clone(), var.clone())
        kind = activation.replace("identity", "none")
        return reference(*tensors, *running, training, kind, 0.2, inplace=name != "ABN")

    assert_same_function(ours, expected, *tensors)
    expected(*tensors, running=(mean, var))
    assert_close((layer.running_mean, layer.running_var), (mean, var))
    assert layer.num_batches_tracked == training


@pytest.mark.parametrize("name", ["inplace_abn", "inplace_abn_sync"])
def test_the_functions_overwrite_their_input(old, device, name):
    x, weight, bias = inputs(device)
    running = statistics(device)
    expected_running = copy.deepcopy(running)
    expected = reference(x, weight, bias, *expected_running, True, "elu", 0.5)
    function = getattr(old("inplace_abn.functions"), name)
    assert function(x, weight, bias, *running, True, 0.1, EPS, "elu", 0.5) is x
    assert_close((x, running), (expected, expected_running))


def test_a_weight_of_zero_learns(old, device):
    layer = old("inplace_abn").InPlaceABN(3, activation="identity").to(device, torch.float64)
    torch.nn.init.zeros_(layer.weight)
    x, grad = randn(8, 3, device=device), randn(8, 3, device=device)
    layer(x.clone()).backward(grad)
    normalized = references.syncbn_forward(x, None, None, None, None)
    assert_close(layer.weight.grad, (grad * normalized).sum(0))


def test_a_layer_without_weights_or_statistics(old, device):
    layer = old("inplace_abn").InPlaceABN(3, affine=False, track_running_stats=False).eval()
    x = randn(4, 3, 2, device=device)
    expected = references.syncbn_forward(x, None, None, None, None, activation="leaky_relu")
    assert_close(layer(x), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_state_dicts_and_converters(old, name):
    layer = getattr(old("inplace_abn"), name)(3)
    state = {key: torch.rand(3) for key in ("weight", "bias", "running_mean", "running_var")}
    layer.load_state_dict(state)  # before 1.1 there was no count
    assert_close(dict(layer.state_dict()), state | {"num_batches_tracked": torch.tensor(0)})
    assert torch.nn.SyncBatchNorm.convert_sync_batchnorm(layer) is layer


@needs_torchscript
@pytest.mark.parametrize("name", LAYERS)
def test_scripts(old, name):
    layer, x = getattr(old("inplace_abn"), name)(3), torch.randn(4, 3)
    assert_close(saved_and_loaded(torch.jit.script(layer))(x.clone()), layer(x))


def test_bad_arguments(old):
    package, x = old("inplace_abn"), torch.randn(4, 3)
    assert package.ABN(3, activation="relu")(x).min() == 0
    with pytest.raises(ValueError, match=r"InPlaceABN: expected activation .* got 'relu'"):
        package.InPlaceABN(3, activation="relu")(x)
    with pytest.raises(TypeError, match=r"track_running_stats to be a bool, got 'elu'"):
        package.InPlaceABN(3, 1e-5, 0.1, True, "elu")


def _synchronize(rank):
    with hook() as old:
        package = old("inplace_abn")
    layer = package.InPlaceABNSync(3, EPS).double()
    x, grad = randn(7, 3).requires_grad_(), randn(7, 3)
    own = slice(2) if rank == 0 else slice(2, None)
    expected = partial(
        reference, weight=layer.weight, bias=layer.bias, mean=None, var=None, training=True,
        activation="leaky_relu", slope=0.01,
    )  # fmt: skip
    output, whole = layer(x[own].clone()), expected(x)
    assert_close(output, whole[own])
    gradients = torch.autograd.grad(output, x, grad[own]) + torch.autograd.grad(whole, x, grad)
    assert_close(gradients[0][own], gradients[1][own])

    assert package.active_group(True) is dist.group.WORLD
    assert package.active_group(False) is None
    group = package.active_group(rank == 1)
    assert package.active_group(rank == 1) is group
    package.set_active_group(torch.nn.Sequential(layer), group)
    if rank == 1:
        assert layer.group is group
        assert_close(layer(x[own].clone()), expected(x[own]))


def test_ranks_synchronize_and_sit_out(ranks):
    ranks.run(2, _synchronize)


def test_an_unbuilt_package_keeps_its_layers(tmp_path):
    files = {
        "__init__.py": "from .abn import *",
        "abn.py": "from .functions import inplace_abn\nOWN = True",
        "functions.py": BUILDS,
    }
    with hook(write(tmp_path, inside("inplace_abn", files))) as old:
        assert old("inplace_abn").OWN
        assert old("inplace_abn").inplace_abn.__module__.startswith("encoding_ops")


@pytest.mark.parametrize("package", ["modules", "inplace_abn", "nets.inplace_abn"])
@pytest.mark.parametrize(("activation", "slope"), [("leaky_relu", 0.2), ("elu", 1), ("none", 0)])
def test_version_0(tmp_path, device, package, activation, slope):
    running = statistics(device)
    with hook(write(tmp_path, inside(package.replace(".", "/"), version_0()))) as old:
        functions = old(package).inplace_abn, old(package).inplace_abn_sync

    def ours(function, x, *affine):
        strided = x.clone(memory_format=torch.channels_last)
        output = function(strided, *affine, *running, True, 0.1, EPS, activation, 0.2)
        assert output.is_contiguous()
        return output

    for function in functions:
        assert_same_function(
            partial(ours, function),
            lambda *tensors: reference(*tensors, None, None, True, activation, slope),
            *inputs(device),
        )


def test_version_0_never_applied_relu(tmp_path):
    with hook(write(tmp_path, inside("modules", version_0()))) as old:
        modules = old("modules")
    call = partial(modules.inplace_abn, torch.randn(4, 3), None, None, None, None, True, 0.1, EPS)
    with pytest.warns(UserWarning, match="'relu' is not applied"):
        assert call(modules.ACT_RELU).min() < -0.1
    with pytest.raises(ValueError, match=r"expected activation .* got 'identity'"):
        call("identity")


@pytest.mark.parametrize("package", ["modules", "inplace_abn"])
@pytest.mark.parametrize(
    "files", [version_0("extra"), {k: v for k, v in version_0().items() if "src" not in k}]
)
def test_other_functions_are_left_alone(tmp_path, package, files):
    write(tmp_path, inside(package, files))
    with hook(tmp_path) as old, pytest.raises(RuntimeError, match="this would compile"):
        old(package)
