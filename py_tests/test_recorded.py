"""Our results against those recorded from the original kernels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

CASES = sorted(Path(__file__).with_name("recorded").glob("*/*.npz"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_recorded_case(path, device):
    with np.load(path) as archive:
        meta = json.loads(str(archive["meta"]))
        case = {key: torch.tensor(archive[key], device=device) for key in archive if key != "meta"}
    leaves = {
        name: case[f"in_{name}"].requires_grad_(f"grad_{name}" in case) for name in meta["tensors"]
    }
    arguments = {name: leaf.clone() for name, leaf in leaves.items()}

    outputs = getattr(torch.ops.encoding, meta["op"])(**arguments, **meta["kwargs"])
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if "gout_0" in case:  # absent where the original's gradients are wrong
        torch.autograd.backward(outputs, [case[f"gout_{i}"] for i in range(len(outputs))])

    got = {f"out_{i}": output for i, output in enumerate(outputs)}
    got |= {f"grad_{name}": leaf.grad for name, leaf in leaves.items()}
    got |= {f"after_{name}": argument for name, argument in arguments.items()}
    expected = {key: value for key, value in case.items() if not key.startswith(("in_", "gout_"))}
    torch.testing.assert_close(
        {key: got[key] for key in expected}, expected, rtol=meta["rtol"], atol=meta["atol"]
    )
