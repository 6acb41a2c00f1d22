"""Bad arguments to encode, scaled_l2 and aggregate get an error that names them."""

import pytest
import torch

from encoding_cases import ARGUMENTS, Size, random_arguments

# The argument to spoil, how, and patterns for the argument that is blamed and for what came.
FOR_ALL = [
    ("x", lambda x: x[0], "x", r"\[\d, \d\]"),
    ("x", lambda x: None, "x", "None"),
    ("x", lambda x: x.to(torch.complex64), "x", "complex64"),
    ("codewords", lambda c: c[0], "codewords", r"\[4\]"),
    ("codewords", lambda c: c[None], "codewords", r"\[1, 3, 4\]"),
    ("codewords", lambda c: c[:, :2], "codewords", r"\[3, 2\]"),
    ("codewords", lambda c: c[:2], "(scale|assignments)", r"3\]"),
    ("codewords", lambda c: c.half(), "codewords", "float16"),
    ("codewords", lambda c: c.double(), "codewords", "float64"),
    ("codewords", lambda c: None, "codewords", "None"),
]
FEATURES_LAST = [("x", lambda x: x[None], "x", r"\[1, 2, 5, 4\]")]
WITH_SCALE = [
    ("scale", lambda s: s[:1], "scale", r"\[1\]"),
    ("scale", lambda s: s[0], "scale", r"\[\]"),
    ("scale", lambda s: s[None], "scale", r"\[1, 3\]"),
    ("scale", lambda s: s.bfloat16(), "scale", "bfloat16"),
]
WITH_ASSIGNMENTS = [
    ("assignments", lambda a: a[0], "assignments", r"\[5, 3\]"),
    ("assignments", lambda a: a[:1], "assignments", r"\[1, 5, 3\]"),
    ("assignments", lambda a: a[:, :4], "assignments", r"\[2, 4, 3\]"),
    ("assignments", lambda a: a.half(), "assignments", "float16"),
]
CASES = [("encode", *case) for case in FOR_ALL + WITH_SCALE]
CASES += [("scaled_l2", *case) for case in FOR_ALL + FEATURES_LAST + WITH_SCALE]
CASES += [("aggregate", *case) for case in FOR_ALL + FEATURES_LAST + WITH_ASSIGNMENTS]
SIZE = Size(images=2, positions=5, features=4, codewords=3)

each_argument_but_x = pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, keys in ARGUMENTS.items() for key in keys if key != "x"]
)


def assert_refused(name, arguments, blamed, got):
    with pytest.raises(RuntimeError, match=f"^{name}: expected {blamed} to be .+, got .*{got}"):
        getattr(torch.ops.encoding, name)(**arguments)


@pytest.mark.parametrize(("name", "key", "spoil", "blamed", "got"), CASES)
def test_refusal(device, name, key, spoil, blamed, got):
    arguments = random_arguments(name, SIZE, device)
    assert_refused(name, arguments | {key: spoil(arguments[key])}, blamed, got)


@each_argument_but_x
def test_the_two_16_bit_types_do_not_mix(device, name, key):
    arguments = random_arguments(name, SIZE, device, "float16")
    assert_refused(name, arguments | {key: arguments[key].bfloat16()}, key, "bfloat16")


@each_argument_but_x
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_autocast_converts_neither_float64_nor_integers(device, name, key, dtype):
    arguments = random_arguments(name, SIZE, device)
    arguments[key] = arguments[key].to(getattr(torch, dtype))
    with torch.autocast(device):
        assert_refused(name, arguments, key, dtype)
