"""Random shapes, options, strides and dtypes against float64, as each operator's row checks them.

Problems and references stay on the CPU: their many small kernels would cost a GPU far more time
than ours, above all under compute-sanitizer.
"""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calls import OursOn
from operator_table import PUBLIC, SAMPLES
from strategies import dtypes, seeds

pytestmark = pytest.mark.each_order

CHECKS = {sample.public_name: sample.check_random for sample in SAMPLES}


def test_every_public_operator_has_a_check():
    assert CHECKS.keys() == PUBLIC


@pytest.mark.parametrize("name", CHECKS)
@given(data=st.data(), seed=seeds, dtype=dtypes)
def test_matches_reference(device, name, data, seed, dtype):
    torch.manual_seed(seed)
    with nullcontext() if device == "cpu" else OursOn(device):
        CHECKS[name](name, data.draw, dtype)
