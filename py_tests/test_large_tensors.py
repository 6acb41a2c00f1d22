"""Tensors of over 2^31 elements."""

import os

import pytest
import torch
from torch.testing import assert_close

from encoding_ops.functional import moments, syncbn_forward_

NEEDED_BYTES = 15e9


@pytest.mark.parametrize(
    "shape",
    [(2, 8, 2**27 + 3), (2, 1, 2**30 + 3), (2**25 + 2, 64)],
    ids=["planar", "one_channel", "rows"],
)
def test_offsets_have_64_bits(device, shape):
    if device == "cuda":
        available = torch.cuda.mem_get_info()[0]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - 4e9
    if available < NEEDED_BYTES:
        pytest.skip(f"needs {NEEDED_BYTES / 1e9:.0f} GB of memory")

    # Half of each channel is 1 and half is 5.
    x = torch.ones(shape, dtype=torch.bfloat16, device=device)
    half = len(x) // 2
    x[half:] = 5
    ones = torch.ones(shape[1], device=device)
    assert_close(moments(x), (3 * ones, 13 * ones))

    weight = ones.clone().requires_grad_()
    y = syncbn_forward_(x, weight, None, None, None)
    assert [float(t) for part in y.detach().split(half) for t in part.aminmax()] == [-1, -1, 1, 1]
    y.backward(y.detach())
    assert_close(weight.grad, ones * (y.numel() // shape[1]), rtol=1e-5, atol=0)
