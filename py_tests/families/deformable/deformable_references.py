"""The family's definitions, for float64."""

import torch


def bilinear(image, y, x):
    """Samples (N, C, H, W) at (N, ...) to (N, C, ...). Only the taps inside the map count."""
    count, channels, height, width = image.shape
    finite = y.isfinite() & x.isfinite()
    y, x = (position.where(finite, -5).clamp(-5, 2**40) for position in (y, x))
    pixels = torch.cat([image.flatten(2), image.new_zeros(count, channels, 1)], 2)
    total = 0
    for row, row_weight in _taps(y):
        for column, column_weight in _taps(x):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = (row * width + column).where(inside, height * width).flatten(1)
            values = pixels.gather(2, index[:, None].expand(-1, channels, -1))
            total = total + values.unflatten(2, y.shape[1:]) * (row_weight * column_weight)[:, None]
    return total


def _taps(position):
    first = position.detach().floor()
    return (first.long(), first + 1 - position), (first.long() + 1, position - first)


def ms_deform_attn(value, spatial_shapes, level_start_index, sampling_locations, attention_weights):
    batch, pixels, heads, channels = value.shape
    planes = value.permute(0, 2, 3, 1).flatten(0, 1)
    locations = sampling_locations.transpose(1, 2).flatten(0, 1)
    weights = attention_weights.transpose(1, 2).flatten(0, 1)
    total = value.new_zeros(batch * heads, channels, weights.shape[1])
    levels = zip(spatial_shapes.tolist(), level_start_index.tolist(), strict=True)
    for level, ((height, width), start) in enumerate(levels):
        if min(height, width, start) < 0 or start + height * width > pixels or not height * width:
            height = width = start = 0
        image = planes[..., start : start + height * width].unflatten(2, (height, width))
        x, y = locations[:, :, level].unbind(-1)
        samples = bilinear(image, y * height - 0.5, x * width - 0.5)
        total = total + (samples * weights[:, None, :, level]).sum(-1)
    return total.unflatten(0, (batch, heads)).permute(0, 3, 1, 2).flatten(2)


def deform_conv2d(
    input, offset, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), mask=None
):
    batch, channels = input.shape[:2]
    outputs, group_channels, *window = weight.shape
    frame, groups = offset.shape[2:], channels // group_channels
    heads = offset.shape[1] // (2 * window[0] * window[1])

    def base(axis):
        """(points along the axis, output pixels along it)"""
        points, pixels = (torch.arange(n, device=input.device) for n in (window[axis], frame[axis]))
        return points[:, None] * dilation[axis] + pixels * stride[axis] - padding[axis]

    down, right = offset.reshape(batch * heads, *window, 2, *frame).unbind(3)
    samples = bilinear(
        input.reshape(batch * heads, channels // heads, *input.shape[2:]),
        down + base(0)[:, None, :, None],
        right + base(1)[None, :, None, :],
    )
    if mask is not None:
        samples = samples * mask.reshape(batch * heads, 1, *window, *frame)
    output = torch.einsum(
        "gocij,bgcijyx->bgoyx",
        weight.unflatten(0, (groups, outputs // groups)),
        samples.reshape(batch, groups, group_channels, *window, *frame),
    ).flatten(1, 2)
    return output if bias is None else output + bias[:, None, None]
