"""Bad arguments to the correlation family get an error that names them."""

import re

import pytest
import torch

from correlation_cases import flownet_options


def ones(*shape):
    return torch.ones(shape)


MAP, POSITIONS = ones(2, 3, 4, 5), ones(2, 2, 4, 5)
GOOD_CALLS = {
    "correlation": {"input1": MAP, "input2": MAP},
    "flownet_correlation": {"input1": MAP, "input2": MAP, **flownet_options(2, 1, 2, 1, 1)},
    "local_correlation": {"fmap1": MAP, "fmap2": MAP, "coords": POSITIONS, "radius": 1},
    "resample2d": {"input": MAP, "flow": POSITIONS},
    "channelnorm": {"input": MAP},
}
OTHER_MAPS = [ones(1, 3, 4, 5), ones(2, 2, 4, 5), ones(2, 3, 5, 4), ones(2, 3, 4, 6)]
OTHER_POSITIONS = [ones(1, 2, 4, 5), ones(2, 3, 4, 5), ones(2, 2, 3, 5), ones(2, 4, 5, 2)]
# Values that are refused whatever the other arguments are.
BAD_VALUES = {
    "correlation": {
        "input2": OTHER_MAPS,
        "kernel_size": [(0, 1), (1, -1), (1, 1, 1)],
        "patch_size": [(0, 1), (1, -3), (3, 3, 3), (1, 2**62)],
        "stride": [(0, 1), (1, -1)],
        "padding": [(-1, 0), (0, -2), (0, 2**62)],
        "dilation": [(-1, 1), (1, -1)],
        "dilation_patch": [(-1, 1), (1, -1)],
    },
    "flownet_correlation": {
        "input2": OTHER_MAPS,
        "pad_size": [-1, 2**62],
        "kernel_size": [0, -1],
        "max_displacement": [-1],
        "stride1": [0, -1],
        "stride2": [0, -1],
    },
    "local_correlation": {
        "fmap2": OTHER_MAPS[:2],
        "coords": OTHER_POSITIONS,
        "radius": [-1, 2**40],
    },
    "resample2d": {"flow": OTHER_POSITIONS, "kernel_size": [0, -1, 1025]},
    "channelnorm": {"norm_deg": [0, -2]},
}
# Changes that leave the result without a pixel, or its mean without a channel.
NOTHING_TO_COMPUTE = [
    ("correlation", {"kernel_size": (5, 1)}),
    ("correlation", {"kernel_size": (1, 6), "stride": 4}),
    ("correlation", {"kernel_size": 3, "dilation": (1, 3)}),
    ("correlation", dict.fromkeys(["input1", "input2"], ones(2, 3, 0, 5))),
    ("flownet_correlation", {"pad_size": 0}),
    ("flownet_correlation", {"pad_size": 0, "stride1": 3}),
    ("flownet_correlation", {"kernel_size": 5}),
    ("flownet_correlation", dict.fromkeys(["input1", "input2"], ones(2, 0, 4, 5))),
]


def assert_refused(name, changes, device, blamed, got=""):
    arguments = {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in (GOOD_CALLS[name] | changes).items()
    }
    message = f"^{name}: expected {blamed} to be .+, got .*{re.escape(got)}"
    with pytest.raises(RuntimeError, match=message):
        getattr(torch.ops.encoding, name)(**arguments)


def as_shown(value):
    """Part of what an error says about `value`."""
    if torch.is_tensor(value):
        return str(list(value.shape))
    return str(value if isinstance(value, int) else min(value, key=lambda n: (0 <= n < 2**31, n)))


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, values in BAD_VALUES.items() for key in values]
)
def test_bad_value(device, name, key):
    for value in BAD_VALUES[name][key]:
        assert_refused(name, {key: value}, device, key, as_shown(value))


@pytest.mark.parametrize("name", GOOD_CALLS)
def test_bad_tensor(device, name):
    for key, good in GOOD_CALLS[name].items():
        if torch.is_tensor(good):
            for other_rank in (good[0], good[None]):
                assert_refused(name, {key: other_rank}, device, key, as_shown(other_rank))
            assert_refused(name, {key: good.to(torch.complex64)}, device, key, "complex64")
            assert_refused(name, {key: None}, device, key, "None")


@pytest.mark.parametrize("shape", [(1, 2**28, 1, 1), (1, 1, 2**29, 1), (1, 1, 2**16, 2**15)])
def test_too_large_to_index(shape):
    huge = ones().expand(shape)
    assert_refused("correlation", {"input1": huge, "input2": huge}, "cpu", "input1", as_shown(huge))
    assert_refused("channelnorm", {"input": huge}, "cpu", "input", as_shown(huge))


def test_result_too_large_to_count(device):
    assert_refused("correlation", {"patch_size": 2**28}, device, "the output", str(2**28))


@pytest.mark.parametrize(("name", "changes"), NOTHING_TO_COMPUTE)
def test_nothing_to_compute(device, name, changes):
    assert_refused(name, changes, device, "input1")
