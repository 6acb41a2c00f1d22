"""The syncbn family in plain float64 torch, written from docs/. Gradients come from autograd."""

import torch


def _per_channel(vector, like):
    return vector.double().reshape(-1, *[1] * (like.dim() - 2))


def _other_dims(tensor):
    return [0, *range(2, tensor.dim())]


def activate(z, activation, slope=None):
    if activation == "relu":
        return torch.where(z <= 0, 0, z)
    if activation == "leaky_relu":
        return torch.where(z > 0, z, (0.01 if slope is None else slope) * z)
    if activation == "elu":
        negative = z.masked_fill(z > 0, 0)  # clamp's gradient at 0 depends on torch's version
        return torch.where(z > 0, z, (1 if slope is None else slope) * negative.expm1())
    if activation == "relu6":
        return torch.where(z <= 0, 0, torch.where(z >= 6, 6, z))
    if activation == "hardswish":
        between = z.masked_fill(z.abs() >= 3, 0)
        return torch.where(z >= 3, z, between * (between + 3) / 6)
    if activation == "gelu":
        return z * torch.erfc(-z / 2**0.5) / 2
    return z * z.sigmoid() if activation == "silu" else z


def syncbn_forward(
    input,
    weight,
    bias,
    running_mean,
    running_var,
    training=True,
    momentum=0.1,
    eps=1e-5,
    activation="none",
    slope=None,
    residual=None,
    unbiased=True,
):
    x = input.double()
    if training:
        mean = x.mean(_other_dims(x))
        var = (x - _per_channel(mean, x)).square().mean(_other_dims(x))
        if running_mean is not None:
            count = x.numel() // x.shape[1]
            correction = count / max(count - 1, 1) if unbiased else 1
            running_mean.mul_(1 - momentum).add_(momentum * mean.detach())
            running_var.mul_(1 - momentum).add_(momentum * correction * var.detach())
    else:
        mean, var = running_mean, running_var
    z = (x - _per_channel(mean, x)) / (_per_channel(var, x) + eps).sqrt()
    if weight is not None:
        z = z * _per_channel(weight, x)
    if bias is not None:
        z = z + _per_channel(bias, x)
    if residual is not None:
        z = z + residual.double()
    return activate(z, activation, slope)


def moments(input):
    x = input.double()
    return x.mean(_other_dims(x)), x.square().mean(_other_dims(x))
