"""ONNX export against the kernels, on the rows' random problems. Each export takes seconds."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_unflatten

from operator_table import SAMPLES
from recording import random_calls
from strategies import seeds
from through_onnx import Exported, needs_exporter, quiet

pytestmark = [pytest.mark.slow, needs_exporter, quiet]

EXPORTING = {s.name: s for s in SAMPLES if s.exports_to_onnx and s.name == s.public_name}


@pytest.mark.parametrize("name", EXPORTING)
@given(data=st.data(), seed=seeds)
def test_export_matches_the_kernels(name, data, seed):
    torch.manual_seed(seed)
    sample = EXPORTING[name]
    arguments = random_calls(sample, data.draw, torch.float32)[0]
    if arguments.get("training"):
        arguments |= {"running_mean": None, "running_var": None}
    leaves, structure = tree_flatten(arguments)
    tensors = [leaf.contiguous() for leaf in leaves if torch.is_tensor(leaf)]
    assume(all(tensor.dtype != torch.bfloat16 for tensor in tensors))  # NumPy has none

    def call(*tensors):
        given = (tensor.clone() for tensor in tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return sample.op(**tree_unflatten(filled, structure))

    exported = Exported(call, *tensors, varying=[()] * len(tensors))
    for got, expected in zip(exported(*tensors), exported.expected(*tensors), strict=True):
        # GridSample's positions are fractions of the frame, and so less exact than ours.
        is_inexact = expected.is_floating_point() and expected.numel()
        allowed = 1e-4 * expected.nan_to_num(0, 0, 0).abs().max().item() if is_inexact else 0
        assert_close(got, expected, rtol=0, atol=allowed, equal_nan=True)
