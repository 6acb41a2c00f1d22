"""The encoding family's rows of the operator table, and the random problems that they name."""

from functools import partial

import torch
from hypothesis import strategies as st

import encoding_cases
import encoding_references
from random_problems import at_least, at_random_strides, window_settings
from samples import IMAGE, POSITIONS, Sample, image
from strategies import images, sizes, some_of
from support import assert_rounded_from, evaluate


def check_encoding(name, draw, dtype):
    features = sizes(40) | sizes(520)
    size = draw(
        st.builds(encoding_cases.Size, sizes(4), sizes(70), features, sizes(40)), label="size"
    )
    precisions = [key for key, (of_x, _) in encoding_cases.PRECISIONS.items() if of_x == dtype]
    precision = draw(st.sampled_from(precisions), label="precision")
    arguments = encoding_cases.random_arguments(name, size, "cpu", precision)
    problem = encoding_cases.Problem(name, arguments)
    strided = at_random_strides(draw, arguments | {"grad_output": problem.grad_output})
    grad_output = strided.pop("grad_output")
    problem.check(strided, grad_output, draw(some_of(arguments), label="wanted"))


def _codebook(name, label, **varying):
    """Small values, so that sums in another order stay within the default tolerances."""

    def tensors(batch, side, dtype):
        positions = (batch, side * side)
        every = {
            "assignments": torch.rand(*positions, 3) / 4,
            "x": torch.randn((batch, 4, side, side) if name == "encode" else (*positions, 4)) / 2,
            "codewords": torch.randn(3, 4) / 2,
            "scale": -torch.rand(3),
        }
        return {key: every[key].to(dtype) for key in encoding_cases.ARGUMENTS[name]}

    reference = getattr(encoding_references, name)
    return Sample(
        name,
        label,
        tensors,
        encoding_cases.ARGUMENTS[name],
        reference,
        check_encoding,
        varying=varying,
        has_products=True,
        terms_per_pixel=3 * 4 * (2 if name == "encode" else 1),
    )


def check_rectify(name, draw, dtype):
    settings, least = window_settings(draw)
    *planes, height, width = at_least(draw(images(), label="shape"), least)
    axes = zip((height, width), least, settings["stride"], strict=True)
    shape = (*planes[draw(st.integers(0, 1)) :], *((size - n) // s + 1 for size, n, s in axes))
    settings |= {"input_size": (height, width), "average": draw(st.booleans(), label="average")}
    tensors = {key: torch.randn(shape, dtype=dtype) for key in ("output", "grad")}
    output, grad_output = at_random_strides(draw, tensors).values()

    def results(function, dtype=None):
        bound = partial(function, **settings)
        return evaluate(lambda x: bound(x), {"x": output}, grad_output, dtype=dtype)

    exact = results(encoding_references.rectify, torch.float64)
    for key, got in results(torch.ops.encoding.rectify).items():
        assert_rounded_from(got, exact[key])


def _rectify(label, in_place=False, **options):
    """After a convolution that keeps the size."""
    geometry = {"kernel_size": [3, 5], "stride": [1, 1], "padding": [1, 2], "dilation": [1, 1]}
    return Sample(
        "_rectify_" if in_place else "rectify",
        label,
        lambda *size: {"output": image(*size)},
        ("output",),
        encoding_references.rectify,
        check_rectify,
        geometry | options,
        size_options=lambda output: {"input_size": list(output.shape[2:])},
        varying={"output": IMAGE},
        overwrites="output" if in_place else None,
        linear=True,
        needs_pixels=True,
    )


SAMPLES = [
    _codebook("encode", "4d", x=IMAGE),
    _codebook("scaled_l2", "3d", x=POSITIONS),
    _codebook("aggregate", "3d", x=POSITIONS, assignments=POSITIONS),
    _rectify("border"),
    _rectify("border", in_place=True),
    _rectify("average", in_place=True, average=True),
]
