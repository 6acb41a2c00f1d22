"""Each composite against the kernels, on the rows' random problems.

Higher derivatives and ONNX export come from the composites, so this carries every option and edge
case of the first order over to them.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from operator_table import SAMPLES
from recording import copies, random_calls
from strategies import seeds

WITH_COMPOSITE = {s.name: s for s in SAMPLES if hasattr(torch.ops.encoding_aten, s.name)}


def output_and_gradients(function, arguments, differentiable):
    arguments = copies(arguments)
    leaves = [arguments[name] for name in differentiable if arguments.get(name) is not None]
    for leaf in leaves:
        leaf.requires_grad_()
    output = torch.cat([t for t in tree_leaves(function(**arguments)) if t.is_floating_point()])
    incoming = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, torch.autograd.grad(output, leaves, incoming, materialize_grads=True)


@pytest.mark.parametrize("name", WITH_COMPOSITE)
@given(data=st.data(), seed=seeds)
def test_composite_matches_the_kernels(name, data, seed):
    torch.manual_seed(seed)
    sample = WITH_COMPOSITE[name]
    differentiable = {key for s in SAMPLES if s.name == name for key in s.differentiable}
    for arguments in random_calls(sample, data.draw, torch.float64):
        got, expected = (
            output_and_gradients(function, arguments, sorted(differentiable))
            for function in (getattr(torch.ops.encoding_aten, name), sample.op)
        )
        assert_close(got, expected)
