"""The syncbn family's rows of the operator table, and the random problems that they name."""

import math
from functools import partial

import torch
from hypothesis import strategies as st

import syncbn_cases
import syncbn_references
from samples import IMAGE, Sample, image
from strategies import sizes, stridings, stridings_for
from support import assert_rounded_from, compute_dtype, positive


def channel_shapes(least_per_channel):
    shapes = st.tuples(sizes(9), sizes(70), st.lists(sizes(17), max_size=3))
    enough = shapes.map(lambda s: (max(s[0], -(-least_per_channel // math.prod(s[2]))), *s[1:]))
    return enough.map(lambda s: (s[0], s[1], *s[2]))


def with_strides(function, chosen):
    """`function`, with its tensors moved to other strides inside the autograd graph."""

    def call(**arguments):
        moved = {key: chosen[key](t) for key, t in arguments.items() if torch.is_tensor(t)}
        result = function(**arguments | moved)
        for key in moved.keys() & {"running_mean", "running_var"}:
            arguments[key].copy_(moved[key])
        return result

    return call


def check_syncbn(name, draw, dtype):
    in_place = name.endswith("_")
    # The variance of a few values can be next to nothing, and then amplifies every rounding.
    shape = draw(channel_shapes(least_per_channel=32), label="shape")
    residual = not in_place and draw(st.booleans(), label="residual")
    arguments = syncbn_cases.random_arguments(shape, dtype, "cpu", residual=residual)
    arguments["running_mean"] += 8  # so that its update does not cancel
    activations = ["none", "leaky_relu"] + ([] if in_place else ["relu", "elu", "silu", "gelu"])
    choices = {
        "training": st.booleans(),
        "momentum": st.sampled_from([0.1, 0.0, 0.25]),
        "eps": st.sampled_from([1e-5, 0.0, 0.5]),
        "activation": st.sampled_from(activations),
        "slope": st.sampled_from([0.5, 2.0] + ([] if in_place else [None, 0.0, -0.5])),
        "unbiased": st.booleans(),
    }
    options = draw(st.fixed_dictionaries(choices), label="options")
    optional = [["weight"], ["bias"], ["running_mean", "running_var"] * options["training"]]
    for keys in draw(st.lists(st.sampled_from(optional), max_size=2), label="absent"):
        arguments |= dict.fromkeys(keys)
    if not options["training"]:
        arguments["running_mean"] -= 8

    chosen = draw(stridings_for(list(arguments)), label="strides")
    function = with_strides(getattr(torch.ops.encoding, name), chosen)
    grad_output = syncbn_cases.safe_gradient(arguments, **options)
    run = partial(syncbn_cases.run, arguments=arguments, grad_output=grad_output, **options)
    got, exact = run(function), run(syncbn_references.syncbn_forward, dtype=torch.float64)
    # These gradients come from the rounded output, so they carry its error.
    if in_place or (residual and options["activation"] == "elu"):
        for key in got.keys() & {"input", "weight", "bias", "residual"}:
            error, wanted = got.pop(key) - exact[key], exact.pop(key)
            terms = max(wanted.norm(), grad_output.double().norm())
            assert error.norm() < 8 * torch.finfo(dtype).eps * terms, key
    syncbn_cases.assert_matches(got, exact)


def _normalization(batch, side, dtype):
    wide = compute_dtype(dtype)
    return {
        "input": image(batch, side, dtype),
        "weight": torch.rand(4, dtype=wide) + 0.5,
        "bias": torch.randn(4, dtype=wide) / 4,
        "running_mean": torch.randn(4, dtype=wide) / 4,
        "running_var": torch.rand(4, dtype=wide) + 0.5,
    }


def _syncbn(label, residual=False, in_place=False, **options):
    extra = ("residual",) if residual else ()
    return Sample(
        "syncbn_forward_" if in_place else "syncbn_forward",
        label,
        lambda *size: _normalization(*size) | {name: image(*size) for name in extra},
        ("input", "weight", "bias", *extra),
        syncbn_references.syncbn_forward,
        check_syncbn,
        options,
        varying=dict.fromkeys(["input", *extra], IMAGE),
        overwrites="input" if in_place else None,
        exports_to_onnx=not options.get("training", True),
    )


def check_moments(name, draw, dtype):
    x = positive(draw(channel_shapes(least_per_channel=1), label="shape"), dtype=dtype)
    incoming = positive((2, x.shape[1]), dtype=compute_dtype(dtype))

    def results(function, input):
        stacked = torch.stack(function(input.requires_grad_()))
        return stacked.detach(), *torch.autograd.grad(stacked, input, incoming.to(stacked))

    exact = results(syncbn_references.moments, x.double().clone())
    got = results(torch.ops.encoding.moments, draw(stridings, label="strides")(x))
    for ours, expected in zip(got, exact, strict=True):
        assert_rounded_from(ours, expected)


SAMPLES = [
    _syncbn("train", activation="leaky_relu", slope=0.2),
    _syncbn("train-residual", residual=True, activation="relu"),
    _syncbn("eval-residual", residual=True, training=False),
    _syncbn("train", in_place=True, activation="leaky_relu", slope=0.2),
    _syncbn("eval", in_place=True, training=False, activation="leaky_relu"),
    Sample(
        "moments",
        "4d",
        lambda *size: {"input": image(*size)},
        ("input",),
        syncbn_references.moments,
        check_moments,
    ),
]
