"""One model with every layer and operator, saved by one process and run by another."""

import pytest
import torch
from torch.testing import assert_close

import encoding_ops
from every_operator import (
    EveryOperator,
    exported_for_any_size,
    outputs_and_gradients,
    random_inputs,
)
from operator_table import SAMPLES
from support import needs_torchscript, program_saved_and_loaded, run_python

OTHER_SIZES = [(3, 12, 10, 5), (3, 12, 10, 0)]

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*assigned during export",  # the pyramid's maps
    "ignore::torch.jit.TracerWarning",  # of the layers' size checks
)


def test_holds_every_layer_and_calls_every_operator():
    model = EveryOperator()
    assert {type(layer).__name__ for layer in model.children()} == set(encoding_ops.nn.__all__)
    with torch.autograd.profiler.profile() as profile:
        model(**random_inputs())
    called = {event.name for event in profile.function_events}
    assert {f"encoding::{sample.public_name}" for sample in SAMPLES} <= called


@needs_torchscript
def test_script_and_trace_run_at_other_sizes_in_a_fresh_process_without_a_gpu(tmp_path):
    model, example = EveryOperator(), tuple(random_inputs().values())
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    torch.jit.trace(model, example, strict=False, check_trace=False).save(tmp_path / "traced.pt")
    torch.save([random_inputs(*sizes) for sizes in OTHER_SIZES], tmp_path / "inputs.pt")
    code = """
import encoding_ops, torch
for name in ("scripted", "traced"):
    model = torch.jit.load(name + ".pt")
    with torch.jit.optimized_execution(False):
        torch.save([model(**inputs) for inputs in torch.load("inputs.pt")], name + ".out")
"""
    run_python("-c", code, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    expected = [model(**inputs) for inputs in torch.load(tmp_path / "inputs.pt")]
    for name in ("scripted", "traced"):
        assert_close(torch.load(tmp_path / f"{name}.out"), expected)


def test_export_does_not_freeze_sizes():
    model = EveryOperator()
    exported = program_saved_and_loaded(exported_for_any_size(model)).module()
    for inputs in (random_inputs(*sizes) for sizes in OTHER_SIZES):
        assert_close(outputs_and_gradients(exported, inputs), outputs_and_gradients(model, inputs))


def test_every_layer_takes_higher_derivatives_and_vmap():
    model, inputs = EveryOperator(), random_inputs()
    model.norm_in_place.inplace = False
    first, *others = inputs.values()
    direction = torch.randn_like(first)

    def loss(first):
        outputs = model(first, *others).values()
        return sum(output.sin().sum() for output in outputs if output.is_floating_point())

    gradient = torch.func.grad(loss)
    ahead, behind = torch.vmap(gradient)(torch.stack([first + 1e-6 * direction, first]))
    assert_close(behind, gradient(first))
    _, by_forward = torch.func.jvp(gradient, (first,), (direction,))
    assert_close(by_forward, (ahead - behind) / 1e-6, rtol=1e-3, atol=1e-3)
    assert_close(torch.autograd.functional.vhp(loss, first, direction)[1], by_forward)
