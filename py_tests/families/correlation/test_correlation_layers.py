"""The correlation family's layers: eager, scripted, traced, compiled and exported."""

import inspect
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import correlation_references
from encoding_ops import functional
from encoding_ops.nn import (
    ChannelNorm,
    CorrelationPyramid,
    FlowNetCorrelation,
    Resample2d,
    SpatialCorrelationSampler,
)
from support import needs_torchscript, run_python, saved_and_loaded

# Each layer, the operator that it calls, and a value other than the default for each setting.
LAYERS = {
    SpatialCorrelationSampler: (
        "correlation",
        {
            "kernel_size": 2,
            "patch_size": (3, 5),
            "stride": [2, 1],
            "padding": (1, 0),
            "dilation": (1, 3),
            "dilation_patch": 4,
        },
    ),
    FlowNetCorrelation: (
        "flownet_correlation",
        {"pad_size": 5, "kernel_size": 3, "max_displacement": 4, "stride1": 2, "stride2": 1},
    ),
    Resample2d: ("resample2d", {"kernel_size": 2, "bilinear": False}),
    ChannelNorm: ("channelnorm", {"norm_deg": 3}),
}
SHAPE, OTHER_SHAPE = (5, 4, 8, 9), (3, 4, 12, 11)
each_layer = pytest.mark.parametrize("layer_type", LAYERS, ids=lambda layer: layer.__name__)


class FlowNetwork(torch.nn.Module):
    """Every layer of the family."""

    def __init__(self):
        super().__init__()
        self.warp = Resample2d()
        self.norm = ChannelNorm()
        self.sampler = SpatialCorrelationSampler(2, patch_size=(3, 5), stride=[2, 1])
        self.correlation = FlowNetCorrelation(2, 1, 2, 1, 1)
        self.pyramid = CorrelationPyramid(num_levels=2, radius=1)

    def forward(self, first, second, flow):
        warped = self.warp(second, flow)
        return (
            self.norm(first - warped),
            self.sampler(first, warped),
            self.correlation(first, warped),
            self.look_up(first, second, flow + 3),
        )

    def look_up(self, first, second, coords):
        self.pyramid.build_pyramid(first, second)
        return self.pyramid(coords)


class StatelessFlowNetwork(FlowNetwork):
    def look_up(self, first, second, coords):
        return CorrelationPyramid(first, second, num_levels=2, radius=1)(coords)


def frames_and_flow(shape, device="cpu"):
    """In float64, so that a compiler's reordering is far below the tolerance."""
    normal = partial(torch.randn, device=device, dtype=torch.float64)
    return normal(shape), normal(shape), normal(shape[0], 2, *shape[2:])


def step(module, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = module(*leaves)
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)


def assert_like_eager(module, shape, device="cpu"):
    inputs = frames_and_flow(shape, device)
    assert_close(step(module, inputs), step(FlowNetwork(), inputs))


@each_layer
def test_passes_on_every_setting(layer_type, device):
    name, settings = LAYERS[layer_type]
    layer = layer_type(*settings.values())
    first, second, flow = frames_and_flow(SHAPE, device)
    inputs = {"resample2d": [first, flow], "channelnorm": [first]}.get(name, [first, second])
    by_name = dict(zip(["input1", "input2"], inputs, strict=False))
    assert_close(layer(**by_name), getattr(correlation_references, name)(*inputs, **settings))


@each_layer
def test_keeps_its_settings_and_no_state(layer_type):
    _, settings = LAYERS[layer_type]
    layer = layer_type(**settings)
    assert {key: getattr(layer, key) for key in settings} == settings
    assert all(f"{key}={value}" in repr(layer) for key, value in settings.items())
    assert not layer.state_dict()


@pytest.mark.parametrize(
    ("layer_type", "defaults"),
    [
        (SpatialCorrelationSampler, [1, 1, 1, 0, 1, 1]),
        (FlowNetCorrelation, [0, 0, 0, 1, 2, 1]),
        (Resample2d, [1, True]),
        (ChannelNorm, [2]),
    ],
)
def test_has_the_defaults_of_the_original(layer_type, defaults):
    layer = layer_type()
    assert [getattr(layer, key) for key in inspect.signature(layer_type).parameters] == defaults


@pytest.mark.parametrize("patch_size", [3, (3, 3), [3, 3]], ids=str)
@pytest.mark.parametrize("script", [False, pytest.param(True, marks=needs_torchscript)])
def test_function_takes_an_integer_or_a_pair(patch_size, script):
    function = torch.jit.script(functional.correlation) if script else functional.correlation
    first, second, _ = frames_and_flow(SHAPE)
    expected = correlation_references.correlation(first, second, patch_size=3)
    assert_close(function(first, second, patch_size=patch_size), expected)


@needs_torchscript
def test_script(device):
    scripted = saved_and_loaded(torch.jit.script(FlowNetwork()))
    with torch.jit.fuser("none"):  # it would spend seconds on compiling torch's own operators
        for shape in (SHAPE, SHAPE, OTHER_SHAPE):  # the executor optimises after profiling
            assert_like_eager(scripted, shape, device)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # of the pyramid's size checks
def test_trace_does_not_freeze_sizes():
    traced = torch.jit.trace(FlowNetwork(), frames_and_flow(SHAPE))
    assert_like_eager(saved_and_loaded(traced), OTHER_SHAPE)


@pytest.mark.filterwarnings("ignore:.*assigned during export")  # the pyramid's maps
@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_does_not_freeze_sizes(strict):
    # A strict export may refuse a model that changes its own attributes.
    model = StatelessFlowNetwork() if strict else FlowNetwork()
    any_size = [dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)] * 3
    inputs = frames_and_flow(SHAPE)
    program = torch.export.export(model, inputs, dynamic_shapes=any_size, strict=strict)
    assert_like_eager(program.module(), OTHER_SHAPE)


def test_compiles_as_one_graph_for_all_sizes():
    compiled = torch.compile(FlowNetwork(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(compiled, SHAPE)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, OTHER_SHAPE)


@torch.no_grad()
def test_compiles_for_inference(device):
    inputs = frames_and_flow(SHAPE, device)
    assert_close(torch.compile(FlowNetwork(), fullgraph=True)(*inputs), FlowNetwork()(*inputs))


@needs_torchscript
def test_scripted_model_runs_in_a_fresh_process(tmp_path):
    inputs = frames_and_flow(SHAPE)
    torch.jit.script(FlowNetwork()).save(tmp_path / "model.pt")
    torch.save((inputs, FlowNetwork()(*inputs)), tmp_path / "expected.pt")
    code = """
import encoding_ops, torch
inputs, expected = torch.load("expected.pt")
with torch.inference_mode():
    torch.testing.assert_close(torch.jit.load("model.pt")(*inputs), expected)
print("same")
"""
    assert run_python("-c", code, cwd=tmp_path) == "same\n"
