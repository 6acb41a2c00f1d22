"""Random problems for batch normalization."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops.functional import syncbn_forward, syncbn_forward_
from families.syncbn.bench_moments import our_moments, stock_moments
from harness.draw import Draw
from harness.random_shapes import REFERENCE, Maker, Problem


def normalization(draw: Draw, in_place: bool) -> Problem:
    shape, training = draw.shape(), draw.random() < 0.7
    activation = draw.choice(["none", "leaky_relu"] + ["relu", "silu"] * (not in_place))
    weight, bias, mean, var = torch.rand(4, shape[1], device=draw.device) + 0.5
    activate = getattr(F, activation, lambda z, inplace: z)

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normalize = syncbn_forward_ if in_place else syncbn_forward
        x = x.clone() if in_place else x
        return normalize(x, weight, bias, mean, var, training, activation=activation)

    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = x.clone() if in_place else x
        z = F.batch_norm(x, mean.to(weight), var.to(weight), weight, bias, training)
        result: Tensor = activate(z, inplace=True)
        return result

    inputs = [draw.maps(shape), weight.clone().requires_grad_(), (bias - 1).requires_grad_()]
    label = draw.describe(shape, "training" if training else "evaluation", activation)
    return Problem(label, inputs, ours, "batch_norm", stock)


def moments(draw: Draw) -> Problem:
    draw.avoid_float16()
    shape = draw.shape()
    return Problem(draw.describe(shape), [draw.maps(shape)], our_moments, REFERENCE, stock_moments)


PROBLEMS: dict[str, Maker] = {
    "syncbn_forward": partial(normalization, in_place=False),
    "syncbn_forward_": partial(normalization, in_place=True),
    "moments": moments,
}
