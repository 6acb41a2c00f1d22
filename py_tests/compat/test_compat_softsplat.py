"""The CuPy module ``softsplat``."""

import pytest
import torch
from torch.testing import assert_close

import interpolation_references as references
from legacy import assert_same_function, hook, randn
from repositories import write

NEWER = "import cupy\ndef softsplat(tenIn, tenFlow, tenMetric, strMode): ..."
OLDER = "import cupy\ndef FunctionSoftsplat(tenInput, tenFlow, tenMetric, strType): return {}"
DIVISORS = {
    "": lambda totals: totals + 1e-7,
    "-addeps": lambda totals: totals + 1e-7,
    "-zeroeps": lambda totals: totals.where(totals != 0, 1),
    "-clipeps": lambda totals: totals.clamp(min=1e-7),
}


def inputs(mode, device):
    """The weights are near the epsilon, and the flow leaves holes."""
    tensors = [randn(2, 3, 5, 6, device=device), 3 * randn(2, 2, 5, 6, device=device)]
    logarithm = randn(2, 1, 5, 6, device=device) - 15
    return tensors + {"linear": [logarithm.exp()], "soft": [logarithm]}.get(mode, [])


def reference(mode, guard):
    def splat(input, flow, metric=None):
        if mode == "sum":
            return references.softsplat(input, flow)
        weights = references.importance(flow, metric, mode)
        totals = references.softsplat(weights, flow)
        return references.softsplat(input * weights, flow) / DIVISORS[guard](totals)

    return splat


@pytest.mark.parametrize("guard", DIVISORS)
@pytest.mark.parametrize("mode", ["sum", "avg", "linear", "soft"])
def test_the_newer_interface(old, device, mode, guard):
    def ours(input, flow, metric=None):
        splat = old("softsplat").softsplat
        return splat(tenIn=input, tenFlow=flow, tenMetric=metric, strMode=mode + guard)

    assert_same_function(ours, reference(mode, guard), *inputs(mode, device))


@pytest.mark.parametrize(("constant", "guard"), [("0.0000001", "-addeps"), ("1.0", "-zeroeps")])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("summation", "sum"), ("average", "avg"), ("linear", "linear"), ("softmax", "soft")],
)
def test_an_older_copy_tells_its_epsilon(tmp_path, device, kind, mode, constant, guard):
    with hook(write(tmp_path, {"nets/softsplat.py": OLDER.format(constant)})) as old:
        module = old("nets.softsplat")
    unused = randn(2, 1, 5, 6, device=device)
    for ours in (
        lambda input, flow, metric=unused: module.FunctionSoftsplat(input, flow, metric, kind),
        lambda input, flow, metric=None: module.ModuleSoftsplat(kind)(input, flow, metric),
    ):
        assert_same_function(ours, reference(mode, guard), *inputs(mode, device))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("softsplat.py", "softsplat"),
        ("softsplat/__init__.py", "softsplat"),
        ("softsplat/softsplat.py", "softsplat.softsplat"),
        ("nets/warps/softsplat.py", "nets.warps.softsplat"),
    ],
)
def test_a_copy_is_replaced_wherever_it_lies(tmp_path, file, name):
    with hook(write(tmp_path, {file: NEWER})) as old:
        assert_same_function(
            old(name).softsplat_func.apply, references.softsplat, *inputs("sum", "cpu")
        )


@pytest.mark.parametrize("file", ["softsplat.py", "nets/softsplat.py"])
def test_a_port_without_cupy_is_left_alone(tmp_path, file):
    with hook(write(tmp_path, {file: "def softsplat(): return 'own'"})) as old:
        assert old(file.removesuffix(".py").replace("/", ".")).softsplat() == "own"


@pytest.mark.parametrize("guard", DIVISORS)
def test_half_precision_and_layout(old, device, guard):
    splat = old("softsplat").softsplat
    input, flow, metric = (tensor.half() for tensor in inputs("soft", device))
    input = input.contiguous(memory_format=torch.channels_last)
    expected = reference("soft", guard)(input.double(), flow.double(), metric.double())
    output = splat(input, flow, metric, f"soft{guard}")
    assert output.is_contiguous()
    assert_close(output, expected.half(), atol=1e-3, rtol=1e-3)
    with torch.autocast(device):
        output = splat(input, flow, metric, f"soft{guard}")
    assert_close(output, expected.float(), atol=1e-4, rtol=1e-4)


def test_bad_arguments(old):
    module, (input, flow, metric) = old("softsplat"), inputs("soft", "cpu")
    for mode in ("softmax", "soft-eps"):
        with pytest.raises(ValueError, match=f"expected strMode .* got '{mode}'"):
            module.softsplat(input, flow, metric, mode)
    with pytest.raises(ValueError, match=r"expected strType .* got 'soft'"):
        module.FunctionSoftsplat(input, flow, metric, "soft")
    with pytest.raises(ValueError, match="expected tenMetric to be a tensor"):
        module.softsplat(input, flow, None, "soft")
    with pytest.raises(ValueError, match="expected tenMetric to be None"):
        module.softsplat(input, flow, metric, "avg")
    with pytest.raises(RuntimeError, match=r"tenMetric to be of shape \[2, 1, 5, 6\]"):
        module.softsplat(input, flow, input, "soft")
