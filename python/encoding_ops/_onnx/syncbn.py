"""Batch normalization. Evaluation is BatchNormalization, which runtimes fold into a convolution."""

from typing import Any

import torch
from torch import Tensor

from encoding_ops._onnx.primitives import refuse, widened
from encoding_ops.nn._normalization import add_and_activate

_LEAST_WEIGHT_IN_PLACE = 1e-5


def evaluate(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    eps: float,
    activation: str,
    slope: float | None,
    residual: Tensor | None,
) -> Tensor:
    x = widened(input)
    mean, var = running_mean.to(x.dtype), running_var.to(x.dtype)
    weight = torch.ones_like(mean) if weight is None else weight.to(x.dtype)
    bias = torch.zeros_like(mean) if bias is None else bias.to(x.dtype)
    z = torch.ops.aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, 0.0, eps)[0]
    return add_and_activate(z, residual, activation, slope)


def train(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    activation: str,
    slope: float | None,
    group: str | None,
    totals: Tensor | None,
    residual: Tensor | None,
    unbiased: bool,
) -> Tensor:
    if running_mean is not None or running_var is not None:
        refuse("syncbn_forward", "in training it updates running statistics. Call model.eval()")
    if group is not None or totals is not None:
        refuse("syncbn_forward", "in training it exchanges statistics. Call model.eval()")
    output: Tensor = torch.ops.encoding_aten._syncbn_train(
        input, weight, bias, None, None, momentum, eps, activation, slope, None, None, residual,
        unbiased,
    )  # fmt: skip
    return output


def evaluate_in_place(input: Tensor, weight: Tensor | None, *others: Any) -> Tensor:  # noqa: ANN401
    results = torch.ops.encoding._syncbn_eval(input, _invertible(weight), *others, None)
    return _overwrite(input, *results)


def train_in_place(input: Tensor, weight: Tensor | None, *others: Any) -> Tensor:  # noqa: ANN401
    *settings, unbiased = others
    results = torch.ops.encoding._syncbn_train(
        input, _invertible(weight), *settings, None, unbiased
    )
    return _overwrite(input, *results)


def _overwrite(input: Tensor, output: Tensor, statistics: Tensor) -> Tensor:
    input.copy_(output)
    return statistics


def _invertible(weight: Tensor | None) -> Tensor | None:
    if weight is None:
        return None
    weight = widened(weight)
    least = torch.full_like(weight, _LEAST_WEIGHT_IN_PLACE)
    return torch.where(weight.abs() < least, torch.where(weight < 0, -least, least), weight)
