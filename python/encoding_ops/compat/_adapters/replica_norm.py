"""Batch normalization over replicas, from differentiable operators.

Autograd therefore carries the gradients between the replicas, which need not meet again.
"""

import torch
from torch import Tensor

from encoding_ops.compat._adapters.replicas import Seat
from encoding_ops.functional import syncbn_forward


def shared_statistics(input: Tensor, seat: Seat) -> Tensor:
    """Count, mean and biased variance over all replicas: (3, C), float64."""
    channels = input.size(1)
    local = input.new_zeros(3, channels, dtype=torch.float64)
    if input.numel() > 0:
        wide = input.to(_compute_dtype(input))
        var, mean = torch.var_mean(wide, [0, *range(2, input.dim())], correction=0)
        local = torch.stack([local[0] + input.numel() // channels, mean.double(), var.double()])
    return seat.all_reduce(local, _merge)


def _merge(parts: Tensor) -> Tensor:
    counts, means, variances = parts.unbind(1)
    total = counts.detach().sum(0)
    shares = counts.detach() / total.clamp(min=1)
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0)
    return torch.stack([total, mean, var])


def normalize(
    input: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str,
    slope: float | None,
    residual: Tensor | None,
) -> Tensor:
    """``syncbn_forward`` with given statistics, and differentiable in them."""
    dtype = _compute_dtype(input)
    _, mean, var = statistics
    fixed_mean, fixed_var = mean.detach().to(dtype), var.detach().to(dtype)
    # The operator takes its statistics for constants. Their gradients get through by a weight and
    # a bias that turn (x − fixed_mean) / fixed_σ into (x − mean) / σ, and hardly differ in value.
    gain = (var + eps).rsqrt() * (1 if weight is None else weight)
    scale = gain * (fixed_var.double() + eps).sqrt()
    shift = gain * (fixed_mean - mean) + (0 if bias is None else bias)
    return syncbn_forward(
        input, scale.to(dtype), shift.to(dtype), fixed_mean, fixed_var, False, 0.0, eps,
        activation, slope, None, residual,
    )  # fmt: skip


@torch.no_grad()
def update_running(
    running_mean: Tensor,
    running_var: Tensor,
    statistics: Tensor,
    momentum: Tensor | float,
    unbiased: bool,
) -> None:
    count, mean, var = statistics
    if unbiased:
        var = var * count / (count - 1).clamp(min=1)
    share = momentum * count.clamp(max=1)  # an empty batch changes nothing
    for running, batch in ((running_mean, mean), (running_var, var)):
        running.copy_(running.double().lerp(batch, share))


def _compute_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)
