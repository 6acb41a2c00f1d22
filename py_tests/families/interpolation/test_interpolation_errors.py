"""Bad arguments to the interpolation family get an error that names them."""

import re
from itertools import product

import pytest
import torch

from interpolation_cases import MODES, WILD


def ones(channels, height=4, width=5):
    return torch.ones(2, channels, height, width)


IMAGE, FLOW, PLANE, TAPS = ones(3), ones(2), ones(1), ones(6)
GOOD_CALLS = {
    "flow_projection": {"flow": FLOW},
    "depth_flow_projection": {"flow": FLOW, "inv_depth": PLANE},
    "min_depth_flow_projection": {"flow": FLOW, "inv_depth": PLANE},
    "filter_interpolation": {"input": IMAGE, "flow": FLOW, "filter": ones(9)},
    "flow_warp": {"input": IMAGE, "flow": FLOW},
    "separable_conv": {"input": ones(3, 9, 10), "vertical": TAPS, "horizontal": TAPS},
    "separable_conv_flow": {"vertical": TAPS, "horizontal": TAPS},
    "softsplat": {"input": IMAGE, "flow": FLOW, "metric": PLANE, "mode": "soft"},
}
PROJECTING = {"flow": FLOW, "inv_depth": PLANE, "nearest": False, "fill_holes": True}
GOOD_INNER_CALLS = {
    "_project_flow": PROJECTING,
    "_project_flow_backward": {"grad_output": FLOW, "output": FLOW, "support": PLANE, **PROJECTING},
    "_filter_interpolation_backward": {"grad_output": IMAGE, **GOOD_CALLS["filter_interpolation"]},
    "_flow_warp_backward": {"grad_output": IMAGE, **GOOD_CALLS["flow_warp"]},
    "_separable_conv_backward": {"grad_output": IMAGE, **GOOD_CALLS["separable_conv"]},
    "_separable_conv_flow": GOOD_CALLS["separable_conv_flow"],
    "_separable_conv_flow_backward": {
        "grad_output": FLOW,
        "moments": ones(4),
        **GOOD_CALLS["separable_conv_flow"],
    },
    "_softsplat": GOOD_CALLS["softsplat"],
    "_softsplat_backward": {"grad_output": IMAGE, "totals": FLOW, **GOOD_CALLS["softsplat"]},
}
ALL_CALLS = GOOD_CALLS | GOOD_INNER_CALLS
BACKWARD = [name for name in GOOD_INNER_CALLS if name.endswith("backward")]


def operator(name):
    return getattr(torch.ops.encoding, name).default


def arguments_of(name, changes, device):
    """A backward operator is asked for all its gradients."""
    wanted = {"wanted": [True] * len(operator(name)._schema.returns)} if name in BACKWARD else {}
    return {
        key: value.to(device) if torch.is_tensor(value) else value
        for key, value in (ALL_CALLS[name] | wanted | changes).items()
    }


def call(name, changes, device):
    return operator(name)(**arguments_of(name, changes, device))


def tensors_of(name):
    return {key: value for key, value in ALL_CALLS[name].items() if torch.is_tensor(value)}


def assert_refused(name, changes, device, blamed, got=""):
    """`blamed` is a pattern. An inner operator answers under the name of a public one."""
    public = name if name in GOOD_CALLS else f"({'|'.join(GOOD_CALLS)})"
    message = f"^{public}: expected {blamed} to be .+, got .*{re.escape(got)}"
    with pytest.raises(RuntimeError, match=message):
        call(name, changes, device)


def shown(tensor):
    return str(list(tensor.shape))


@pytest.mark.parametrize("name", ALL_CALLS)
def test_bad_rank_or_dtype(device, name):
    call(name, {}, device)
    for key, good in tensors_of(name).items():
        for other_rank in (good[0], good[None], good.sum()):
            assert_refused(name, {key: other_rank}, device, key, shown(other_rank))
        for dtype in ("complex64", "int64", "uint8", "bool"):
            assert_refused(name, {key: good.to(getattr(torch, dtype))}, device, key, dtype)


@pytest.mark.parametrize("name", ALL_CALLS)
def test_missing_tensor(device, name):
    for key in tensors_of(name):
        if key != "inv_depth" or name in GOOD_CALLS:  # the inner operators do without it
            assert_refused(name, {key: None}, device, key)


@pytest.mark.parametrize("name", [name for name in ALL_CALLS if name != "flow_projection"])
@pytest.mark.parametrize("where", ["real", "meta"])
def test_sizes_must_agree_and_do_not_broadcast(device, name, where):
    device = device if where == "real" else "meta"
    tensors = tensors_of(name)
    for (key, good), dim in product(tensors.items(), (0, 2, 3)):
        for size in (0, 1, good.shape[dim] + 1):
            bad = torch.ones([size if d == dim else n for d, n in enumerate(good.shape)])
            # Of two arguments that disagree, either may be blamed, unless one is the first.
            surely = name in GOOD_CALLS and name != "separable_conv" and key != next(iter(tensors))
            blamed, got = (key, shown(bad)) if surely else (f"({'|'.join(tensors)})", "")
            assert_refused(name, {key: bad}, device, blamed, got)


BAD_CHANNELS = {
    "flow": [0, 1, 3],
    "inv_depth": [0, 2],
    "metric": [0, 3],
    "filter": [0, 2, 3, 8, 15, 17],
    "horizontal": [0, 1, 5, 7],
    "grad_output": [0, 1, 4],
    "output": [1, 3],
    "support": [0, 2],
    "totals": [0, 3],
    "moments": [2, 5],
}


@pytest.mark.parametrize("name", ALL_CALLS)
def test_bad_channel_count(device, name):
    for key in tensors_of(name).keys() & BAD_CHANNELS:
        for bad in map(ones, BAD_CHANNELS[key]):
            assert_refused(name, {key: bad}, device, key, shown(bad))


@pytest.mark.parametrize("name", [name for name in ALL_CALLS if "separable" in name])
def test_filters_without_taps(device, name):
    changes = {"vertical": ones(0), "horizontal": ones(0)}
    changes |= {"input": ones(3, 3, 4)} if "input" in ALL_CALLS[name] else {}
    assert_refused(name, changes, device, "vertical", shown(ones(0)))


def test_separable_conv_does_not_pad(device):
    assert_refused("separable_conv", {"input": IMAGE}, device, "(input|vertical)")


@pytest.mark.parametrize("name", [name for name in ALL_CALLS if "softsplat" in name])
def test_mode_and_metric(device, name):
    for mode in ("", "max", "Soft", "soft ", "summation"):
        assert_refused(name, {"mode": mode}, device, "mode", mode)
    for mode in MODES[:2]:
        assert_refused(name, {"mode": mode}, device, "metric")
    for mode in MODES[2:]:
        assert_refused(name, {"mode": mode, "metric": None}, device, "metric", "None")


@pytest.mark.parametrize("name", GOOD_CALLS)
@pytest.mark.parametrize("frame", [(2**29, 1), (1, 2**29), (2**16, 2**15)], ids=str)
def test_frame_too_large_to_index(name, frame):
    changes = {
        key: torch.ones(()).expand(1, 1 if "separable" in name else good.shape[1], *frame)
        for key, good in tensors_of(name).items()
    }
    assert_refused(name, changes, "cpu", f"({'|'.join(changes)})", str(list(frame))[1:])


@pytest.mark.parametrize(
    "name", ["filter_interpolation", "flow_warp", "separable_conv", "softsplat"]
)
def test_too_many_channels(name):
    huge = torch.ones(()).expand(2, 2**28, *GOOD_CALLS[name]["input"].shape[2:])
    assert_refused(name, {"input": huge}, "cpu", "input", shown(huge))


@pytest.mark.parametrize("name", GOOD_INNER_CALLS)
def test_inner_operators_mix_float64_with_nothing(device, name):
    tensors = tensors_of(name)
    for key, good in tensors.items():
        assert_refused(name, {key: good.double()}, device, f"({'|'.join(tensors)})", "float")


@pytest.mark.parametrize("name", BACKWARD)
def test_statistics_must_be_in_the_working_type(device, name):
    for key in tensors_of(name).keys() & {"output", "support", "moments", "totals"}:
        assert_refused(name, {key: ALL_CALLS[name][key].half()}, device, key, "float16")


def test_support_must_be_of_the_kind_that_nearest_says(device):
    name = "_project_flow_backward"
    assert_refused(name, {"nearest": True}, device, "support", "float32")
    assert_refused(name, {"nearest": True, "support": PLANE.long()}, device, "support", "int64")
    assert_refused(name, {"support": PLANE.int()}, device, "support", "int32")


def test_nearest_needs_a_depth(device):
    changes = {"nearest": True, "inv_depth": None}
    assert_refused("_project_flow", changes, device, "inv_depth", "None")


@pytest.mark.parametrize("name", BACKWARD)
def test_only_the_wanted_gradients_come_back(device, name):
    every = call(name, {}, device)
    for wanted in product([False, True], repeat=len(every)):
        gradients = call(name, {"wanted": list(wanted)}, device)
        for got, expected, asked in zip(gradients, every, wanted, strict=True):
            assert torch.equal(got, expected) if asked else got is None


def test_an_absent_argument_has_no_gradient(device):
    without_metric = {"mode": "avg", "metric": None}
    for name, changes in [
        ("_project_flow_backward", {"inv_depth": None}),
        ("_project_flow_backward", {"inv_depth": None, "output": None}),
        ("_softsplat_backward", without_metric | {"totals": PLANE}),
        ("_softsplat_backward", without_metric | {"mode": "sum", "totals": None}),
    ]:
        assert call(name, changes, device)[-1] is None


@pytest.mark.parametrize("fill_holes", [False, True], ids=["holes", "filled"])
def test_no_winner_is_used_as_an_address_unchecked(device, fill_holes):
    for winner in (-(2**31), -2, 0, 19, 20, 10**6, 2**31 - 1):
        support = torch.full_like(PLANE, winner, dtype=torch.int32)
        support[..., 1, ::2] = -1
        changes = {"nearest": True, "output": None, "support": support, "fill_holes": fill_holes}
        for flow in (FLOW, 1e30 * FLOW):
            gradient, _ = call("_project_flow_backward", changes | {"flow": flow}, device)
            assert gradient.isfinite().all()


@pytest.mark.parametrize("name", GOOD_INNER_CALLS)
def test_no_value_crashes_an_inner_operator(device, name):
    for (key, good), value in product(tensors_of(name).items(), [*WILD, 0, -1]):
        call(name, {key: good.masked_fill(torch.rand_like(good) < 0.5, value)}, device)
