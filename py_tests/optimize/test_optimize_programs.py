"""Any forward keeps its meaning, however it reuses, mutates and branches."""

import copy
import itertools
import linecache
import random
from collections import Counter
from textwrap import dedent, indent

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from transformers.activations import GELUActivation

from comparing import assert_same_step, compare, operators_run_by, with_random_norms
from encoding_ops import optimize

_numbers = itertools.count()


class Children(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.conv2 = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
        self.bn, self.bn2, self.frozen = nn.BatchNorm2d(2), nn.BatchNorm2d(2), FrozenBatchNorm2d(2)
        self.relu, self.relu_, self.silu = nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU()
        self.leaky_, self.tanh = nn.LeakyReLU(0.3, inplace=True), nn.Tanh()
        self.same, self.drop = nn.Identity(), nn.Dropout(0.5)
        self.branch = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
        self.layers = nn.ModuleList([nn.BatchNorm2d(2), nn.ReLU(), nn.BatchNorm2d(2)])
        self.bound = self.helper

    def helper(self, x):
        return self.bn.forward(x * 2)  # torch's own kernel

    @property
    def mean(self):
        return self.bn.running_mean[0]


def block_with(body):
    source = f"class Block(Children):\n def forward(self, x):\n{indent(dedent(body), '  ')}\n"
    file = f"<block {next(_numbers)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"Children": Children, "F": F, "torch": torch, "__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return with_random_norms(namespace["Block"]()).double()


def batch():
    return torch.randn(3, 2, 2, 2, dtype=torch.float64)


FUSED, ALONE = "norm + residual + relu", "norm"
PROGRAMS = {
    "nested": ("return self.relu(self.bn(x))", "norm + relu"),
    "function": ("return F.leaky_relu(self.bn(x), negative_slope=0.2)", "norm + leaky_relu"),
    "residual first": ("return F.relu(x + self.bn(x), inplace=True)", FUSED),
    "past another layer": (
        "y = self.bn(self.conv(x))\nx = self.branch(x)\ny += x\nreturn self.relu_(y)",
        FUSED,
    ),
    "branching on data": (
        "y = self.bn(x)\nif x.shape[0] > 1:\n y = y + x\nreturn self.relu(y)",
        FUSED,
    ),
    "into a child": ("return self.head(self.same(self.bn(x)))", "norm + relu"),
    "used twice": ("y = self.bn(x)\nreturn self.relu(y) + y", ALONE),
    "used again after an in-place activation": ("y = self.bn(x)\nself.relu_(y)\nreturn y", ALONE),
    "never used": ("y = self.bn(x)\nreturn x", ALONE),
    "used on one path": ("y = self.bn(x)\nif self.training:\n return x\nreturn F.relu(y)", ALONE),
    "its input changes": (
        "x = x * 1\ny = self.bn(x)\nz = self.relu_(x)\nreturn F.relu(y + z)",
        ALONE,
    ),
    "called twice": ("a = self.bn(self.conv(x))\nb = self.helper(x)\nreturn F.relu(a + b)", ALONE),
    "aliased sum": ("z = x * 1\ny = z\ny += self.bn(x)\nreturn self.relu(y), z", ALONE),
    "out of a context": ("with torch.no_grad():\n y = self.bn(x)\nreturn self.relu(y)", ALONE),
    "into a context": ("y = self.bn(x)\nwith torch.no_grad():\n return self.relu(y)", ALONE),
    "captured": ("y = self.bn(x)\nf = lambda: y\nreturn self.relu(y), f()", ALONE),
    "broadcast": ("return F.relu(self.bn(x) + x[:1])", ALONE),
    "another layout": ("return F.relu(self.bn(x) + x.transpose(2, 3))", ALONE),
    "unknown activation": ("return self.tanh(self.bn(x))", "norm, then Tanh"),
    "approximation": ("return F.gelu(self.bn(x), approximate='tanh')", "norm, then gelu"),
    "read by a loop's head": (
        "for part in x.chunk(3):\n x = self.bn(part * 2)\nreturn self.relu(x)",
        ALONE,
    ),
    "in a loop": (
        "for _ in range(len(x)):\n x = self.bn(self.conv(x))\nreturn self.relu(x)",
        "norm + relu",
    ),
    "from a loop into a context": (
        "for _ in range(len(x)):\n x = self.bn(x)\nwith torch.no_grad():\n return self.relu(x)",
        ALONE,
    ),
    "past a bound method": (
        "y = self.bn(self.conv(x))\nz = self.bound(x)\nreturn F.relu(y + z)",
        ALONE,
    ),
    "past a property": ("y = self.bn(x)\nz = x - self.mean\nreturn F.relu(y + z)", ALONE),
    "reads statistics": (
        "y = self.bn(x)\nz = x - self.bn.running_mean[0]\nreturn F.relu(y + z)",
        "left: Block.forward reads running statistics",
    ),
    "asks for its class": (
        "super(type(self), self).train()\nreturn self.bn(x)",
        "left: Block asks for the super() of its instance's class",
    ),
    "reads its variables": (
        "y = self.bn(x)\nreturn self.relu(locals()['y'])",
        "left: Block.forward is a generator, or reads its variables by name",
    ),
}


@pytest.mark.parametrize(("body", "outcome"), PROGRAMS.values(), ids=PROGRAMS)
def test_what_is_fused_and_what_is_left(body, outcome):
    with torch.no_grad():
        assert compare(block_with(body), batch())["bn"] == outcome


ACTIVATIONS = {
    "relu6": [nn.ReLU6(inplace=True), nn.Hardtanh(0, 6), F.relu6],
    "hardswish": [nn.Hardswish(), F.hardswish],
    "gelu": [nn.GELU(), timm.layers.GELU(), GELUActivation(), F.gelu],
    None: [nn.Hardtanh(0, 5), nn.GELU("tanh"), GELUActivation(use_gelu_python=True)],
}


@pytest.mark.parametrize(
    ("name", "activation"), [(name, each) for name in ACTIVATIONS for each in ACTIVATIONS[name]]
)
def test_an_activation_is_fused_only_with_the_settings_that_make_it_ours(name, activation):
    block = block_with("return self.activation(self.bn(x))")
    block.activation = activation
    block.bn.weight.data *= 5  # to reach every piece of the function
    outcome = compare(block, batch())["bn"]
    assert outcome == f"norm + {name}" if name else outcome.startswith("norm, then")


class KeepingConv(nn.Conv2d):
    def _conv_forward(self, *arguments):
        self.kept = super()._conv_forward(*arguments)
        return self.kept


class KeepingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is F.conv2d:
            self.kept = result
        return result


@torch.no_grad()
def test_inference_overwrites_only_what_nothing_else_can_see():
    block, x = optimize(block_with("return self.relu(self.bn(self.conv(x)))").eval()), batch()
    assert "encoding::_syncbn_overwrite" in operators_run_by(lambda: block(x))
    with KeepingMode() as mode:
        block(x)
    assert torch.equal(mode.kept, block.conv(x))
    block.conv = KeepingConv(2, 2, 1).double()
    block(x)
    assert torch.equal(block.conv.kept, block.conv(x))


class Writer:
    """Random programs over three variables, which lean towards what can be fused."""

    def __init__(self, seed):
        self.random, self.latest = random.Random(seed), "x"

    def pick(self, *options):
        return self.random.choice(options)

    def variable(self):
        return self.pick("x", "y", "z", self.latest, self.latest)

    def expression(self, depth=0):
        if depth > self.pick(0, 1, 2):
            return self.variable()
        inner = self.expression(depth + 1)
        layers = (
            "conv conv2 bn bn bn2 frozen relu relu_ silu leaky_ tanh same drop branch head helper"
        )
        return self.pick(
            *(f"self.{name}({inner})" for name in layers.split()),
            *[f"self.{self.pick('bn', 'bn2', 'frozen')}(self.conv({inner}))"] * 5,
            *[f"({inner} + {self.expression(depth + 1)})"] * 4,
            f"F.relu({inner}, inplace={self.pick(True, False)})",
            f"({inner} if self.training else {self.variable()})",
            f"{inner}.mul_(0.5)",
        )

    def statement(self, depth):
        kind = self.random.random()
        if kind < 0.75 or depth > 1:
            value = self.expression()
            target = self.latest = self.variable()
            simple = [f"{target} = {value}"] * 8 + [f"{target} += {value}"] * 3
            return self.pick(*simple, f"{target} *= 0.5", value, f"self.kept = {target}")
        body = indent(self.block(self.pick(1, 2), depth + 1), " ")
        target = self.variable()
        return self.pick(
            f"if {self.pick('self.training', 'not self.training', 'x.sum() > 0')}:\n{body}",
            f"if self.training:\n{body}\nelse:\n {self.statement(2)}",
            f"if z.mean() > 0:\n return {self.expression()}",
            f"for _ in range({self.pick(0, 2, f'len({target})')}):\n{body}",
            f"for _ in (1, 2):\n{body}\n if y.mean() > 0:\n  {self.pick('break', 'continue')}",
            f"for layer in self.layers:\n {target} = layer({self.variable()})",
            f"with torch.no_grad():\n{body}",
            f"try:\n{body}\nfinally:\n pass",
        )

    def block(self, length, depth=0):
        return "\n".join(self.statement(depth) for _ in range(length))

    def program(self):
        body = self.block(self.pick(2, 4, 6))
        result = f"{self.expression()}, {self.pick('x', 'y', 'z', 'None', 'None')}"
        return f"y = x * 2\nz = x.flip(0)\n{body}\nreturn {self.pick(result, self.expression())}"


def test_random_programs(request):
    outcomes = Counter()
    for seed in range(3000 if request.config.getoption("thorough") else 300):
        body = Writer(seed).program()
        torch.manual_seed(seed)
        model, x = block_with(body).train(seed % 4 > 0), batch()
        for has_gradients in (False, True):
            with torch.set_grad_enabled(has_gradients):
                vars(model).pop("kept", None)
                optimized, trial = optimize(copy.deepcopy(model)), copy.deepcopy(model)
                try:
                    assert_same_step(trial, copy.deepcopy(model), x)
                except RuntimeError:
                    continue  # it overwrites what its own backward needs
                try:
                    outcomes.update(assert_same_step(optimized, model, x).values())
                    kept = [getattr(module, "kept", None) for module in (optimized, model)]
                    torch.testing.assert_close(*kept)
                except Exception as error:
                    raise AssertionError(f"seed {seed}:\n{body}") from error
    assert min(outcomes[fusion] for fusion in ("norm + relu", "norm + residual", FUSED)) >= 5
