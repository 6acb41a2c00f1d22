"""No value in any tensor may crash an operator, or reach an image or channel that is not its own.

A stray read or write seldom shows here by itself, so scripts/sanitize runs this file too.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from recording import calls_of, each_sample
from strategies import dense_layouts, dtypes, hostile_values, seeds, spoilt
from support import compute_dtype

pytestmark = pytest.mark.each_order

BATCH = 6  # no other dimension of the samples has this size
CHANNELS = 4
SHARED = -1


def _along(dim, owners, tensor):
    return owners.reshape(-1, *[1] * (tensor.dim() - 1 - dim)).expand(tensor.shape)


def owners(call, tensor):
    """For each element, the part of the call that it belongs to. Parts are independent."""
    if "syncbn" in call.name or "moments" in call.name:
        dim = min(tensor.dim() - 1, 1)
        if tensor.dim() > 0 and tensor.shape[dim] == CHANNELS:
            return _along(dim, torch.arange(CHANNELS), tensor)
    elif call.name not in ("nms", "_soft_nms") and len(tensor) == BATCH:
        return _along(0, torch.arange(BATCH), tensor)
    elif "rois" in call.arguments:
        return _along(0, call.arguments["rois"][:, 0].long(), tensor)
    elif "grid" in call.arguments or ("offsets" in call.arguments and len(tensor) == 3 * BATCH):
        return _along(0, torch.arange(len(tensor)) // (len(tensor) // BATCH), tensor)
    return torch.full(tensor.shape, SHARED)


def rounding(result):
    """An atomic sum may round differently, and so may one that is redone without tensor cores."""
    if not result.is_floating_point():
        return 0
    eps = torch.finfo(result.dtype).eps + 64 * torch.finfo(compute_dtype(result.dtype)).eps
    return eps * float(result.abs().max())


def assert_other_parts_unchanged(call, key, got, expected):
    for result, before in zip(got, expected, strict=True):
        others = owners(call, before) > 0
        assert_close(
            result[others],
            before[others],
            rtol=0,
            atol=rounding(before),
            msg=lambda text: f"with {key} spoilt in {call}: {text}",
        )


def assert_well_formed(call, got, expected):
    if call.name == "nms":
        (kept,) = got
        assert set(kept.tolist()) <= set(range(len(call.arguments["boxes"])))
        assert len(kept.unique()) == len(kept)
    else:
        assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]


@each_sample
@given(
    seed=seeds,
    dtype=dtypes,
    side=st.sampled_from([5, 9, 19, 37]),
    layout=dense_layouts,
    share=st.sampled_from([0.3, 0.02, 1]),
    all_alike=st.booleans(),
)
def test_hostile_values(device, sample, seed, dtype, side, layout, share, all_alike):
    """In each tensor alone, and then in all of them."""
    torch.manual_seed(seed)

    def spoil(tensor, where=True):
        values = hostile_values(tensor.dtype)
        values = [values[torch.randint(len(values), ())]] if all_alike else None
        return spoilt(tensor, share, values, where)

    for recorded in calls_of(sample, dtype, batch=BATCH, side=side):
        call = recorded.map(layout)
        expected = call.run(device)
        for key, tensor in call.tensors.items():
            parts = owners(call, tensor)
            got = call.with_({key: spoil(tensor, parts <= 0)}).run(device)
            assert_well_formed(call, got, expected)
            if not (parts == SHARED).any():
                assert_other_parts_unchanged(call, key, got, expected)
        assert_well_formed(call, call.map(spoil).run(device), expected)
