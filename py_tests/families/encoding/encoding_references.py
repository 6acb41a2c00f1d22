"""The encoding family in plain float64 torch, written from docs/. Gradients come from autograd."""

import math

import torch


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
