"""PyTorch-Encoding's batch normalization, in one thread."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import encoding_ops
from legacy import assert_same_function, hook, randn
from support import assert_values, column

LAYERS = ["SyncBatchNorm", "DistSyncBatchNorm", "BatchNorm"]
LAYERS += ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


@pytest.fixture(params=LAYERS)
def layer_class(request, old):
    return getattr(old("encoding.nn.syncbn"), request.param)


@pytest.fixture
def functions(old):
    return old("encoding.functions")


def test_a_layer_trains_and_evaluates_as_torchs(layer_class, device):
    layer = layer_class(3, 1e-3, None, unbiased=True).to(device).double()
    reference = nn.BatchNorm1d(3, 1e-3, None).to(device).double()
    assert isinstance(layer, nn.modules.batchnorm._BatchNorm)
    for training in (True, True, False):
        x = randn(4, 3, 5, device=device)
        torch.testing.assert_close(layer.train(training)(x), reference.train(training)(x))
        torch.testing.assert_close(layer.state_dict(), reference.state_dict())


def test_only_fastfcns_layer_stores_the_unbiased_variance(layer_class):
    layer = layer_class(1, momentum=1)
    layer(column([0, 2], "cpu"))
    assert layer.running_var == (2 if layer_class.__name__ == "BatchNorm" else 1)


def test_a_layer_without_parameters_or_running_statistics(layer_class):
    layer = layer_class(1, affine=False, track_running_stats=False).eval()
    assert not layer.state_dict()
    assert_values(layer(column([1, 3], "cpu")), [-1, 1])


def test_a_checkpoint_without_the_count_loads(layer_class):
    checkpoint = nn.BatchNorm2d(2).state_dict()
    del checkpoint["num_batches_tracked"]
    checkpoint["running_mean"].fill_(3)
    layer = layer_class(2)
    layer.load_state_dict(checkpoint)
    assert layer.running_mean.tolist() == [3, 3]


def test_positional_arguments():
    with hook() as old:
        layers = old("encoding.nn")
    layer = layers.SyncBatchNorm(2, 0.5, 0.2, False, "elu", 0.3, False)
    names = ["eps", "momentum", "sync", "activation", "slope", "inplace"]
    assert [getattr(layer, name) for name in names] == [0.5, 0.2, False, "elu", 0.3, False]
    layer = layers.SyncBatchNorm(2)
    assert [getattr(layer, name) for name in names] == [1e-5, 0.1, True, "none", 0.01, False]
    assert layers.DistSyncBatchNorm(2, 0.5, 0.2, None).process_group is None
    alias = layers.BatchNorm2d(2, 0.5, 0.2, False, activation="leaky_relu")
    assert isinstance(alias, layers.SyncBatchNorm)
    assert (alias.affine, alias.sync, alias.inplace) == (False, True, True)
    with hook(generation="fastfcn") as old:
        layer = old("encoding.nn").SyncBatchNorm(2, 0.5, 0.2, False)
    assert (layer.affine, layer.sync) == (False, True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("activation", "inplace", "overwrites", "expected"),
    [
        ("leaky_relu", True, True, [-0.01, 1]),
        ("leaky_relu", False, False, [-0.01, 1]),
        ("relu", True, False, [0, 1]),
        ("none", True, False, [-1, 1]),
    ],
)
def test_activations(old, device, training, activation, inplace, overwrites, expected):
    layer = old("encoding.nn").SyncBatchNorm(1, activation=activation, inplace=inplace)
    x = column([-1, 1], device)
    y = layer.to(device).train(training)(x)
    assert_values(y, expected)
    assert (y.data_ptr() == x.data_ptr()) == overwrites


@pytest.mark.parametrize(("generation", "variance"), [("0.4", 2), ("1.0", 1)])
def test_a_layer_that_the_original_pickled_trains(generation, variance):
    original = nn.BatchNorm2d(1, momentum=1)
    del original.num_batches_tracked, original.track_running_stats
    pickled = pickle.dumps(original, protocol=2)
    with hook(generation=generation):
        layer = pickle.loads(pickled.replace(b"torch.nn.modules.batchnorm", b"encoding.nn.syncbn"))
    assert_values(layer(column([0, 2], "cpu")), [-1, 1])
    assert (layer.running_var, layer.num_batches_tracked) == (variance, 1)


def test_conversion():
    with hook(generation="fastfcn") as old:
        layers = old("encoding.nn")
    frozen = nn.BatchNorm2d(2).requires_grad_(False).eval()
    model = nn.Sequential(frozen, layers.BatchNorm(2), nn.ModuleList([nn.Sequential(frozen)]))
    before = model.state_dict(keep_vars=True)
    assert layers.SyncBatchNorm.convert_sync_batchnorm(model, [nn.ModuleList]) is model

    assert [type(layer) for layer in model[:2]] == [layers.SyncBatchNorm] * 2
    assert all(layer.sync and layer.unbiased for layer in model[:2])
    assert not model[0].training
    assert model[2][0][0] is frozen
    assert all(tensor is before[key] for key, tensor in model.state_dict(keep_vars=True).items())


def test_conversion_refuses_a_layer_that_overrides_forward(old):
    class Rectified(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    model = nn.Sequential(nn.BatchNorm2d(2), Rectified(2))
    with pytest.raises(ValueError, match=r"cannot replace 1 \(Rectified\): it overrides forward"):
        old("encoding.nn").SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.parametrize(
    "convert", [encoding_ops.convert_sync_batchnorm, encoding_ops.revert_sync_batchnorm]
)
def test_our_own_conversions_take_an_old_layer(old, convert):
    layer, x = (
        old("encoding.nn").SyncBatchNorm(3, activation="elu", inplace=False),
        torch.randn(4, 3),
    )
    torch.testing.assert_close(convert(copy.deepcopy(layer))(x), layer(x))


def test_moments_and_sums(functions, device):
    x = randn(2, 3, 5, device=device)
    for function, reduce in ((functions.moments, torch.mean), (functions.sum_square, torch.sum)):
        assert_same_function(
            lambda x, function=function: torch.stack(function(x)),
            lambda x, reduce=reduce: torch.stack([reduce(x, (0, 2)), reduce(x * x, (0, 2))]),
            x,
        )


def test_normalizing_with_given_statistics(functions, device):
    def reference(x, mean, std, gamma, beta):
        return (gamma * (x.mT - mean) / std + beta).mT

    def by_inverse(x, mean, std, gamma, beta):
        return functions.normalization(x, mean, 1 / std, gamma, beta)

    tensors = randn(2, 3, 5, device=device), *randn(4, 3, device=device).exp()
    assert_same_function(functions.batchnormtrain, reference, *tensors)
    assert_same_function(by_inverse, reference, *tensors)


@pytest.mark.parametrize("name", ["syncbatchnorm", "inp_syncbatchnorm"])
def test_syncbatchnorm(functions, device, name):
    x, gamma, beta = randn(4, 3, 5, device=device), *randn(2, 3, device=device)
    expected = F.leaky_relu(F.batch_norm(x, None, None, gamma, beta, True, eps=0.3), 0.2)
    var, mean = torch.var_mean(x, (0, 2), correction=0)
    running = torch.zeros_like(mean), torch.zeros_like(var)
    extra = {"is_master": True, "worker_ids": []}

    results = getattr(functions, name)(
        x, gamma, beta, *running, extra, True, True, 0.5, 0.3, "leaky_relu", 0.2
    )
    torch.testing.assert_close(results, (expected, mean / 2, var / 2))
    assert results[1] is running[0]
    assert (results[0] is x) == (name == "inp_syncbatchnorm")


@pytest.mark.parametrize("extra", [{"is_master": False}, {"is_master": True, "worker_ids": [1]}])
def test_syncbatchnorm_refuses_to_pretend_that_it_synchronizes(functions, extra):
    arguments = column([1, 3], "cpu"), None, None, torch.zeros(1), torch.ones(1), extra
    with pytest.raises(RuntimeError, match="inp_syncbatchnorm: expected extra to name no other"):
        functions.inp_syncbatchnorm(*arguments)
    assert_values(functions.syncbatchnorm(*arguments, False)[0], [-1, 1])
    assert_values(arguments[3], [0.2])


def test_dist_syncbatchnorm_without_a_group(functions, device):
    mean, var, gamma, beta = torch.tensor([[0.0], [0], [2], [1]], device=device)
    x = column([1, 3], device)
    y = functions.dist_syncbatchnorm(x, gamma, beta, mean, var, 3.0, 0.5, True, None)
    assert_values(torch.cat([y.flatten(), mean, var]), [0, 2, 1, 0.5])
