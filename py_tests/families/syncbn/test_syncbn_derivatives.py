"""What only batch norm adds to test_derivatives.py: its options, its layers and its ranks."""

import copy
from itertools import product

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import encoding_ops
import syncbn_references
from encoding_ops.functional import syncbn_forward
from ranks import Ranks
from syncbn_cases import random_arguments

ACTIVATIONS = ["none", "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish", "gelu"]
TENSORS = ("input", "weight", "bias", "residual")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_every_way_of_saving(device, activation, training):
    """Backward keeps the input, the output or the residual, by what its gradients need."""
    for has_residual, is_frozen in product([True, False], repeat=2):
        arguments = random_arguments((3, 2, 2), torch.float64, device, residual=has_residual)
        names = ["input", *["weight", "bias"] * (not is_frozen), *["residual"] * has_residual]

        def layer(*tensors, arguments=arguments, names=names):
            given = arguments | dict(zip(names, tensors, strict=True))
            return syncbn_forward(**given, training=training, activation=activation)

        leaves = [arguments[name].requires_grad_() for name in names]
        assert gradcheck(layer, leaves, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(layer, leaves, check_fwd_over_rev=True, fast_mode=True)


def network(device, **options):
    layers = [nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, **options), nn.ReLU(), nn.Conv2d(3, 1, 3)]
    return nn.Sequential(*layers, nn.Tanh()).to(device, torch.float64)


class Fused(nn.Sequential):
    def forward(self, x):
        return self[4](self[3](encoding_ops.batch_norm_act(self[1], self[0](x), "relu")))


REWRITES = {
    "converted": encoding_ops.convert_sync_batchnorm,
    "optimized": encoding_ops.optimize,
    "batch_norm_act": lambda model: Fused(*model),
}
each_rewrite = pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)


def assert_like_torchs(rewrite, stock, function):
    ours = rewrite(copy.deepcopy(stock))
    assert_close((function(ours), ours.state_dict()), (function(stock), stock.state_dict()))


def images(device, *shape):
    return torch.randn(*shape, 2, 4, 4, device=device, dtype=torch.float64)


@each_rewrite
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_gradient_penalty(device, rewrite, training):
    x = images(device, 4).requires_grad_()

    def gradients(model):
        (slope,) = torch.autograd.grad(model(x).sum() + model(2 * x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    assert_like_torchs(rewrite, network(device).train(training), gradients)


@each_rewrite
@pytest.mark.parametrize("tracks", [True, False], ids=["evaluation", "untracked"])
def test_gradients_of_each_sample(device, rewrite, tracks):
    x = images(device, 5, 1)

    def gradients(model):
        def loss(parameters, sample):
            return func.functional_call(model, parameters, sample).square().sum()

        return torch.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    stock = network(device, track_running_stats=tracks).train(not tracks)
    assert_like_torchs(rewrite, stock, gradients)


@each_rewrite
def test_an_ensemble_trains_its_own_statistics(device, rewrite):
    x = images(device, 4)
    members = [network(device) for _ in range(3)]

    def step(model):
        parameters, buffers = func.stack_module_state(members)

        def loss(parameters, buffers):
            return func.functional_call(model, (parameters, buffers), x).square().sum()

        return torch.vmap(func.grad(loss))(parameters, buffers), buffers

    assert_like_torchs(rewrite, network(device), step)


def test_vmap_refuses_to_update_shared_statistics(device):
    layer = encoding_ops.nn.SyncBatchNorm(2, device=device, dtype=torch.float64)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="syncbn_forward: expected running_mean to be batched"):
        torch.vmap(layer)(images(device, 3, 4))
    assert_close(layer.state_dict(), before)


def test_overwriting_refuses_a_tangent(device):
    arguments = random_arguments((3, 2), torch.float32, device)
    options = {"eps": 1e-5, "activation": "none", "slope": None, "residual": None}
    with torch.no_grad(), forward_ad.dual_level():
        arguments["input"] = forward_ad.make_dual(*[arguments["input"]] * 2)
        with pytest.raises(NotImplementedError, match="_syncbn_overwrite"):
            torch.ops.encoding._syncbn_overwrite(**arguments, **options)


def equals_one_call(rank, device, sizes):
    """The ranks' losses add up to that of the whole batch, and so do their derivatives."""
    arguments = random_arguments((sum(sizes), 3, 2), torch.float64, device, residual=True)
    whole = [arguments[name] for name in TENSORS]
    directions = [torch.randn_like(tensor) for tensor in whole]

    def mine(tensors):
        return tuple(t.split(sizes)[rank] if t.dim() > 1 else t for t in tensors)

    def derivatives(layer, tensors, directions):
        def loss(*tensors):
            return layer(*tensors).sin().sum()

        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        gradients = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
        by_reverse = torch.autograd.grad(gradients, leaves, directions)
        _, by_forward = func.jvp(func.grad(loss, (0, 1, 2, 3)), tuple(tensors), tuple(directions))
        twice = torch.stack([tensors[0], tensors[0].square()])
        by_vmap = torch.vmap(func.grad(loss), (0, None, None, None))(twice, *tensors[1:])
        return *by_reverse, *by_forward, *by_vmap

    for activation, group in product(["elu", "gelu"], ["default", "0"]):

        def ours(x, weight, bias, residual, activation=activation, group=group):
            options = {"activation": activation, "group": group, "residual": residual}
            return syncbn_forward(x, weight, bias, None, None, **options)

        def reference(x, weight, bias, residual, activation=activation):
            options = {"activation": activation, "residual": residual}
            return syncbn_references.syncbn_forward(x, weight, bias, None, None, **options)

        got = derivatives(ours, mine(whole), mine(directions))
        for tensor in got:
            if tensor.dim() == 1:  # local: DDP is the one to reduce it
                torch.distributed.all_reduce(tensor)
        assert_close(got, mine(derivatives(reference, whole, directions)))


def test_across_ranks(device):
    ranks = Ranks()
    for sizes in ([2, 3], [0, 4]):
        ranks.run(2, equals_one_call, device, sizes)
    ranks.close()
