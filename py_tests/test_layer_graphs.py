"""The encoding layers and RFConv2d when scripted, traced, compiled and exported."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from encoding_ops.nn import ContextEncoding, Encoding, EncodingCosine, EncodingDrop, RFConv2d
from support import needs_torchscript, program_saved_and_loaded, run_python, saved_and_loaded

LAYERS = {
    "Encoding": partial(Encoding, 4, 5),
    "Encoding-over-positions": partial(Encoding, 4, 5, softmax_dim=1),
    "EncodingDrop": partial(EncodingDrop, 4, 5),
    "EncodingCosine": partial(EncodingCosine, 4, 5),
    "ContextEncoding": partial(ContextEncoding, 4, 5),
    "RFConv2d": partial(RFConv2d, 4, 6, 3, stride=2, padding=1),
    "RFConv2d-average": partial(RFConv2d, 4, 6, 3, padding=1, average_mode=True),
}
SHAPE, OTHER_SHAPE = (2, 4, 8, 9), (3, 4, 12, 11)

each_layer = pytest.mark.parametrize("make_layer", LAYERS.values(), ids=LAYERS)
each_mode = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def features(shape, device="cpu"):
    """In float64, so that a compiler's reordering is far below the tolerance."""
    return torch.randn(shape, device=device, dtype=torch.float64)


def step(module, x):
    """The outputs, the gradients, and the state that the call left."""
    torch.manual_seed(1)  # for EncodingDrop
    x = x.detach().requires_grad_()
    outputs = tree_leaves(module(x))
    loss = sum(output.sin().sum() for output in outputs)
    leaves = {"x": x, **dict(module.named_parameters())}
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    state = {key: t for key, t in module.state_dict().items() if t.is_floating_point()}
    return outputs, dict(zip(leaves, gradients, strict=True)), state


def assert_like_eager(module, layer, shape, device="cpu"):
    x = features(shape, device)
    assert_close(step(module, x), step(layer, x))


@each_layer
def test_takes_device_and_dtype(make_layer):
    layer = make_layer(device="meta", dtype=torch.bfloat16)
    x = torch.empty(SHAPE, device="meta", dtype=torch.bfloat16)
    tensors = [*layer.parameters(), *tree_leaves(layer(x))]
    assert {(tensor.device, tensor.dtype) for tensor in tensors} == {(x.device, x.dtype)}


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(make_layer, device, dtype):
    layer = make_layer(device=device).eval()
    x = features(SHAPE, device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        got = layer(x.to(dtype))
    # torch's own products round their operands and their results to 8 bits.
    assert_close(got, layer(x.float()), rtol=2**-6, atol=2**-5, check_dtype=False)


@each_layer
def test_no_images(make_layer, device):
    layer = make_layer(device=device, dtype=torch.float64)
    outputs, gradients, _ = step(layer, features((0, *SHAPE[1:]), device))
    assert {len(output) for output in outputs} == {0}
    assert not any(gradient.any() for gradient in gradients.values())


@each_layer
@each_mode
@needs_torchscript
def test_script(make_layer, device, training):
    layer = make_layer(device=device, dtype=torch.float64).train(training)
    scripted = saved_and_loaded(torch.jit.script(layer))
    with torch.jit.fuser("none"):  # it would spend seconds on compiling torch's own operators
        for shape in (SHAPE, SHAPE, OTHER_SHAPE):  # the executor optimises after profiling
            assert_like_eager(scripted, layer, shape, device)


@each_layer
@needs_torchscript
def test_trace_does_not_freeze_sizes(make_layer):
    layer = make_layer(dtype=torch.float64).eval()
    traced = saved_and_loaded(torch.jit.trace(layer, features(SHAPE)))
    assert_like_eager(traced, layer, OTHER_SHAPE)


@each_layer
@each_mode
@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_does_not_freeze_sizes(make_layer, training, strict):
    layer = make_layer(dtype=torch.float64).train(training)
    layer(features(SHAPE))  # EncodingDrop stores its scales for evaluation only here
    any_size = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    program = torch.export.export(
        copy.deepcopy(layer), (features(SHAPE),), dynamic_shapes=(any_size,), strict=strict
    )
    assert_like_eager(program_saved_and_loaded(program).module(), layer, OTHER_SHAPE)


@each_layer
def test_compiles_as_one_graph_for_all_sizes(make_layer):
    layer = make_layer(dtype=torch.float64)
    # Inductor's own convolution layouts fix the sizes, and its own random numbers are not eager's.
    options = {"layout_optimization": False, "fallback_random": True}
    compiled = copy.deepcopy(layer)
    compiled.compile(fullgraph=True, dynamic=True, options=options)
    assert_like_eager(compiled, layer, SHAPE)
    # This Inductor fixes the width of a plain Conv2d's input too.
    conv_recompiles = isinstance(layer, torch.nn.Conv2d) and torch.__version__ >= "2.16"
    with torch.compiler.set_stance("default" if conv_recompiles else "fail_on_recompile"):
        assert_like_eager(compiled, layer, OTHER_SHAPE)


def test_network_compiles_with_default_options(device):
    """Inductor then turns the convolutions to channels-last, around our operators."""
    model = torch.nn.Sequential(LAYERS["RFConv2d"](), RFConv2d(6, 4, 3, padding=1), Encoding(4, 5))
    model.to(device, torch.float64)
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, fullgraph=True)
    assert_like_eager(compiled, model, SHAPE, device)


@needs_torchscript
def test_frozen_models_run_in_a_fresh_process(tmp_path):
    x = torch.randn(OTHER_SHAPE)
    layers = {name: make_layer().eval() for name, make_layer in LAYERS.items()}
    for name, layer in layers.items():
        torch.jit.freeze(torch.jit.script(layer)).save(tmp_path / f"{name}.pt")
    torch.save((x, {name: layer(x) for name, layer in layers.items()}), tmp_path / "expected.pt")
    code = """
import encoding_ops, torch
x, results = torch.load("expected.pt")
for name, expected in results.items():
    torch.testing.assert_close(torch.jit.load(name + ".pt")(x), expected)
    print(name)
"""
    assert run_python("-c", code, cwd=tmp_path).split() == list(LAYERS)


def test_aotinductor_package(tmp_path):
    model = torch.nn.Sequential(LAYERS["RFConv2d"](), Encoding(6, 5)).double().eval()
    any_size = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (features(SHAPE),), dynamic_shapes=(any_size,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    x = features(OTHER_SHAPE)
    assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
