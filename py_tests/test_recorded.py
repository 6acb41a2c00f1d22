"""Our results against those recorded from the original kernels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import detection_references
import interpolation_references

CASES = sorted(Path(__file__).with_name("recorded").glob("*/*.npz"))
REFERENCES = {
    path: references
    for references in (detection_references, interpolation_references)
    for path in CASES
    if hasattr(references, path.parent.name)
}


def each_of(paths):
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}"
    )


def tensor_or_list(tensors, name):
    if name in tensors:
        return tensors[name]
    return [tensors[key] for key in sorted(tensors) if key.startswith(f"{name}_")]


def assert_gives_the_recorded_results(functions, path, device):
    with np.load(path) as archive:
        meta = json.loads(str(archive["meta"]))
        case = {key: torch.tensor(archive[key], device=device) for key in archive if key != "meta"}
    names = [key.removeprefix("in_") for key in case if key.startswith("in_")]
    leaves = {name: case[f"in_{name}"].requires_grad_(f"grad_{name}" in case) for name in names}
    tensors = {name: leaf.clone() for name, leaf in leaves.items()}
    arguments = {name: tensor_or_list(tensors, name) for name in meta["tensors"]}

    outputs = getattr(functions, meta["op"])(**arguments, **meta["kwargs"])
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if "gout_0" in case:  # absent where the original's gradients are wrong
        floating = [i for i, output in enumerate(outputs) if output.is_floating_point()]
        torch.autograd.backward(
            [outputs[i] for i in floating], [case[f"gout_{i}"] for i in floating]
        )

    got = {f"out_{i}": output for i, output in enumerate(outputs)}
    got |= {f"grad_{name}": leaf.grad for name, leaf in leaves.items()}
    got |= {f"after_{name}": tensor for name, tensor in tensors.items()}
    expected = {key: value for key, value in case.items() if not key.startswith(("in_", "gout_"))}
    torch.testing.assert_close(
        {key: got[key] for key in expected}, expected, rtol=meta["rtol"], atol=meta["atol"]
    )


@each_of(CASES)
def test_recorded_case(path, device):
    assert_gives_the_recorded_results(torch.ops.encoding, path, device)


@each_of(REFERENCES)
def test_references(path):
    assert_gives_the_recorded_results(REFERENCES[path], path, "cpu")
