import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from encoding_ops import convert_sync_batchnorm, revert_sync_batchnorm
from encoding_ops.nn import PlainBatchNorm, SyncBatchNorm
from support import HAS_TORCHSCRIPT


def make_model():
    frozen = nn.BatchNorm2d(3, eps=0.1, momentum=None).requires_grad_(False).eval()
    bare = nn.BatchNorm1d(3, affine=False, track_running_stats=False)
    return nn.Sequential(frozen, nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(2)), bare)


def norms(model):
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def describe(model):
    state = model.state_dict(keep_vars=True)
    tensors = [(name, id(tensor), tensor.requires_grad) for name, tensor in state.items()]
    settings = [
        (m.training, m.eps, m.momentum, m.affine, m.track_running_stats) for m in norms(model)
    ]
    return tensors, settings


def test_round_trip_keeps_objects_modes_and_results():
    model, x = make_model(), torch.randn(4, 3, 5, 5)
    before, expected = describe(model), model(x)

    assert convert_sync_batchnorm(model) is model
    assert [isinstance(layer, SyncBatchNorm) for layer in norms(model)] == [True] * 3
    assert describe(model) == before
    assert_close((torch.jit.script(model) if HAS_TORCHSCRIPT else model)(x), expected)

    assert revert_sync_batchnorm(convert_sync_batchnorm(model)) is model
    assert repr(model) == repr(make_model())
    assert describe(model) == before
    assert_close(model(x), expected)


@pytest.mark.parametrize("layer_class", [nn.BatchNorm3d, nn.SyncBatchNorm, PlainBatchNorm])
def test_a_layer_on_its_own(layer_class):
    layer = layer_class(3)
    converted = convert_sync_batchnorm(layer)
    assert isinstance(converted, SyncBatchNorm)
    assert converted.weight is layer.weight


def test_activation_survives_both_ways():
    layer = SyncBatchNorm(3, activation="leaky_relu", slope=0.3)
    x, residual = torch.randn(2, 4, 3, 5)
    reverted = revert_sync_batchnorm(layer)
    assert isinstance(reverted, PlainBatchNorm)
    assert_close(reverted(x, residual), layer(x, residual))
    assert_close(convert_sync_batchnorm(reverted)(x, residual), layer(x, residual))


def test_shared_layer_stays_shared_and_keeps_its_hooks():
    layer, calls = nn.BatchNorm1d(3), []
    layer.register_forward_hook(lambda module, *_: calls.append(module))
    model = convert_sync_batchnorm(nn.Sequential(layer, layer))
    model(torch.randn(4, 3))
    assert model[0] is model[1]
    assert calls == [model[0]] * 2
    assert isinstance(model[0], SyncBatchNorm)


each_direction = pytest.mark.parametrize(
    ("layer_class", "replace"),
    [(nn.BatchNorm1d, convert_sync_batchnorm), (SyncBatchNorm, revert_sync_batchnorm)],
)


@each_direction
@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "full_backward", "state_dict_post", "load_state_dict_pre"]
)
def test_hook_gets_the_new_layer_until_its_handle_removes_it(layer_class, replace, kind):
    model, seen = nn.Sequential(layer_class(3)), []
    handle = getattr(model[0], f"register_{kind}_hook")(lambda module, *_: seen.append(module))
    replace(model)
    gc.collect()

    def trigger_every_hook():
        model(torch.randn(4, 3, requires_grad=True)).sum().backward()
        model.load_state_dict(model.state_dict())

    trigger_every_hook()
    handle.remove()
    trigger_every_hook()
    assert seen == [model[0]]


def test_refusal_leaves_hooks_with_their_layer():
    model, seen = nn.Sequential(nn.BatchNorm1d(3), BatchNormReLU(3)), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    with pytest.raises(ValueError, match="overrides forward"):
        convert_sync_batchnorm(model)
    gc.collect()
    model.load_state_dict(model.state_dict())
    assert seen == [model[0]]


class BatchNormReLU(nn.BatchNorm1d):
    def forward(self, input):
        return super().forward(input).relu()


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: BatchNormReLU(3), r"1 \(BatchNormReLU\): it overrides forward"),
        (nn.LazyBatchNorm1d, "it is lazy"),
        (
            lambda: parametrize.register_parametrization(nn.BatchNorm1d(3), "weight", nn.Tanh()),
            "it is parametrized",
        ),
    ],
)
def test_refusal_changes_nothing(make_layer, message):
    model = nn.Sequential(nn.BatchNorm1d(3), make_layer())
    with pytest.raises(ValueError, match=message):
        convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d
