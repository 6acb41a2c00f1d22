"""Random problems for the encoding family."""

from functools import partial

from encoding_ops import functional
from families.encoding import stock
from families.encoding.bench_encode import PRODUCT, Workload
from families.encoding.bench_rectify import Convolution
from harness.draw import Draw
from harness.random_shapes import REFERENCE, Maker, Problem


def with_codewords(operator: str, draw: Draw) -> Problem:
    codewords = draw.choice([8, 32, 32, 64, draw.size(2, 256)])
    shape = draw.shape(cost=1 + codewords / 8, channels=draw.choice([128, 512, draw.size(2, 512)]))
    draw.avoid_float16()
    inputs = Workload(operator, draw.form, shape, codewords).sample(draw.device).inputs
    label = draw.describe(shape, f"{codewords} codewords")
    name = PRODUCT if operator == "aggregate" else REFERENCE
    return Problem(label, inputs, getattr(functional, operator), name, getattr(stock, operator))


def rectify(draw: Draw) -> Problem:
    batch, channels, height, width = draw.shape()
    side, kernel = min(height, width), draw.choice([3, 3, 5, 7])
    stride, dilation = draw.choice([(1, 1), (1, 1), (2, 1), (1, 4)])
    if kernel != 3 or side < 2 * dilation:
        dilation = 1  # or the factors would not be the true counts, which the check takes
    shape = batch, channels, side, side
    convolution = Convolution(
        shape, side * stride, kernel, stride, kernel // 2 * dilation, dilation
    )
    output, arguments = draw.maps(shape), convolution.arguments()
    factors = convolution.factors(like=output)
    return Problem(
        draw.describe(shape, f"kernel {kernel}, stride {stride}, dilation {dilation}"),
        [output],
        lambda y: functional.rectify(y, *arguments),
        "mul",
        lambda y: y * factors,
        exact=convolution.reference,
    )


PROBLEMS: dict[str, Maker] = {
    **{name: partial(with_codewords, name) for name in ("encode", "scaled_l2", "aggregate")},
    "rectify": rectify,
}
