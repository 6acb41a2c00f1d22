"""Every layer and function under torch.fx. test_model_rewriters.py has more on batch norm."""

import copy

import pytest
import torch
from torch.testing import assert_close

from encoding_ops import functional, nn
from encoding_ops.compat._adapters import dain, detectron, detectron_xfrom, flow
from every_operator import EveryOperator, random_inputs
from support import HAS_TORCHSCRIPT


class Caller(torch.nn.Module):
    def __init__(self, layer, count):
        super().__init__()
        self.layer, self.count = layer, count

    def forward(self, arguments):
        return self.layer(*(arguments[i] for i in range(self.count)))


def calls_in_every_operator():
    """Class name -> a layer of that class, and the arguments that the model gives it."""
    model, calls = EveryOperator(), {}

    def record(layer, arguments):
        calls.setdefault(type(layer).__name__, (layer, arguments))

    hooks = [layer.register_forward_pre_hook(record) for layer in model.children()]
    with torch.no_grad():
        model.shareable(**random_inputs())
    for hook in hooks:
        hook.remove()
    return calls


IMAGE, FLOW, DEPTH = torch.rand(2, 4, 6, 6), torch.rand(2, 2, 6, 6), torch.rand(2, 1, 6, 6)
ROIS = torch.tensor([[1.0, 0, 1, 4, 5]])
BOXES = [ROIS[:, 1:], ROIS[:, 1:] + 1]
CALLS = calls_in_every_operator() | {
    "PlainBatchNorm-residual": (nn.PlainBatchNorm(4), [IMAGE, IMAGE]),
    "RoIAlign-list": (nn.RoIAlign(2, 1.0, 2), [IMAGE, BOXES]),
    "SeparableConvFlowModule": (dain.SeparableConvFlowModule(1), [IMAGE, DEPTH, DEPTH]),
    "_RoIPooling": (detectron._RoIPooling(2, 2, 1.0), [IMAGE, ROIS]),
    "RoIAlignAvg": (detectron_xfrom.RoIAlignAvg(2, 2, 1.0, 2), [IMAGE, ROIS]),
    "ChannelNorm-compat": (flow.ChannelNorm(), [IMAGE]),
}


def test_no_layer_is_left_out():
    assert set(nn.__all__) - CALLS.keys() == {"CorrelationPyramid"}


@pytest.mark.parametrize(("layer", "arguments"), CALLS.values(), ids=CALLS)
def test_layer_is_a_leaf_that_follows_the_mode(layer, arguments):
    model = Caller(copy.deepcopy(layer), len(arguments))
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["layer"]
    for training in (True, False):
        results = []
        for module in (traced, model):
            torch.manual_seed(0)
            results.append((module.train(training)(arguments), module.state_dict()))
        assert_close(*results)


def test_proxies_are_found_inside_arguments_and_hooks_run_once():
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = nn.MultiScaleRoIAlign(["0"], 2, 2)
            self.pool.register_forward_hook(lambda module, inputs, output: output + 1)

        def forward(self, x, first, second):
            return self.pool({"0": x}, boxes=[first, second], image_shapes=[(6, 6)])

    assert_close(torch.fx.symbolic_trace(Head())(IMAGE, *BOXES), Head()(IMAGE, *BOXES))


@pytest.mark.parametrize("layer", [nn.RoIAlign(2, 1.0, 2), nn.RoIPool(2, 1.0)], ids=str)
def test_pooler_as_the_root(layer):
    traced = torch.fx.symbolic_trace(layer)
    for form in [traced, *([torch.jit.script(traced)] if HAS_TORCHSCRIPT else [])]:
        for boxes in (ROIS, BOXES):
            assert_close(form(IMAGE, boxes), layer(IMAGE, boxes))


def test_random_scales_are_not_fixed_in_a_root():
    with pytest.raises(torch.fx.proxy.TraceError, match="EncodingDrop"):
        torch.fx.symbolic_trace(nn.EncodingDrop(4, 3))


def test_functions():
    def pipeline(x, boxes):
        kept = functional.batched_nms(boxes, boxes[:, 0], boxes[:, 1], 0.5)
        x = functional.syncbn_forward(x, None, None, None, None, residual=x)
        volume = functional.correlation(x, x, patch_size=(1, 3)).flatten(1, 2)
        return functional.multiscale_roi_align([volume], [boxes[kept]], 2, [1.0])

    boxes = torch.cat(BOXES)
    assert_close(torch.fx.symbolic_trace(pipeline)(IMAGE, boxes), pipeline(IMAGE, boxes))


@pytest.mark.parametrize("is_submodule", [True, False])
def test_pyramid_reads_the_maps_of_each_call(is_submodule):
    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pyramid = nn.CorrelationPyramid(num_levels=2, radius=1)

        def forward(self, first, second, coords):
            if not is_submodule:
                return nn.CorrelationPyramid(first, second, 2, 1)(coords)
            self.pyramid.build_pyramid(first, second)
            return self.pyramid(coords)

    traced = torch.fx.symbolic_trace(Lookup())
    for maps in torch.randn(2, 2, 2, 4, 6, 6):
        assert_close(traced(*maps, FLOW), Lookup()(*maps, FLOW))
