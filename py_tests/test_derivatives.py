"""Higher derivatives, forward mode and torch.func, checked on each row of operator_table.py.

Finite differences check the first three orders. Plain autograd then checks torch.func.
"""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from operator_table import SAMPLES
from support import deterministic_algorithms, incoming_gradient

DIFFERENTIABLE = [sample for sample in SAMPLES if sample.differentiable]
# The in-place batch norm has lost its input by the time that a second derivative needs it.
REFUSING = [sample for sample in DIFFERENTIABLE if sample.overwrites and not sample.linear]
each_sample = pytest.mark.parametrize(
    "sample", [sample for sample in DIFFERENTIABLE if sample not in REFUSING], ids=str
)


@pytest.fixture(autouse=True)
def _repeatable_and_without_loops():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    with deterministic_algorithms():
        yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


class Problem:
    """A row as a function of its differentiable tensors, and a loss that is not linear in it."""

    def __init__(self, sample, device, dtype=torch.float64, batch=2, side=3):
        self.sample = sample
        tensors = {k: t.detach() for k, t in sample.make(device, dtype, batch, side).items()}
        self.primals = tuple(tensors.pop(name) for name in sample.differentiable)
        self.constants = tensors
        self.all = tuple(range(len(self.primals)))

    def __call__(self, *primals):
        tensors = dict(zip(self.sample.differentiable, primals, strict=True))
        constants = {name: t if t is None else t.clone() for name, t in self.constants.items()}
        outputs = self.sample.bind(self.sample.op)(**tensors, **constants)
        return tuple(output for output in outputs if output.is_floating_point())

    def loss(self, *primals):
        return sum((output * output + output.sin()).sum() for output in self(*primals))

    def leaves(self):
        return tuple(primal.clone().requires_grad_() for primal in self.primals)

    def directions(self):
        return tuple(torch.randn_like(primal) for primal in self.primals)

    def gradients(self, *leaves):
        return torch.autograd.grad(self.loss(*leaves), leaves, create_graph=True)

    def hessian_times(self, directions):
        leaves = self.leaves()
        slope = dot(self.gradients(*leaves), directions)
        return torch.autograd.grad(slope, leaves, materialize_grads=True)


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "encoding":
            self.names.append(op.name())
        return op(*args, **kwargs or {})


@each_sample
def test_forward_mode(sample, device):
    problem = Problem(sample, device)
    assert gradcheck(problem, problem.leaves(), check_forward_ad=True, check_backward_ad=False)


@each_sample
def test_second_derivatives(sample, device):
    problem = Problem(sample, device)
    assert gradgradcheck(problem, problem.leaves(), check_fwd_over_rev=True, fast_mode=True)


@each_sample
def test_second_derivatives_of_one_argument(sample, device):
    problem = Problem(sample, device)
    for index, leaf in enumerate(problem.leaves()):

        def of_one(tensor, index=index):
            return problem(*problem.primals[:index], tensor, *problem.primals[index + 1 :])

        assert gradgradcheck(of_one, leaf, check_fwd_over_rev=True, fast_mode=True)


@each_sample
def test_third_derivatives(sample, device):
    problem = Problem(sample, device)
    assert gradgradcheck(problem.gradients, problem.leaves(), fast_mode=True)


@each_sample
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_narrow_dtypes_stay_near_float64(sample, device, dtype):
    narrow, exact = Problem(sample, device, dtype), Problem(sample, device)
    exact.primals = tuple(primal.double() for primal in narrow.primals)
    exact.constants = {
        name: t.double() if t.is_floating_point() else t for name, t in narrow.constants.items()
    }
    directions = narrow.directions()

    def results(problem, directions):
        _, tangents = func.jvp(problem, problem.primals, directions)
        return *tangents, *problem.hessian_times(directions)

    got = results(narrow, directions)
    expected = results(exact, tuple(direction.double() for direction in directions))
    assert [t.dtype for t in got] == [t.dtype for t in (*narrow(*narrow.primals), *directions)]
    scale = max(tensor.norm() for tensor in expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours - theirs).norm() < 32 * torch.finfo(dtype).eps * scale


@each_sample
@pytest.mark.parametrize("empty", [{"batch": 0}, {"side": 0}], ids=["no_images", "no_pixels"])
def test_empty_problems_have_derivatives_of_zero(sample, device, empty):
    if sample.needs_pixels and "side" in empty:
        pytest.skip("the operator refuses a map without pixels")
    problem = Problem(sample, device, **empty)
    _, tangents = func.jvp(problem, problem.primals, problem.directions())
    assert not any(t.any() for t in (*tangents, *problem.hessian_times(problem.directions())))


@each_sample
def test_func_grad_runs_the_same_kernels_as_autograd(sample, device):
    problem = Problem(sample, device)
    leaves = problem.leaves()
    with OurCalls() as plain:
        expected = torch.autograd.grad(problem.loss(*leaves), leaves)
    with OurCalls() as transformed:
        got = func.grad(problem.loss, problem.all)(*problem.primals)
    assert_close(got, expected)
    assert transformed.names[-1] == plain.names[-1]
    assert len(transformed.names) == len(plain.names)


@each_sample
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd], ids=["jacrev", "jacfwd"])
def test_jacobians(sample, device, transform):
    problem = Problem(sample, device)
    expected = torch.autograd.functional.jacobian(problem, problem.primals)
    assert_close(transform(problem, problem.all)(*problem.primals), expected)


@each_sample
def test_vectorized_autograd(sample, device):
    problem = Problem(sample, device)
    for order in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        expected = order(problem.loss, problem.primals)
        assert_close(order(problem.loss, problem.primals, vectorize=True), expected)


@each_sample
@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd], ids=["jacrev", "jacfwd"])
@pytest.mark.parametrize("inner", [func.grad, func.jacrev, func.jacfwd], ids=["grad", "rev", "fwd"])
def test_nested_transforms(sample, device, outer, inner):
    problem = Problem(sample, device)
    first, second = problem.directions(), problem.directions()

    def on_plane(steps):
        moves = zip(problem.primals, first, second, strict=True)
        return problem.loss(*(x + steps[0] * u + steps[1] * v for x, u, v in moves))

    products = [problem.hessian_times(direction) for direction in (first, second)]
    expected = torch.stack([torch.stack([dot(p, first), dot(p, second)]) for p in products])
    assert_close(outer(inner(on_plane))(expected.new_zeros(2)), expected)


@each_sample
def test_autograd_through_func_grad(sample, device):
    """As in meta-learning. The inner level follows only the first argument."""
    problem = Problem(sample, device)
    leaves, directions = problem.leaves(), problem.directions()
    slope = (func.grad(problem.loss)(*leaves) * directions[0]).sum()
    expected = problem.hessian_times((directions[0], *map(torch.zeros_like, directions[1:])))
    assert_close(torch.autograd.grad(slope, leaves, materialize_grads=True), expected)


@each_sample
def test_tangents_need_no_gradient_mode(sample, device):
    problem = Problem(sample, device)
    directions = problem.directions()
    _, expected = func.jvp(problem, problem.primals, directions)
    with torch.no_grad(), forward_ad.dual_level():
        outputs = problem(*map(forward_ad.make_dual, problem.primals, directions))
        assert_close([forward_ad.unpack_dual(output).tangent for output in outputs], list(expected))


def each_choice_of_batched(sample, device, count=3):
    """Yields the samples' tensors, those for vmap, and its in_dims. vmap's dimension is last."""
    drawn = [sample.make(device, torch.float64, side=3) for _ in range(count)]
    names = list(drawn[0])
    running = {name for name in names if name.startswith("running_")}
    for batched in [
        set(names),
        *({name} | (running if name == "input" else set()) for name in names),
    ]:
        samples = [
            {name: (own if name in batched else drawn[0])[name].detach().clone() for name in names}
            for own in drawn
        ]
        stacked = {
            name: torch.stack([each[name] for each in samples], -1)
            if name in batched
            else t.clone()
            for name, t in samples[0].items()
        }
        yield samples, stacked, {name: -1 if name in batched else None for name in names}


def looped(function, samples):
    return tuple(map(torch.stack, zip(*map(function, samples), strict=True)))


@each_sample
def test_vmap_makes_at_most_one_call(sample, device):
    def function(tensors):
        return sample.bind(sample.op)(**tensors)

    for samples, stacked, in_dims in each_choice_of_batched(sample, device):
        with OurCalls() as calls:
            got = torch.vmap(function, (in_dims,))(stacked)
        assert len(calls.names) <= 1
        assert_close(got, looped(function, samples))
        for name, dim in in_dims.items():  # as the calls left them
            expected = [each[name] for each in samples]
            assert_close(stacked[name], expected[0] if dim is None else torch.stack(expected, dim))


@each_sample
def test_gradients_of_each_sample(sample, device):
    def gradients(tensors):
        def loss(*primals):
            given = tensors | dict(zip(sample.differentiable, primals, strict=True))
            output = sample.bind(sample.op)(**given)[0]
            return (output * output * weights).sum()

        primals = [tensors[name] for name in sample.differentiable]
        return func.grad(loss, tuple(range(len(primals))))(*primals)

    weights = incoming_gradient(sample.bind(sample.op)(**sample.make(device, side=3))[0])
    for samples, stacked, in_dims in each_choice_of_batched(sample, device):
        assert_close(torch.vmap(gradients, (in_dims,))(stacked), looped(gradients, samples))


@each_sample
def test_autograd_through_vmap(sample, device):
    samples, stacked, in_dims = next(each_choice_of_batched(sample, device))

    def gradients(tensors, function):
        leaves = [tensors[name].requires_grad_() for name in sample.differentiable]
        return torch.autograd.grad(function(tensors)[0].square().sum(), leaves)

    def function(tensors):
        return sample.bind(sample.op)(**tensors)

    got = gradients(stacked, torch.vmap(function, (in_dims,)))
    expected = looped(lambda tensors: gradients(tensors, function), samples)
    assert_close([gradient.movedim(-1, 0) for gradient in got], list(expected))


@each_sample
def test_autocast_narrows_no_derivative(sample, device):
    if sample.convolves:
        pytest.skip("autocast narrows a convolution's arguments")
    problem = Problem(sample, device, torch.float32)
    directions = problem.directions()

    def derivatives():
        gradients = func.grad(problem.loss, problem.all)
        both = [torch.stack(pair) for pair in zip(problem.primals, directions, strict=True)]
        mapped = torch.vmap(problem)(*both) if sample.has_products else ()
        by_forward = func.jvp(gradients, problem.primals, directions)
        return mapped, by_forward, problem.hessian_times(directions)

    assert_close(torch.autocast(device, torch.bfloat16)(derivatives)(), derivatives())


def test_errors_under_vmap_give_the_shapes_of_one_sample(device):
    maps = torch.zeros(5, 3, 2, 4, 4, device=device)
    with pytest.raises(RuntimeError, match=r"flow_warp: .* \[3, 2, 4, 4\], got \[1, 2, 4, 4\]"):
        torch.vmap(torch.ops.encoding.flow_warp)(maps, maps[:, :1])
    codewords, scale = torch.zeros(5, 6, 2, device=device), torch.zeros(1, device=device)
    with pytest.raises(RuntimeError, match=r"encode: expected scale to be of shape \[6\]"):
        torch.vmap(torch.ops.encoding.encode, (0, 0, None))(maps, codewords, scale)
    with pytest.raises(RuntimeError, match=r"channelnorm: .* vmap to be at least 1 long"):
        torch.vmap(torch.ops.encoding.channelnorm)(maps[:0])


def test_vmap_keeps_a_void_roi_out_of_the_next_sample(device):
    maps = torch.rand(3, 2, 1, 4, 4, device=device) + 1
    images = torch.tensor([-1, 2, torch.nan, 1.5], device=device)
    rois = torch.cat([images[:, None], torch.tensor([[0, 0, 3, 3]] * 4, device=device)], 1)
    pooled = torch.vmap(lambda map: torch.ops.encoding.roi_align(map, rois, 1.0, 1, 1))(maps)
    assert pooled.flatten(1).bool().tolist() == [[False, False, False, True]] * 3


@each_sample
def test_transforms_compile(sample, device):
    problem = Problem(sample, device)
    if sample.options.get("training", True) and "running_mean" in problem.constants:
        problem.constants = dict.fromkeys(problem.constants)  # vmap could not update them

    def transformed(primals, directions):
        gradients = func.grad(problem.loss, problem.all)
        both = [torch.stack(pair) for pair in zip(primals, primals, strict=True)]
        return torch.vmap(gradients)(*both), func.jvp(gradients, primals, directions)

    arguments = (problem.primals, problem.directions())
    compiled = torch.compile(transformed, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), transformed(*arguments))


@pytest.mark.parametrize("sample", REFUSING, ids=str)
def test_in_place_batch_norm_refuses_by_name(sample, device):
    problem = Problem(sample, device)
    with pytest.raises(NotImplementedError, match=f"{sample.name} has no second derivative"):
        problem.hessian_times(problem.directions())
    for transformed in (
        lambda: func.grad(problem.loss)(*problem.primals),
        lambda: func.jvp(problem, problem.primals, problem.directions()),
        lambda: torch.vmap(problem)(*(primal[None] for primal in problem.primals)),
    ):
        with pytest.raises(RuntimeError, match=sample.name):
            transformed()
