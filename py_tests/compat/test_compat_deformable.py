"""The extensions for deformable attention and convolution, called as their projects call them."""

import pytest
import torch
from torch.testing import assert_close

from deformable_cases import attention_problem, convolution_problem
from legacy import hook
from repositories import write

WINDOW = {"kernel_size": (2, 3), "stride": (1, 2), "padding": (2, 1), "dilation": (3, 1)}
HEIGHT_FIRST = [size for pair in WINDOW.values() for size in pair]
WIDTH_FIRST = [size for pair in WINDOW.values() for size in pair[::-1]]
each_convolution = pytest.mark.parametrize("name", ["mmcv._ext", "basicsr.ops.dcn.deform_conv_ext"])


def attention_arguments(problem):
    value, *samples = problem.tensors.values()
    return value, *problem.constants.values(), *samples


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C"])
def test_attention(old, device, name):
    problem = attention_problem(device, torch.float64, batch=3, queries=5)
    arguments = attention_arguments(problem)
    output = old(name).ms_deform_attn_forward(*arguments, 2)
    gradients = old(name).ms_deform_attn_backward(*arguments, problem.grad_output, 2)
    assert_close([output, *gradients], list(problem.exact().values()))


def test_mmcvs_attention(old, device):
    ext, problem = old("mmcv._ext"), attention_problem(device, torch.float64, queries=5)
    arguments = attention_arguments(problem)
    gradients = [torch.zeros_like(tensor) for tensor in problem.tensors.values()]
    output = ext.ms_deform_attn_forward(*arguments, im2col_step=64)
    ext.ms_deform_attn_backward(*arguments, problem.grad_output, *gradients, im2col_step=64)
    assert_close([output, *gradients], list(problem.exact().values()))


def convolution(device, **options):
    """The problem, its exact results, and zeros to hold ours."""
    problem = convolution_problem(device, torch.float64, heads=4, **WINDOW, **options)
    exact = problem.exact()
    return problem, exact, {key: torch.zeros_like(tensor) for key, tensor in exact.items()}


@each_convolution
def test_convolution(old, device, name):
    problem, exact, got = convolution(device, groups=2, has_mask=False, has_bias=False)
    (input, offset, weight), grad = problem.tensors.values(), problem.grad_output
    ext, spare, sizes = old(name), input.new_empty(0), (*WIDTH_FIRST, 2, 4)
    ext.deform_conv_forward(input, weight, offset, got["output"], spare, spare, *sizes, 2)
    ext.deform_conv_backward_input(
        input, offset, grad, got["input"], got["offset"], weight, spare, *sizes, 2
    )
    for scale in (0.25, 0.75):
        ext.deform_conv_backward_parameters(
            input, offset, grad, got["weight"], spare, spare, *sizes, scale, 2
        )
    assert_close(got, exact)


@each_convolution
@pytest.mark.parametrize("has_bias", [False, True])
def test_modulated_convolution(old, device, name, has_bias):
    problem, exact, got = convolution(device, groups=2, has_bias=has_bias)
    given, spare = problem.tensors, problem.grad_output.new_empty(0)
    parameters = given["input"], given["weight"], given.get("bias", spare), spare
    common, sizes = (*parameters, given["offset"], given["mask"]), (*HEIGHT_FIRST, 2, 4, has_bias)
    gradients = [got.get(key, spare) for key in ("input", "weight", "bias", "offset", "mask")]
    old(name).modulated_deform_conv_forward(*common, got["output"], spare, *sizes)
    old(name).modulated_deform_conv_backward(
        *common, spare, *gradients, problem.grad_output, *sizes
    )
    assert_close(got, exact)


@pytest.fixture
def dcn_v2(tmp_path):
    with hook(write(tmp_path, {"dcn_v2.py": "import _ext"})) as load:
        yield load("dcn_v2")._ext


def test_dcn_v2(dcn_v2, device):
    problem, exact, _ = convolution(device)
    tensors = [problem.tensors[key] for key in ("input", "weight", "bias", "offset", "mask")]
    output = dcn_v2.dcn_v2_forward(*tensors, *HEIGHT_FIRST, 4)
    gradients = dcn_v2.dcn_v2_backward(*tensors, problem.grad_output, *HEIGHT_FIRST, 4)
    order = "output", "input", "offset", "mask", "weight", "bias"
    assert_close([output, *gradients], [exact[key] for key in order])

    with pytest.raises(
        RuntimeError, match=r"dcn_v2_forward: expected offset .* \[\*, 24, \*, \*\]"
    ):
        dcn_v2.dcn_v2_forward(*tensors, *HEIGHT_FIRST, 2)


def test_a_position_of_exactly_minus_one_has_no_gradient(dcn_v2, device):
    """So it has that of a position just outside."""
    problem = convolution_problem(device, torch.float64, heads=4, **WINDOW)
    offset = problem.tensors["offset"].round_()
    tensors = [problem.tensors[key] for key in ("input", "weight", "bias", "offset", "mask")]
    got = dcn_v2.dcn_v2_backward(*tensors, problem.grad_output, *HEIGHT_FIRST, 4)[1]
    inside, outside = (problem.exact({"offset": offset + shift})["offset"] for shift in (0, -1e-9))
    assert ((outside == 0) & (inside != 0)).any()
    is_off_the_map = (outside == 0).unflatten(1, (-1, 2)).all(2).repeat_interleave(2, 1)
    assert_close(got, inside.where(~is_off_the_map, 0))


def test_dcn_v2_under_autocast_keeps_the_inputs_dtype(dcn_v2, device):
    problem = convolution_problem(device, **WINDOW)
    input, *others = (problem.tensors[key] for key in ("input", "weight", "bias", "offset", "mask"))
    for given in (input, input.bfloat16()):
        with torch.autocast(device, torch.bfloat16):
            output = dcn_v2.dcn_v2_forward(given, *others, *HEIGHT_FIRST, 1)
        gradients = dcn_v2.dcn_v2_backward(given, *others, output, *HEIGHT_FIRST, 1)
        assert output.dtype == gradients[0].dtype == given.dtype


def test_another_files_ext_is_its_own(tmp_path):
    with hook(write(tmp_path, {"other.py": "import _ext"})) as load:
        with pytest.raises(ModuleNotFoundError, match="_ext"):
            load("other")
        for package in ("groundingdino", "basicsr"):
            with pytest.raises(ModuleNotFoundError, match=package):
                load(package)
