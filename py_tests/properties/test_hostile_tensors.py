"""Every operator, inner ones included, checks the shape, dtype and device of each tensor."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from calls import assert_like_meta, each_operator
from recording import valid_calls
from strategies import stridings

WRONG_DTYPES = [torch.bool, torch.complex64, torch.float8_e4m3fn]


def assert_refused(call, device, key, tensor):
    changed = call.with_({key: tensor})
    assert changed.attempt(device) is None, f"{key} is wrong in {changed}"


def resized(tensor, dim, size):
    return tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])


def is_free(call, key, dim):
    """Whether other sizes may be valid too. Distinct sizes in the call show which are tied."""
    size = call.tensors[key].shape[dim]
    is_alone = all(size not in t.shape for other, t in call.tensors.items() if other != key)
    return is_alone or (key == "fmap2" and dim > 1) or call.name == "roi_crop"


@each_operator
def test_wrong_sizes_are_refused(device, name):
    for call in valid_calls(name):
        for key, tensor in call.tensors.items():
            for dim, size in enumerate(tensor.shape):
                for other in {0, 1, size + 1} - {size}:
                    if is_free(call, key, dim):
                        assert_like_meta(call.with_({key: resized(tensor, dim, other)}), device)
                    else:
                        assert_refused(call, device, key, resized(tensor, dim, other))


@each_operator
def test_wrong_ranks_are_refused(device, name):
    for call in valid_calls(name):
        for key, tensor in call.tensors.items():
            if tensor.dim() == 0:
                assert_refused(call, device, key, tensor[None])
                continue
            assert_refused(call, device, key, tensor.new_ones(()))
            for other in (tensor[0], tensor[None], tensor[..., None], tensor.flatten()):
                assert_like_meta(call.with_({key: other}), device)


@each_operator
def test_wrong_dtypes_are_refused(device, name):
    for call in valid_calls(name):
        for key, tensor in call.tensors.items():
            other_kind = torch.int32 if tensor.is_floating_point() else torch.float32
            for dtype in [other_kind, *WRONG_DTYPES]:
                assert_refused(call, device, key, torch.zeros_like(tensor, dtype=dtype))


@each_operator
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_another_precision_is_used_or_refused(device, name, dtype):
    others = [torch.bfloat16, torch.float32, torch.float64]
    for call in valid_calls(name, dtype):
        for key, tensor in call.tensors.items():
            for other in others if tensor.is_floating_point() else [torch.int32, torch.int64]:
                assert_like_meta(call.with_({key: tensor.to(other)}), device)


@each_operator
def test_a_missing_tensor_is_optional_or_refused(device, name):
    """Torch itself refuses a call without any tensor, and None in a list."""
    for call in valid_calls(name):
        for key in call.tensors.keys() & call.arguments if len(call.tensors) > 1 else ():
            assert_like_meta(call.with_({key: None}), device)


@each_operator
def test_mixed_devices_are_refused(device, name):
    """Without a GPU, the other device is the meta one."""
    for call in valid_calls(name):
        if len(call.tensors) == 1:
            continue
        for key, tensor in call.tensors.items():
            mixed = call.on("meta" if device == "cpu" else device).with_({key: tensor})
            with pytest.raises(RuntimeError, match="to be on device") as refusal:
                mixed.op(**mixed.arguments)
            assert call.is_named_in(refusal.value)


@each_operator
@given(dim=st.integers(0, 3), first=stridings, second=stridings)
def test_strides_do_not_matter(device, name, dim, first, second):
    """Nor a stride of 0, which each tensor that is only read gets in its turn."""
    for call in valid_calls(name, torch.float64):
        in_turn = zip(call.tensors.items(), itertools.cycle([first, second]))
        strided = call.with_({key: striding(tensor) for (key, tensor), striding in in_turn})
        assert_close(strided.run(device), call.run(device), msg=lambda text, c=call: f"{c}: {text}")

        for key in call.tensors.keys() - call.overwritten:
            tensor = strided.tensors[key]
            expanded = tensor.narrow(dim % tensor.dim(), 0, 1).expand_as(tensor)
            got, expected = (strided.with_({key: t}).run(device) for t in (expanded, expanded + 0))
            assert_close(got, expected, equal_nan=True, msg=lambda text, c=call: f"{c}: {text}")
