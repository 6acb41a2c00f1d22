"""The names of DAIN."""

import pytest
import torch

import interpolation_references as references
from legacy import assert_same_function, randn


def module_and_function(old, stem):
    """Each from the package, after checking that its submodule has the same."""
    package = f"my_package.{stem[0].upper()}{stem[1:]}"
    names = f"{stem}Module", f"{stem}Layer"
    classes = [getattr(old(f"{package}.{name}"), name) for name in names]
    assert [getattr(old(package), name) for name in names] == classes
    return classes


@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize(
    ("stem", "reference"),
    [
        ("FlowProjection", references.flow_projection),
        ("DepthFlowProjection", references.depth_flow_projection),
        ("minDepthFlowProjection", references.min_depth_flow_projection),
        ("MinDepthFlowProjection", references.min_depth_flow_projection),
    ],
)
def test_projections(old, device, stem, reference, requires_grad):
    module, function = module_and_function(old, stem)
    tensors = [3 * randn(2, 2, 6, 7, device=device)]
    if stem != "FlowProjection":
        tensors.append(randn(2, 1, 6, 7, device=device).exp())
    assert not torch.equal(reference(*tensors, True), reference(*tensors, False))
    assert module().requires_grad
    for form in (module(requires_grad), lambda *all: function.apply(*all, requires_grad)):
        assert_same_function(
            form, lambda *all: reference(*all, not requires_grad), *tensors, wanted=[0]
        )


@pytest.mark.parametrize(
    ("stem", "arguments", "reference", "channels"),
    [
        ("FilterInterpolation", (), references.filter_interpolation, [5, 2, 16]),
        ("Interpolation", (), references.flow_warp, [5, 2]),
        ("InterpolationCh", (99,), references.flow_warp, [5, 2]),
    ],
)
def test_warps(old, device, stem, arguments, reference, channels):
    module, function = module_and_function(old, stem)
    tensors = [randn(2, count, 6, 7, device=device) for count in channels]
    assert getattr(module(*arguments), "ch", 99) == 99
    for form in (module(*arguments), function.apply):
        assert_same_function(form, reference, *tensors)


@pytest.mark.parametrize(
    ("stem", "reference", "wanted"),
    [
        ("SeparableConv", references.separable_conv, [0, 1, 2]),
        ("SeparableConvFlow", lambda _, *filters: references.separable_conv_flow(*filters), [1, 2]),
    ],
)
def test_separable_filters(old, device, stem, reference, wanted):
    tensors = randn(2, 5, 8, 9, device=device), *randn(2, 2, 3, 6, 7, device=device).exp()
    for form in module_and_function(old, stem):
        assert_same_function(form(3), reference, *tensors, wanted=wanted)
        with pytest.raises(AssertionError, match=r"expected input2 to be of shape \[B, 4, H, W\]"):
            form(4)(*tensors)


def test_separable_conv_flow_checks_the_image_that_it_does_not_use(old):
    layer, filters = module_and_function(old, "SeparableConvFlow")[0](3), torch.ones(1, 3, 6, 7)
    with pytest.raises(AssertionError, match=r"expected input1 to be of shape \[B, C, 8, 9\]"):
        layer(filters, filters, filters)
