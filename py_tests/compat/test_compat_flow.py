"""The names of spatial_correlation_sampler, FlowNet2, PWC-Net and RAFT."""

import pickle
import warnings
from functools import partial

import pytest
import torch

import correlation_references as references
from encoding_ops.compat._adapters.flow import warn_if_ignored
from legacy import assert_same_function, randn

# kernel_size, patch_size, stride, padding, dilation and dilation_patch: no two alike.
SAMPLER = (3, 2), (3, 5), (2, 1), (0, 2), (1, 3), (1, 2)
FLOWNET = {"pad_size": 5, "kernel_size": 3, "max_displacement": 4, "stride1": 1, "stride2": 2}
each_folder = pytest.mark.parametrize("folder", ["", "modules.", "functions."])


@pytest.fixture
def maps(device):
    return randn(2, 2, 3, 8, 9, device=device).unbind()


@pytest.fixture
def image_and_flow(maps):
    return maps[0], 2 * maps[1][:, :2]


def with_gradients(reference, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = reference(*leaves)
    grad = torch.randn_like(output)
    return output, grad, list(torch.autograd.grad(output, leaves, grad))


def sample(first, second):
    return references.correlation(first, second, *SAMPLER)


def test_the_sampler(old, maps):
    package = old("spatial_correlation_sampler")
    inner = package.spatial_correlation_sampler
    assert inner.SpatialCorrelationSampler is package.SpatialCorrelationSampler
    assert_same_function(package.SpatialCorrelationSampler(*SAMPLER), sample, *maps)
    for function in (
        package.spatial_correlation_sample,
        inner.SpatialCorrelationSamplerFunction.apply,
    ):
        assert_same_function(lambda a, b, f=function: f(a, b, *SAMPLER), sample, *maps)
        assert_same_function(function, references.correlation, *maps)


def test_the_samplers_backend(old, maps):
    backend = old("spatial_correlation_sampler_backend")
    kernel, patch, stride, padding, dilation, dilation_patch = SAMPLER
    sizes = *kernel, *patch, *padding, *dilation, *dilation_patch, *stride
    output, grad, gradients = with_gradients(sample, *maps)
    torch.testing.assert_close(backend.forward(*maps, *sizes), output)
    torch.testing.assert_close(backend.backward(*maps, grad, *sizes), gradients)
    with pytest.raises(TypeError, match="expected 12 integers after the tensors, got 10"):
        backend.forward(*maps, *sizes[:10])


@pytest.mark.parametrize(
    "name",
    [
        "networks.correlation_package.correlation",
        "networks.correlation_package.modules.correlation",
        "networks.correlation_package.functions.correlation",
        "PWCNet.correlation_package_pytorch1_0.correlation",
        "correlation_package.modules.corr",
    ],
)
def test_correlation(old, maps, name):
    layer, function = old(name).Correlation, old(name).CorrelationFunction
    for form in (
        layer(**FLOWNET, corr_multiply=0),
        function(*FLOWNET.values(), 0),
        lambda a, b: function.apply(a, b, *FLOWNET.values(), 0),
    ):
        assert_same_function(form, partial(references.flownet_correlation, **FLOWNET), *maps)
    assert list(vars(function()).values()) == [3, 3, 20, 1, 2, 1]
    assert [getattr(layer(), option) for option in vars(function())] == [0, 0, 0, 1, 2, 1]


def test_correlation_cuda(old, maps):
    native, options = old("correlation_cuda"), (*FLOWNET.values(), 1)
    output, grad, gradients = with_gradients(
        partial(references.flownet_correlation, **FLOWNET), *maps
    )
    scratch, *results = (maps[0].new() for _ in range(4))
    assert native.forward(*maps, scratch, scratch, results[0], *options) == 1
    assert native.backward(*maps, scratch, scratch, grad, *results[1:], *options) == 1
    torch.testing.assert_close(results, [output, *gradients])
    with pytest.raises(TypeError, match="expected 6 integers after the tensors, got 5"):
        native.forward(*maps, scratch, scratch, results[0], *options[:5])


@each_folder
@pytest.mark.parametrize("options", [(), (2,), (1, False)], ids=str)
def test_resample2d(old, image_and_flow, folder, options):
    module = old(f"networks.resample2d_package.{folder}resample2d")
    for form in (
        module.Resample2d(*options),
        module.Resample2dFunction(*options),
        lambda image, flow: module.Resample2dFunction.apply(image, flow, *options),
    ):
        assert_same_function(
            form, lambda *both: references.resample2d(*both, *options), *image_and_flow, wanted=[0]
        )


def test_a_resample2d_pickled_before_it_had_a_nearest_mode(old, image_and_flow):
    layer = old("networks.resample2d_package.resample2d").Resample2d()
    del layer.bilinear
    assert_same_function(pickle.loads(pickle.dumps(layer)), references.resample2d, *image_and_flow)


@pytest.mark.parametrize("options", [(1,), (2, True)], ids=str)
def test_resample2d_cuda(old, image_and_flow, options):
    native = old("resample2d_cuda")
    output, grad, gradients = with_gradients(
        lambda *both: references.resample2d(*both, *options), *image_and_flow
    )
    results = [torch.zeros_like(tensor) for tensor in (output, *gradients)]
    with pytest.raises(RuntimeError, match=r"expected grad_input2 to be of shape \[2, 2, 8, 9\]"):
        native.backward(*image_and_flow, grad, results[1], results[0], *options)
    assert not results[1].any()
    assert native.forward(*image_and_flow, results[0], *options) == 1
    assert native.backward(*image_and_flow, grad, *results[1:], *options) == 1
    torch.testing.assert_close(results, [output, *gradients])


@each_folder
@pytest.mark.parametrize("norm_deg", [2, 3])
def test_channelnorm_always_takes_2_and_warns_once(old, maps, folder, norm_deg):
    module, x = old(f"networks.channelnorm_package.{folder}channelnorm"), maps[0]
    warn_if_ignored.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer = module.ChannelNorm(norm_deg)
        for form in (
            layer,
            module.ChannelNormFunction(norm_deg),
            lambda x: module.ChannelNormFunction.apply(x, norm_deg),
        ):
            assert_same_function(form, references.channelnorm, x)
    assert layer.norm_deg == norm_deg
    assert sum("is taken as 2" in str(warning.message) for warning in caught) == (norm_deg != 2)


def test_channelnorm_cuda(old, maps):
    native, x = old("channelnorm_cuda"), maps[0]
    output, grad, gradients = with_gradients(references.channelnorm, x)
    results = [torch.zeros_like(output), torch.zeros_like(x)]
    warn_if_ignored.cache_clear()
    with pytest.warns(UserWarning, match="norm_deg=1 is taken as 2"):
        assert native.forward(x, results[0], 1) == 1
    assert native.backward(x, results[0], grad, results[1], 1) == 1
    torch.testing.assert_close(results, [output, *gradients])


@pytest.mark.parametrize("count", [1, 3])
def test_alt_cuda_corr(old, device, count):
    def reference(fmap1, fmap2, coords):
        first, second = fmap1.permute(0, 3, 1, 2), fmap2.permute(0, 3, 1, 2)
        lookups = coords.permute(1, 0, 4, 2, 3)
        return torch.stack([references.local_correlation(first, second, c, 2) for c in lookups], 1)

    native = old("alt_cuda_corr")
    maps = randn(2, 4, 5, 3, device=device), randn(2, 6, 7, 3, device=device)
    tensors = *maps, 3 + randn(2, count, 4, 5, 2, device=device)
    output, grad, gradients = with_gradients(reference, *tensors)
    results = native.forward(*tensors, 2) + native.backward(*tensors, grad, 2)
    torch.testing.assert_close(results, [output, *gradients])
    assert all(result.is_contiguous() for result in results)
    assert_same_function(lambda *all: native.forward(*all, 2)[0], reference, *tensors)
    with pytest.raises(RuntimeError, match=r"expected coords to be of shape \[2, \*, 4, 5, 2\]"):
        native.forward(*maps, tensors[2][:, 0], 2)
