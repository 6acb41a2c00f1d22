"""Bad arguments get an error that names them, and change nothing."""

import math
import re

import pytest
import torch

from syncbn_cases import random_arguments

# Each takes the good arguments, for an input of 2x4x4x4, and gives those to replace.
FOR_BOTH = [
    (
        lambda a: {"input": a["input"][0, 0, 0]},
        "input to be of at least 2 dimensions, got shape [4]",
    ),
    (lambda a: {"input": a["input"][:, :2]}, "weight to be of shape [2], got [4]"),
    (lambda a: {"bias": a["bias"][None]}, "bias to be of shape [4], got [1, 4]"),
    (lambda a: {"running_var": a["running_var"][:3]}, "running_var to be of shape [4], got [3]"),
    (lambda a: {"weight": a["weight"].half()}, "weight to be float32, got float16"),
    (
        lambda a: {"input": a["input"].half(), "bias": a["bias"].bfloat16()},
        "bias to be float16 or float32, got bfloat16",
    ),
    (lambda a: {"input": None}, "input to be a tensor, got None"),
    (
        lambda a: {"running_mean": None},
        "running_mean and running_var to be both given or both None",
    ),
    (
        lambda a: {"running_mean": None, "running_var": None, "training": False},
        "running_mean and running_var to be given when training=False, got None",
    ),
    (lambda a: {"eps": -1.0}, "eps to be at least 0, got -1"),
    (lambda a: {"eps": math.nan}, "eps to be at least 0, got nan"),
    (
        lambda a: {"activation": "mish"},
        'activation to be none, relu, leaky_relu, elu, silu, relu6, hardswish or gelu, got "mish"',
    ),
    (lambda a: {"group": "nowhere"}, 'group to be the name of a process group, got "nowhere"'),
    (
        lambda a: {"input": a["input"][:1, :, :1, :1]},
        "input to be of more than 1 value per channel",
    ),
    (lambda a: {"running_var": a["running_mean"]}, "running_var to be apart from running_mean"),
    (
        lambda a: {"running_mean": a["running_mean"][:1].expand(4)},
        "running_mean to be free of overlapping elements",
    ),
]
OUT_OF_PLACE = [
    (
        lambda a: {"residual": a["input"][:1]},
        "residual to be of shape [2, 4, 4, 4], got [1, 4, 4, 4]",
    ),
    (lambda a: {"residual": a["input"].double()}, "residual to be float32, got float64"),
]
NOT_INVERTIBLE = "activation to be none, or leaky_relu or elu with slope > 0"
IN_PLACE = [
    (lambda a: {"activation": "relu"}, NOT_INVERTIBLE),
    (lambda a: {"activation": "silu"}, NOT_INVERTIBLE),
    (lambda a: {"activation": "leaky_relu", "slope": 0.0}, NOT_INVERTIBLE),
    (lambda a: {"activation": "elu", "slope": -1.0}, NOT_INVERTIBLE),
    (lambda a: {"input": a["input"].requires_grad_()}, "input to be changeable in place"),
    (lambda a: {"input": a["input"].requires_grad_()[:]}, "input to be changeable in place"),
    (
        lambda a: {"input": torch.inference_mode()(a["input"].clone)()},
        "input to be changeable in place",
    ),
    (lambda a: {"input": a["input"][:1].expand(2, 4, 4, 4)}, "input to be free of overlapping"),
    (lambda a: {"weight": a["input"][0, 0, 0]}, "input to be apart from weight"),
]
CASES = [("syncbn_forward", *case) for case in FOR_BOTH + OUT_OF_PLACE]
CASES += [("syncbn_forward_", *case) for case in FOR_BOTH + IN_PLACE]


@pytest.mark.parametrize(("name", "spoil", "message"), CASES)
def test_refusal(device, name, spoil, message):
    arguments = random_arguments((2, 4, 4, 4), torch.float32, device)
    before = {key: tensor.clone() for key, tensor in arguments.items()}
    bad = arguments | spoil(arguments)
    with pytest.raises(RuntimeError, match=re.escape(f"{name}: expected {message}")):
        getattr(torch.ops.encoding, name)(**bad)
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrong", ["grad_output", "weight", "statistics", "output", "residual", "totals"]
)
def test_backward_operator_checks_its_shapes(device, wrong):
    x = torch.randn(2, 4, 3, device=device)
    tensors = {"grad_output": x, "input": x, "weight": x[0, :, 0], "bias": None}
    tensors |= {"statistics": x[..., 0], "output": None, "residual": None, "totals": None}
    tensors[wrong] = x[:, :3].double() if wrong == "totals" else x[:, :3]
    options = {
        "training": True,
        "activation": "relu",
        "slope": None,
        "group": None,
        "inplace": False,
    }
    with pytest.raises(RuntimeError, match=f"_syncbn_backward: expected {wrong} to be of shape"):
        torch.ops.encoding._syncbn_backward(**tensors, **options, output_mask=[True] + [False] * 3)


def test_empty_input_whose_other_sizes_overflow(device):
    empty = torch.ones((), device=device).expand(0, 4, 2**31, 2**31)
    with pytest.raises(RuntimeError, match=r"moments: expected input to be of fewer than 2\^48"):
        torch.ops.encoding.moments(empty)
