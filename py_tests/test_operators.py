"""What every operator must do, checked on each row of operator_table.py."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from torch.testing import assert_close

import encoding_ops
from flows import pixel_grid
from operator_table import SAMPLES
from support import (
    DTYPES,
    assert_rounded_from,
    deterministic_algorithms,
    each_dtype,
    each_layout,
    in_layout,
    incoming_gradient,
    needs_torchscript,
    peak_bytes,
    saved_and_loaded,
)

ONE_OF_EACH = {s.name: s for s in SAMPLES if s.name == s.public_name}.values()


def as_parameters(samples):
    return [pytest.param(sample, id=str(sample)) for sample in samples]


@pytest.fixture(params=as_parameters(SAMPLES))
def sample(request):
    return request.param


@pytest.fixture
def repeatable(sample):
    with deterministic_algorithms(sample.scatters):
        yield


@pytest.fixture
def compilable(sample):
    """Older compilers accept a size that depends on values only on request."""
    settings = {"capture_dynamic_output_shape_ops": True} if sample.data_dependent else {}
    with torch._dynamo.config.patch(settings):
        yield


def only(condition):
    return pytest.mark.parametrize("sample", as_parameters(filter(condition, SAMPLES)))


each_differentiable = only(lambda sample: sample.differentiable)
each_of_fixed_size = only(lambda sample: not sample.data_dependent)


def floating(tensors):
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def widened(tensor):
    return tensor.double().clone() if tensor.is_floating_point() else tensor.clone()


def copies(tensors, change=torch.clone):
    return {name: change(t.detach()).requires_grad_(t.requires_grad) for name, t in tensors.items()}


def step(function, tensors):
    """The outputs, the gradients, and the arguments as the call left them."""
    outputs = function(**tensors)
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    incoming = [incoming_gradient(output) for output in floating(outputs)]
    gradients = torch.autograd.grad(floating(outputs), leaves, incoming) if leaves else ()
    return [tensor.detach() for tensor in (*outputs, *gradients, *tensors.values())]


def assert_like_eager(sample, function, tensors):
    assert_close(step(function, copies(tensors)), step(sample.bind(sample.op), copies(tensors)))


def bind_function(sample, function):
    """For one of encoding_ops.functional, whose arguments may differ from the operator's."""
    return sample.bind(lambda **arguments: function(**sample.function_arguments(**arguments)))


class Model(torch.nn.Module):
    def __init__(self, sample, names, function=None):
        super().__init__()
        self.call = bind_function(sample, function) if function else sample.bind(sample.op)
        self.names = list(names)

    def forward(self, *tensors):
        return self.call(**dict(zip(self.names, tensors, strict=True)))


def by_position(model):
    return lambda **tensors: model(*tensors.values())


@contextmanager
def unless_refused(pattern):
    """Lets only an error that matches end the block."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(pattern, str(error)):
            raise


def assert_like_reference(sample, outputs, expected, dtype=torch.float32):
    for got, exact in zip(outputs, expected, strict=True):
        if not exact.is_floating_point():
            assert_close(got, exact)
            continue
        allowance = 0
        if dtype.itemsize == 2 and (sample.has_products or sample.convolves):
            of_operands = torch.finfo(dtype).eps / 2 if sample.convolves else 2**-16
            allowance = of_operands * exact.abs().max().item()
        assert_rounded_from(got, exact, allowance=allowance)


@each_dtype
def test_output_matches_reference(sample, device, dtype):
    tensors = sample.make(device, dtype)
    expected = sample.bind(sample.reference)(**copies(tensors, widened))
    assert_like_reference(sample, sample.bind(sample.op)(**tensors), expected, dtype)


@each_differentiable
def test_gradcheck(sample, device, repeatable):
    tensors = sample.make(device, torch.float64, side=3)
    assert torch.autograd.gradcheck(Model(sample, tensors), tuple(tensors.values()))


@each_layout
def test_opcheck(sample, device, layout):
    tensors = copies(sample.make(device), lambda t: in_layout(t, layout) if t.dim() == 4 else t)
    if sample.overwrites:  # opcheck passes leaves
        tensors[sample.overwrites].requires_grad_(False)
    results = torch.library.opcheck(sample.op, (), sample.arguments(tensors))
    assert set(results.values()) == {"SUCCESS"}


STRIDINGS = {
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "channel_slice": lambda t: torch.cat([t, t], 1)[:, t.shape[1] :] if t.dim() > 1 else t.clone(),
    "transposed": lambda t: (
        t.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)
    ),
    "channels_last": lambda t: in_layout(t, "channels_last") if t.dim() > 1 else t.clone(),
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides_do_not_matter(sample, device, striding):
    tensors = sample.make(device)
    call = sample.bind(sample.op)
    assert_close(step(call, copies(tensors, STRIDINGS[striding])), step(call, tensors))


def test_lazily_negated_tensors(sample, device, repeatable):
    def negated(tensor):
        return torch._neg_view(-tensor)

    tensors = sample.make(device)
    results = []
    for given in (copies(tensors), copies(tensors, negated)):
        outputs = sample.bind(sample.op)(**given)
        if sample.differentiable:
            leaves = [given[name] for name in sample.differentiable]
            outputs += torch.autograd.grad(outputs[0], leaves, negated(outputs[0].detach()))
        results.append((outputs, given))
    assert_close(*results, rtol=0, atol=0)


@only(lambda sample: sample.overwrites)
def test_lazily_negated_tensor_is_overwritten(sample, device):
    tensors = {name: tensor.detach() for name, tensor in sample.make(device).items()}
    (expected,) = sample.bind(sample.op)(**copies(tensors))
    given = tensors[sample.overwrites] = torch._neg_view(-tensors[sample.overwrites])
    assert sample.op(**sample.arguments(tensors)) is given
    assert_close(given, expected)


@each_differentiable
def test_incoming_gradient_may_be_expanded_and_is_not_written(sample, device):
    tensors = sample.make(device)
    leaves = [tensors[name] for name in sample.differentiable]
    outputs = floating(sample.bind(sample.op)(**tensors))
    dense = [torch.ones_like(output) for output in outputs]
    expected = torch.autograd.grad(outputs, leaves, dense, retain_graph=True)
    assert all((gradient == 1).all() for gradient in dense)
    assert_close(torch.autograd.grad(sum(y.sum() for y in outputs), leaves), expected)


@each_differentiable
def test_each_gradient_alone(sample, device):
    tensors = sample.make(device)
    outputs = floating(sample.bind(sample.op)(**tensors))
    incoming = [incoming_gradient(output) for output in outputs]
    leaves = [tensors[name] for name in sample.differentiable]
    together = torch.autograd.grad(outputs, leaves, incoming, retain_graph=True)
    for leaf, expected in zip(leaves, together, strict=True):
        assert_close(torch.autograd.grad(outputs, leaf, incoming, retain_graph=True)[0], expected)


@only(lambda sample: not sample.differentiable)
def test_results_without_a_derivative_never_require_grad(sample, device):
    tensors = sample.make(device)
    for tensor in floating(tensors.values()):
        tensor.requires_grad_()
    assert not any(output.requires_grad for output in sample.bind(sample.op)(**tensors))


def assert_gives_zeros_and_changes_nothing(sample, tensors):
    before = copies(tensors)
    results = step(sample.bind(sample.op), tensors)
    assert not any(result.any() for result in results[: -len(tensors)])
    assert_close(tensors, before, rtol=0, atol=0)


def test_no_images(sample, device):
    assert_gives_zeros_and_changes_nothing(sample, sample.make(device, batch=0))


@only(lambda sample: not sample.needs_pixels)
def test_no_pixels(sample, device):
    assert_gives_zeros_and_changes_nothing(sample, sample.make(device, side=0))


@only(lambda sample: sample.differentiable and not sample.linear)
def test_overwriting_a_saved_tensor_raises(sample, device):
    tensors = sample.make(device)
    outputs = sample.bind(sample.op)(**tensors)
    saved = outputs[0] if sample.overwrites else tensors[sample.saves or sample.differentiable[0]]
    with torch.no_grad():
        saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()


@each_differentiable
def test_overwriting_any_tensor_raises_or_leaves_the_gradients_alone(sample, device):
    tensors, call = sample.make(device), sample.bind(sample.op)

    def gradients(overwritten=None):
        arguments = copies(tensors)
        outputs = call(**arguments)
        if overwritten is not None:
            [*arguments.values(), *outputs][overwritten].detach().add_(1)
        leaves = [arguments[name] for name in sample.differentiable]
        incoming = [incoming_gradient(output) for output in floating(outputs)]
        return torch.autograd.grad(floating(outputs), leaves, incoming)

    expected = gradients()
    for position in range(len(tensors) + len(call(**copies(tensors)))):
        with unless_refused("modified by an inplace operation"):
            assert_close(gradients(position), expected)


@only(lambda sample: len(sample.make("cpu")) > 1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_tensor_of_another_dtype_is_refused_or_read_as_it_is(sample, device, dtype):
    tensors = sample.make(device, dtype)
    names = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    for name, other in product(names, DTYPES):
        mixed = copies(tensors | {name: tensors[name].to(other)})
        expected = sample.bind(sample.reference)(**copies(mixed, widened))
        with unless_refused(f"^{sample.public_name}: expected "):
            got = sample.bind(sample.op)(**mixed)
            # A result in float64 may come from float32 arithmetic.
            got = [t.float() if t.dtype == torch.float64 else t for t in got]
            assert_like_reference(sample, got, expected, other if other.itemsize == 2 else dtype)


def test_one_size_too_small_is_refused_or_computed(sample, device):
    tensors = sample.make(device)
    for name, tensor in tensors.items():
        for dim in range(tensor.dim()):
            cut = copies(tensors | {name: tensor.narrow(dim, 0, tensor.shape[dim] - 1)})
            wide = copies(cut, widened)
            with unless_refused(f"^{sample.public_name}: expected "):
                got = sample.bind(sample.op)(**cut)
                assert_like_reference(sample, got, sample.bind(sample.reference)(**wide))


def test_integers_for_floats_and_floats_for_integers_are_refused_by_name(sample, device):
    for name in sample.make(device):
        tensors = sample.make(device)
        wrong = "int32" if tensors[name].is_floating_point() else "float32"
        tensors[name] = tensors[name].detach().to(getattr(torch, wrong))
        message = f"{sample.public_name}: expected {re.escape(name)} to be .*{wrong}"
        with pytest.raises(RuntimeError, match=message):
            sample.bind(sample.op)(**tensors)


@pytest.mark.cuda
@only(lambda sample: len(sample.make("cpu")) > 1)
def test_mixed_devices_are_refused(sample):
    for name in sample.make("cpu").keys() - {next(iter(sample.varying))}:
        tensors = sample.make("cuda")
        tensors[name] = tensors[name].cpu()
        message = f"{sample.public_name}: expected {re.escape(name)} to be on device"
        with pytest.raises(RuntimeError, match=message):
            sample.bind(sample.op)(**tensors)


@each_of_fixed_size
def test_meta_tensors(sample):
    real, meta = (step(sample.bind(sample.op), sample.make(device)) for device in ("cpu", "meta"))
    assert [(t.shape, t.dtype) for t in meta] == [(t.shape, t.dtype) for t in real]


@only(lambda sample: not sample.has_products and not sample.convolves)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(sample, device, dtype):
    call = torch.autocast(device, torch.bfloat16)(sample.bind(sample.op))
    assert_like_eager(sample, call, sample.make(device, dtype))


@only(lambda sample: sample.has_products or sample.convolves)
def test_compiles_under_autocast(sample, device):
    call, tensors = sample.bind(sample.op), sample.make(device, torch.bfloat16)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    autocast = torch.autocast(device, torch.bfloat16)
    assert_close(step(autocast(compiled), copies(tensors)), step(autocast(call), copies(tensors)))


def test_results_repeat_bit_for_bit(sample, device, unwritten_memory_is_nan):
    tensors = sample.make(device, batch=8, side=150)
    first, *others = (step(sample.bind(sample.op), copies(tensors)) for _ in range(20))
    assert_close(others, [first] * len(others), rtol=0, atol=0)


@only(lambda sample: "flow" in sample.varying)
def test_all_pixels_to_one_repeats_bit_for_bit(sample, device):
    tensors = sample.make(device, side=90)
    # A filter leaves a pixel alone whose flow is over half the frame.
    tensors["flow"].detach().copy_(44.25 - pixel_grid(2, 90, 90, device))
    with deterministic_algorithms():
        first, *others = (step(sample.bind(sample.op), copies(tensors)) for _ in range(20))
    assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_repeatable_results_need_memory_of_the_order_of_the_tensors(sample, device):
    tensors, call = sample.make(device, batch=8, side=150), sample.bind(sample.op)
    held = sum(tensor.nbytes for tensor in step(call, tensors))
    with deterministic_algorithms():
        peak = peak_bytes(lambda: step(call, tensors), device)
    assert peak <= 4 * held + 2**22  # some scratch memory does not depend on the sizes


@only(lambda sample: sample.name == sample.public_name)
@needs_torchscript
def test_scripted_function(sample, device):
    scripted = torch.jit.script(getattr(encoding_ops.functional, sample.name))
    function = bind_function(sample, scripted)

    def eager(**tensors):
        return sample.bind(sample.op)(**tensors)[: sample.function_outputs]

    for _ in range(3):  # the executor optimises after profiling
        tensors = sample.make(device)
        assert_close(step(function, copies(tensors)), step(eager, copies(tensors)))


@only(lambda sample: not sample.size_options)  # test_whole_model.py traces rectify's function
@needs_torchscript
def test_trace_does_not_freeze_sizes(sample, device):
    tensors = sample.make(device)
    traced = torch.jit.trace(Model(sample, tensors), tuple(tensors.values()), check_trace=False)
    traced = by_position(saved_and_loaded(traced))
    assert_like_eager(sample, traced, sample.make(device, batch=3, side=7))


def test_export_does_not_freeze_sizes(sample, device):
    tensors = copies(sample.make(device))
    shapes = tuple(
        dict.fromkeys(sample.varying.get(name, ()), torch.export.Dim.DYNAMIC) for name in tensors
    )
    arguments = tuple(tensor.detach() for tensor in tensors.values())
    program = torch.export.export(Model(sample, tensors), arguments, dynamic_shapes=(shapes,))
    other = sample.make(device, batch=3, side=7)
    assert_like_eager(sample, by_position(program.module()), other)
    with torch.no_grad():
        ours, eager = copies(other), copies(other)
        got = program.run_decompositions().module()(*ours.values())
        assert_close((got, ours), (sample.bind(sample.op)(**eager), eager))


@needs_torchscript
@pytest.mark.parametrize("sample", as_parameters(ONE_OF_EACH))
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_onnx_export_by_trace_names_the_operator_that_it_lacks(sample, tmp_path):
    """An exporter that did not see the operator would write its result as a constant."""
    tensors = {name: tensor.detach() for name, tensor in sample.make("cpu").items()}
    model = Model(sample, tensors, getattr(encoding_ops.functional, sample.name)).eval()
    # A trace names the operator that is not in place.
    with pytest.raises(RuntimeError, match=f"encoding::{sample.name.rstrip('_')}"):
        torch.onnx.export(model, tuple(tensors.values()), tmp_path / "model.onnx", dynamo=False)


def test_compiles_once_for_all_sizes(sample, device, compilable):
    compiled = torch.compile(sample.bind(sample.op), fullgraph=True, dynamic=True)
    # The compiler ties equal sizes together, and a flow always has 2 channels.
    assert_like_eager(sample, compiled, sample.make(device, batch=6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(sample, compiled, sample.make(device, batch=3, side=7))


def test_compiles_in_inference_mode(sample, device, compilable):
    call = sample.bind(sample.op)
    with torch.inference_mode():
        eager = sample.make(device)
        ours = copies(eager)
        assert_close((torch.compile(call, fullgraph=True)(**ours), ours), (call(**eager), eager))


def test_threads_share_nothing(sample, device, repeatable):
    inputs = [sample.make(device, batch=2 + i, side=20 * (i + 1)) for i in range(8)]
    call = torch.inference_mode()(lambda tensors: sample.bind(sample.op)(**copies(tensors)))
    expected = [call(tensors) for tensors in inputs]

    def repeat(tensors):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            results = [call(tensors) for _ in range(20)]
            return [[output.cpu() for output in outputs] for outputs in results]

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        for results, wanted in zip(pool.map(repeat, inputs), expected, strict=True):
            assert_close(results, [wanted] * len(results), rtol=0, atol=0, check_device=False)


@pytest.mark.cuda
def test_uses_the_current_stream_and_never_waits(sample, repeatable):
    call = sample.bind(sample.op)
    tensors = sample.make("cuda", side=150)
    expected = step(call, copies(tensors))
    late = copies(tensors, torch.zeros_like)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("default" if sample.data_dependent else "error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for name, tensor in tensors.items():
                late[name].detach().copy_(tensor.detach())
            got = step(call, late)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.cuda
@each_of_fixed_size
@pytest.mark.parametrize("side", [5, 150])
def test_cuda_graph(sample, side, repeatable):
    call = sample.bind(sample.op)
    static, fresh = sample.make("cuda", side=side), sample.make("cuda", side=side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(call, static)
    for name, tensor in fresh.items():
        static[name].detach().copy_(tensor.detach())
    graph.replay()
    assert_close(got, step(call, fresh), rtol=0, atol=0)
