"""The interpolation family's layers and functions."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from encoding_ops import functional, nn
from interpolation_cases import PROBLEMS, each_of
from support import needs_torchscript, run_python, saved_and_loaded

LAYERS = {
    "flow_projection": nn.FlowProjection,
    "depth_flow_projection": nn.DepthFlowProjection,
    "min_depth_flow_projection": nn.MinDepthFlowProjection,
    "filter_interpolation": nn.FilterInterpolation,
    "flow_warp": nn.FlowWarp,
    "separable_conv": nn.SeparableConv,
    "separable_conv_flow": nn.SeparableConvFlow,
    "softsplat": nn.SoftSplat,
}
DEFAULTS = {"fill_holes": False, "mode": "sum"}
SHAPE, OTHER_SHAPE = (5, 4, 8, 9), (6, 4, 12, 11)


def layer_for(problem):
    return LAYERS[problem.name](**problem.options)


class Interpolator(torch.nn.Module):
    """Every layer of the family."""

    def __init__(self):
        super().__init__()
        self.project = nn.FlowProjection()
        self.by_depth = nn.DepthFlowProjection(fill_holes=True)
        self.nearest = nn.MinDepthFlowProjection(fill_holes=True)
        self.filter = nn.FilterInterpolation()
        self.warp = nn.FlowWarp()
        self.conv = nn.SeparableConv()
        self.centroid = nn.SeparableConvFlow()
        self.splat = nn.SoftSplat("soft")

    def forward(self, image, flow):
        depth, taps = image[:, :1].exp(), image[:, 1:].exp()
        return (
            self.filter(image, self.by_depth(flow, depth), image),
            self.warp(image, self.project(flow) + self.nearest(flow, depth)),
            self.conv(torch.nn.functional.pad(image, [1, 1, 1, 1]), taps, taps),
            self.splat(image, flow + self.centroid(taps, taps), depth),
        )


def image_and_flow(shape):
    """In float64, so that a compiler's reordering is far below the tolerance."""
    return torch.randn(shape).double(), torch.randn(shape[0], 2, *shape[2:]).double()


def assert_like_eager(module, shape):
    leaves = [tensor.requires_grad_() for tensor in image_and_flow(shape)]

    def step(model):
        outputs = model(*leaves)
        return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)

    assert_close(step(module), step(Interpolator()))


@each_of(PROBLEMS)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_takes_the_tensors_of_its_operator_by_name(device, make, training):
    problem = make(SHAPE, device)
    problem.function = layer_for(problem).train(training)
    problem.check()


@each_of(PROBLEMS)
def test_keeps_its_settings_and_no_state(make):
    problem = make(SHAPE, "cpu")
    layer = layer_for(problem)
    for key, value in problem.options.items():
        assert getattr(layer, key) == value
        assert f"{key}={value}" in repr(layer).replace("'", "")
    assert not [*layer.parameters(), *layer.buffers(), *layer.state_dict()]


@pytest.mark.parametrize("name", LAYERS)
def test_arguments_and_defaults_are_those_of_the_schema(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    schema = [
        (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in getattr(torch.ops.encoding, name).default._schema.arguments
    ]
    assert parameters(getattr(functional, name)) == schema
    layer = LAYERS[name]()
    settings = [(key, getattr(layer, key)) for key in DEFAULTS if hasattr(layer, key)]
    assert parameters(layer.forward) + settings == schema
    assert all(DEFAULTS[key] == value for key, value in settings)


@pytest.mark.parametrize("mode", ["", "softmax", "SUM", None])
def test_bad_mode_is_refused_at_construction(mode):
    with pytest.raises(ValueError, match=f"mode.*{mode!r}"):
        nn.SoftSplat(mode)


@each_of(PROBLEMS)
@needs_torchscript
def test_script(device, make):
    scripted = saved_and_loaded(torch.jit.script(layer_for(make(SHAPE, device))))
    for shape in (SHAPE, SHAPE, OTHER_SHAPE):  # the executor optimises after profiling
        problem = make(shape, device)
        problem.function = scripted
        problem.check()


@needs_torchscript
def test_trace_does_not_freeze_sizes():
    traced = torch.jit.trace(Interpolator(), image_and_flow(SHAPE))
    with torch.jit.fuser("none"):  # it would spend seconds on compiling torch's own operators
        assert_like_eager(saved_and_loaded(traced), OTHER_SHAPE)


@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_does_not_freeze_sizes(strict):
    any_size = [dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)] * 2
    inputs = image_and_flow(SHAPE)
    program = torch.export.export(Interpolator(), inputs, dynamic_shapes=any_size, strict=strict)
    assert_like_eager(program.module(), OTHER_SHAPE)


def test_compiles_as_one_graph_for_all_sizes():
    compiled = torch.compile(Interpolator(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(compiled, SHAPE)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, OTHER_SHAPE)


@needs_torchscript
def test_scripted_model_runs_in_a_fresh_process(tmp_path):
    inputs = image_and_flow(SHAPE)
    torch.jit.script(Interpolator()).save(tmp_path / "model.pt")
    torch.save((inputs, Interpolator()(*inputs)), tmp_path / "expected.pt")
    code = """
import encoding_ops, torch
inputs, expected = torch.load("expected.pt")
with torch.inference_mode():
    torch.testing.assert_close(torch.jit.load("model.pt")(*inputs), expected)
print("same")
"""
    assert run_python("-c", code, cwd=tmp_path) == "same\n"
