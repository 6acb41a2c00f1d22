"""The old layers in TorchScript, in torch.compile and in pickles."""

import copy
import pickle

import pytest
import torch

from legacy import randn
from support import needs_torchscript, saved_and_loaded

MAP, FLOW, DEPTH, ROIS = (2, 3, 6, 7), (2, 2, 6, 7), (2, 1, 6, 7), (4, 5)
FILTERED = [(2, 3, 8, 9), MAP, MAP]
# Each class, with its arguments and the shapes of its inputs.
LAYERS = {
    "encoding.nn.SyncBatchNorm": ((3, 1e-5, 0.1, True, "leaky_relu"), [MAP]),
    "encoding.nn.DistSyncBatchNorm": ((3,), [MAP]),
    "encoding.nn.BatchNorm2d": ((3, 1e-5, None), [MAP]),
    "encoding.nn.BatchNorm": ((3,), [MAP]),
    "encoding.nn.Encoding": ((3, 4), [MAP]),
    "encoding.nn.EncodingCosine": ((3, 4), [MAP]),
    "rfconv.RFConv2d": ((3, 4, 3, 1, 1), [MAP]),
    "spatial_correlation_sampler.SpatialCorrelationSampler": ((1, (3, 5)), [MAP, MAP]),
    "networks.correlation_package.correlation.Correlation": ((2, 1, 2), [MAP, MAP]),
    "networks.resample2d_package.resample2d.Resample2d": ((), [MAP, FLOW]),
    "networks.channelnorm_package.channelnorm.ChannelNorm": ((), [MAP]),
    "modeling.roi_xfrom.roi_align.modules.roi_align.RoIAlignAvg": ((2, 2, 1, 2), [MAP, ROIS]),
    "model.roi_align.modules.roi_align.RoIAlignMax": ((2, 2, 1), [MAP, ROIS]),
    "model.roi_pooling.modules.roi_pool._RoIPooling": ((2, 2, 1), [MAP, ROIS]),
    "model.roi_crop.modules.roi_crop._RoICrop": ((), [MAP, (2, 3, 3, 2)]),
    "my_package.FlowProjection.FlowProjectionModule": ((False,), [FLOW]),
    "my_package.DepthFlowProjection.DepthFlowProjectionModule": ((), [FLOW, DEPTH]),
    "my_package.MinDepthFlowProjection.minDepthFlowProjectionModule": ((), [FLOW, DEPTH]),
    "my_package.FilterInterpolation.FilterInterpolationModule": ((), [MAP, FLOW, (2, 4, 6, 7)]),
    "my_package.InterpolationCh.InterpolationChModule": ((3,), [MAP, FLOW]),
    "my_package.SeparableConv.SeparableConvModule": ((3,), FILTERED),
    "my_package.SeparableConvFlow.SeparableConvFlowModule": ((3,), FILTERED),
}


def scripted(layer):
    return saved_and_loaded(torch.jit.script(layer))


def compiled(layer):
    layer.compile(fullgraph=True, backend="eager")
    return layer


def pickled(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize(
    "convert", [pytest.param(scripted, marks=needs_torchscript), compiled, pickled]
)
@pytest.mark.parametrize("path", LAYERS, ids=lambda path: path.rpartition(".")[2])
def test_a_layer_keeps_its_results(old, path, convert):
    module, _, name = path.rpartition(".")
    arguments, shapes = LAYERS[path]
    layer = getattr(old(module), name)(*arguments).double()
    converted = convert(copy.deepcopy(layer))
    inputs = [randn(*shape).abs() for shape in shapes]
    for training in (True, False):
        got, expected = (f.train(training)(*copy.deepcopy(inputs)) for f in (converted, layer))
        assert expected.any()
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(converted.state_dict(), layer.state_dict())


# These two are torch's own layers in the originals, and so follow their input.
@pytest.mark.parametrize(
    "path", [path for path in LAYERS if not path.endswith((".BatchNorm", ".RFConv2d"))]
)
def test_a_result_is_contiguous_as_the_originals_was(old, path, device):
    module, _, name = path.rpartition(".")
    arguments, shapes = LAYERS[path]
    layer = getattr(old(module), name)(*arguments).to(device, torch.float64)
    inputs = [randn(*shape, device=device).abs() for shape in shapes]
    permuted = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in inputs]
    for training in (True, False):
        layer.train(training)
        got, expected = (layer(*copy.deepcopy(tensors)) for tensors in (permuted, inputs))
        assert got.is_contiguous()
        torch.testing.assert_close(got, expected)


@needs_torchscript
def test_a_model_that_calls_the_old_functions_scripts(old):
    sample = old("spatial_correlation_sampler").spatial_correlation_sample
    functions = old("encoding.functions")
    scaled_l2, aggregate, rectify = functions.scaled_l2, functions.aggregate, functions.rectify

    class Model(torch.nn.Module):
        def forward(self, x):
            volume = sample(x, x, patch_size=(1, 3), dilation_patch=2)[:, 0]
            rows = rectify(volume, x, (3, 3), (1, 1), (1, 1), (1, 1), False).flatten(2)
            return aggregate(scaled_l2(rows, rows[0], rows[0, :, 0]), rows, rows[0])

    x = randn(*MAP)
    torch.testing.assert_close(scripted(Model())(x), Model()(x))
