"""The operators in plain float64 torch, written from docs/. Gradients come from autograd."""

import math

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


def _residuals(x, codewords):
    """(B, N, K, D), so only for small problems."""
    return x.double().unsqueeze(2) - codewords.double()


def scaled_l2(x, codewords, scale):
    return scale.double() * _residuals(x, codewords).square().sum(3)


def aggregate(assignments, x, codewords):
    return (assignments.double().unsqueeze(3) * _residuals(x, codewords)).sum(1)


def encode(x, codewords, scale, softmax_dim=2):
    positions = x.flatten(2).mT
    logits = scaled_l2(positions, codewords, scale)
    return aggregate(logits.softmax(softmax_dim), positions, codewords)


def _taps(outputs, size, kernel, stride, padding, dilation):
    """Along one axis: the taps of a whole window, and those counted at each output index."""
    extent = kernel + 2 * (dilation - 1)
    starts = [index * stride - padding for index in range(outputs)]
    inside = [min(start + extent, size) - max(start, 0) for start in starts]
    counted = [math.ceil(max(length, 1) / dilation) for length in inside]
    return math.ceil(extent / dilation), torch.tensor(counted, dtype=torch.float64)


def rectify(output, input_size, kernel_size, stride, padding, dilation, average=False):
    axes = zip(output.shape[-2:], input_size, kernel_size, stride, padding, dilation, strict=True)
    (whole_height, heights), (whole_width, widths) = (_taps(*axis) for axis in axes)
    # `number / tensor` would multiply by a reciprocal, and so round twice.
    factors = torch.div(1 if average else whole_height * whole_width, torch.outer(heights, widths))
    return output.double() * factors.to(output.device)
