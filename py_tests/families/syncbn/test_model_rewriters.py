"""Our batch norms under the tools that find, freeze, convert and trace other people's models."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops._utils import split_normalization_params

from encoding_ops import batch_norm_act, convert_sync_batchnorm, revert_sync_batchnorm
from encoding_ops.compat._adapters import batchnorm as legacy
from encoding_ops.nn import ContextEncoding, PlainBatchNorm, SyncBatchNorm
from support import HAS_TORCHSCRIPT, program_saved_and_loaded

PUBLIC = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
KEYS = list(nn.BatchNorm2d(1).state_dict())


class Doubling(SyncBatchNorm):
    def forward(self, input):
        return 2 * super().forward(input)


LAYERS = {
    "plain": lambda: SyncBatchNorm(4),
    "relu": lambda: SyncBatchNorm(4, activation="relu"),
    "in_place": lambda: SyncBatchNorm(4, activation="leaky_relu", slope=0.5, inplace=True),
    "stock": lambda: PlainBatchNorm(4, activation="elu"),
    "legacy": lambda: legacy.SyncBatchNorm(4),
    "legacy_activated": lambda: legacy.SyncBatchNorm(4, 1e-5, 0.1, True, "leaky_relu"),
    "subclass": lambda: Doubling(4),
    "context": lambda: ContextEncoding(4, 3),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def freeze_by_hand(module):
    """As detection code does it, past add_module."""
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            module._modules[name] = frozen = FrozenBatchNorm2d(child.num_features)
            for key, buffer in frozen.named_buffers():
                buffer.copy_(getattr(child, key).detach())
        else:
            freeze_by_hand(child)
    return module


def timm_freeze(model):
    timm.utils.freeze(model)
    return model


CONVERTERS = {
    "torch": nn.SyncBatchNorm.convert_sync_batchnorm,  # Lightning calls this
    "timm": timm.layers.convert_sync_batchnorm,
    "ours": convert_sync_batchnorm,
}
FREEZERS = {"timm": timm_freeze, "by_hand": freeze_by_hand}


def batch(device="cpu"):
    return torch.randn(5, 4, 3, 6, device=device) + 1


def trained(make, device="cpu"):
    model = nn.Sequential(make()).to(device)
    for parameter in model.parameters():
        parameter.detach().add_(torch.rand_like(parameter) / 4)
    model(batch(device))
    return model


def assert_same_results(model, expected_model, device="cpu"):
    for training in (True, False):
        x = batch(device)
        assert_close(model.train(training)(x.clone()), expected_model.train(training)(x.clone()))


@pytest.mark.parametrize("torch_class", PUBLIC[:3])
def test_converted_layer_is_an_instance_of_what_it_replaced(torch_class):
    converted = convert_sync_batchnorm(torch_class(4))
    for layer in (
        converted,
        pickle.loads(pickle.dumps(converted)),
        convert_sync_batchnorm(converted),
    ):
        assert isinstance(layer, SyncBatchNorm)
        assert [kind for kind in PUBLIC if isinstance(layer, kind)] == [torch_class]
        assert type(revert_sync_batchnorm(layer)) is torch_class


def test_legacy_layers_are_instances_of_their_namesakes():
    for kind in PUBLIC[:3]:
        layer = getattr(legacy, kind.__name__)(4)
        assert [other for other in PUBLIC if isinstance(layer, other)] == [kind]


@each_layer
def test_weight_decay_filters_meet_each_parameter_once(make):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), make())
    layer = model[1].norm if isinstance(model[1], ContextEncoding) else model[1]
    expected = [id(layer.weight), id(layer.bias)]
    by_class = [p for m in model.modules() if isinstance(m, PUBLIC) for p in m.parameters()]
    exempt, decayed = split_normalization_params(model)
    assert list(map(id, by_class)) == list(map(id, exempt)) == expected
    assert sorted(map(id, exempt + decayed)) == sorted(map(id, model.parameters()))


def test_keys_and_parameter_names_are_those_of_torch():
    layer = LAYERS["relu"]()
    forms = [layer, *([torch.jit.script(layer)] if HAS_TORCHSCRIPT else [])]
    forms.append(program_saved_and_loaded(torch.export.export(layer, (batch(),))).module())
    for form in forms:
        assert sorted(form.state_dict()) == sorted(KEYS)
        assert list(dict(form.named_parameters(remove_duplicate=False))) == ["weight", "bias"]


@each_layer
def test_freezing_by_mode_and_class(make):
    model = trained(make)
    x = batch()
    expected = model.eval()(x.clone())
    for module in model.train().modules():
        if isinstance(module, PUBLIC):
            module.eval().requires_grad_(False)
    assert_close(model(x.clone()), expected)
    assert not any(
        p.requires_grad
        for name, p in model.named_parameters()
        if name in ("0.weight", "0.norm.bias")
    )


def test_update_bn_reaches_an_activated_layer():
    model, reference = nn.Sequential(LAYERS["relu"]()), nn.BatchNorm2d(4)
    batches = [batch() for _ in range(3)]
    for module in (model, reference):
        torch.optim.swa_utils.update_bn(batches, module)
    assert_close(model[0].state_dict(), reference.state_dict())
    assert model[0].momentum == 0.1


@each_layer
@pytest.mark.parametrize("tool", CONVERTERS)
@pytest.mark.parametrize("as_root", [False, True], ids=["child", "root"])
def test_converters_keep_results_and_keys(device, make, tool, as_root):
    model = trained(make, device)
    model = model[0] if as_root else model
    if tool == "ours" and make is LAYERS["subclass"]:
        with pytest.raises(ValueError, match="overrides forward"):
            convert_sync_batchnorm(model)
        return
    converted = CONVERTERS[tool](copy.deepcopy(model))
    assert_close(converted.state_dict(), model.state_dict())
    x = batch(device)
    for training in (False, True):
        assert_close(converted.train(training)(x.clone()), model.train(training)(x.clone()))


def test_converted_layer_still_takes_a_residual_and_keeps_its_parameters():
    layer = LAYERS["relu"]()
    weight, (x, residual) = layer.weight, (batch(), batch())
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(layer)
    assert converted.weight is weight
    expected = F.relu(F.batch_norm(x, None, None, training=True) + residual)
    assert_close(converted(x, residual), expected)


@each_layer
@pytest.mark.parametrize("freeze", FREEZERS.values(), ids=FREEZERS)
def test_freezers_keep_the_result_and_stop_the_statistics(device, make, freeze):
    model, x = trained(make, device), batch(device)
    expected, state = model.eval()(x.clone()), copy.deepcopy(model.state_dict())
    freeze(model).to(device).train()(batch(device) + 3)
    assert_close(model(x.clone()), expected)

    kept = {key: value for key, value in state.items() if "num_batches" not in key}
    assert_close({key: model.state_dict()[key] for key in kept}, kept)
    assert model.state_dict().keys() <= state.keys()
    model.load_state_dict(state)
    assert_close(pickle.loads(pickle.dumps(model))(x.clone()), expected)
    if HAS_TORCHSCRIPT and make is not LAYERS["subclass"]:
        assert_close(torch.jit.script(model)(x.clone()), expected)


@pytest.mark.parametrize("name", ["relu", "stock", "context"])
def test_unfreezing_gives_the_layer_back(name):
    model = trained(LAYERS[name])
    thawed = timm_freeze(copy.deepcopy(model))
    timm.utils.unfreeze(thawed)
    assert list(dict(thawed.named_parameters())) == list(dict(model.named_parameters()))
    assert_same_results(thawed, model)


def test_timm_freezes_a_converted_resnet():
    model = convert_sync_batchnorm(timm.create_model("resnet10t")).eval()
    x = torch.randn(2, 3, 32, 32)
    expected = model(x)
    timm_freeze(model).train()(x + 3)
    assert_close(model(x), expected)


def test_hook_on_the_found_norm_sees_its_output():
    layer, seen = LAYERS["relu"](), []
    (norm,) = (module for module in layer.modules() if isinstance(module, PUBLIC))
    norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    y = layer(batch())
    assert seen[0].min() < 0
    assert_close(y, seen[0].relu())
    assert layer.num_batches_tracked == 1


def test_activation_that_is_set_later_survives_too():
    layer = SyncBatchNorm(4)
    layer.activation = "relu"
    assert nn.SyncBatchNorm.convert_sync_batchnorm(layer)(batch()).min() == 0


@each_layer
def test_copies_are_independent(make):
    model = trained(make)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for module in twin.modules():
            if isinstance(module, PUBLIC):
                module.eval().weight.detach().zero_()
        assert all(module.training for module in model.modules())
        assert all(parameter.any() for parameter in model.parameters())


@each_layer
def test_fx_keeps_mode_statistics_and_keys_live(make):
    model = trained(make)
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    assert_same_results(traced, model)
    assert_close(traced.state_dict(), model.state_dict())


def test_fx_refuses_to_fix_the_mode_of_a_root():
    with pytest.raises(torch.fx.proxy.TraceError, match="would fix its train or eval mode"):
        torch.fx.symbolic_trace(SyncBatchNorm(4))


def test_feature_extractor_of_a_converted_resnet():
    model = torchvision.models.resnet18()
    ours, theirs = (
        create_feature_extractor(m, {"layer1.0.bn2": "norm", "layer2": "stage"}).train()
        for m in (convert_sync_batchnorm(copy.deepcopy(model)), model)
    )
    x = torch.randn(4, 3, 32, 32) + 1
    for extractor in (ours, theirs):
        extractor.bn1.eval()
    assert_close(ours(x), theirs(x), rtol=1e-4, atol=1e-4)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_fx_quantization_leaves_training_mode():
    quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    model = convert_sync_batchnorm(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))
    x, settings = batch(), torch.ao.quantization.get_default_qat_qconfig_mapping()
    model = quantize_fx.prepare_qat_fx(model, settings, (x,))
    model(x)
    model = quantize_fx.convert_fx(model.eval())
    assert_close(model(x)[0], model(torch.cat([x[:1], 3 * x[1:]]))[0])


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return batch_norm_act(self.norm, x, "leaky_relu", 0.25, residual=x.flip(0))


def hooked():
    norm = nn.BatchNorm2d(4)
    norm.register_forward_hook(lambda module, inputs, output: output + 1)
    return norm


NORMS = {
    "torch": (lambda: nn.BatchNorm2d(4, momentum=None), True),
    "torch_sync": (lambda: nn.SyncBatchNorm(4), True),
    "untracked": (lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False), True),
    "ours": (LAYERS["plain"], True),
    "stock": (lambda: PlainBatchNorm(4), False),
    "hooked": (hooked, False),
    "frozen": (lambda: FrozenBatchNorm2d(4), False),
    "group_norm": (lambda: nn.GroupNorm(2, 4), False),
    "timm": (lambda: timm.layers.BatchNormAct2d(4), False),
}


@pytest.mark.parametrize(("make", "fuses"), NORMS.values(), ids=NORMS)
def test_batch_norm_act_fuses_only_batch_norms(device, make, fuses):
    block = Block(make()).to(device)
    norm = copy.deepcopy(block.norm)
    for training in (True, True, False):
        x = batch(device).requires_grad_()
        y = block.train(training)(x)
        expected = F.leaky_relu(norm.train(training)(x) + x.flip(0), 0.25)
        assert ("Syncbn" in y.grad_fn.name()) == fuses
        assert_close(y, expected)
        gradients = [torch.autograd.grad(result.square().sum(), x) for result in (y, expected)]
        assert_close(*gradients, rtol=1e-4, atol=1e-4)
        assert_close(block.norm.state_dict(), norm.state_dict())


def test_batch_norm_act_follows_a_stock_call_of_the_same_norm(device):
    norms, x = [nn.BatchNorm2d(4).to(device) for _ in range(2)], batch(device).requires_grad_()
    results = batch_norm_act(norms[0], norms[0](x).sin()), norms[1](norms[1](x).sin())
    gradients = [torch.autograd.grad(result.sin().sum(), x) for result in results]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert_close(*(norm.state_dict() for norm in norms))


@pytest.mark.parametrize("name", ["torch", "ours"])
def test_batch_norm_act_traces_and_compiles(name):
    block = Block(NORMS[name][0]())
    compiled = torch.compile(copy.deepcopy(block), fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, copy.deepcopy(block))
    assert_same_results(torch.fx.symbolic_trace(copy.deepcopy(block)), block)


def test_batch_norm_act_broadcasts_a_residual_and_checks_its_arguments():
    norm, x, residual = nn.BatchNorm2d(4), batch(), torch.randn(4, 1, 1)
    assert_close(batch_norm_act(norm, x, "relu", residual=residual), (norm(x) + residual).relu())
    with pytest.raises(ValueError, match="expected 4D input"):
        batch_norm_act(norm, x[0])
    with pytest.raises(ValueError, match="batch_norm_act: expected activation"):
        batch_norm_act(norm, x, "mish")
