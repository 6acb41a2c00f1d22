"""The correlation family in plain float64 torch, written from docs/correlation.md.

Gradients come from autograd. There are no matrix products, whose zeros would spread a NaN.
"""

import math

import torch
import torch.nn.functional as F


def _pair(value):
    return (value, value) if isinstance(value, int) else value


def _volume(first, second, patch, spacing):
    """(B, patch height, patch width, H, W): a dot product for each displacement and pixel."""
    height, width = first.shape[2:]
    tall, wide = (step * (size - 1) for size, step in zip(patch, spacing, strict=True))
    first = first.double().unsqueeze(3)
    padded = F.pad(second.double(), (wide // 2, wide - wide // 2, tall // 2, tall - tall // 2))
    rows = [
        (first * padded[:, :, top : top + height].unfold(3, width, spacing[1] or 1)).sum(1)
        for top in range(0, tall + 1, spacing[0] or 1)
    ]
    return torch.stack(rows, 1).transpose(2, 3)


def _window_sums(volume, dim, starts, offsets):
    """Along `dim`, the sum over the offsets from each start, with zeros outside the volume."""
    size = volume.shape[dim]
    taps = (torch.tensor(starts)[:, None] + torch.tensor(offsets)).to(volume.device)
    with_zero = torch.cat([volume, torch.zeros_like(volume.narrow(dim, 0, 1))], dim)
    values = with_zero.index_select(dim, taps.where((taps >= 0) & (taps < size), size).flatten())
    return values.unflatten(dim, taps.shape).sum(dim + 1)


def correlation(
    input1, input2, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1
):
    result = _volume(input1, input2, _pair(patch_size), _pair(dilation_patch))
    settings = map(_pair, (kernel_size, stride, padding, dilation))
    for dim, k, s, p, d in zip((3, 4), *settings, strict=True):
        outputs = (result.shape[dim] + 2 * p - d * (k - 1) - 1) // s + 1
        result = _window_sums(result, dim, range(-p, outputs * s - p, s), [i * d for i in range(k)])
    return result


def flownet_correlation(input1, input2, pad_size, kernel_size, max_displacement, stride1, stride2):
    radius = (kernel_size - 1) // 2
    result = _volume(input1, input2, _pair(2 * (max_displacement // stride2) + 1), _pair(stride2))
    for dim in (3, 4):
        span = result.shape[dim] + 2 * (pad_size - max_displacement - radius)
        starts = [
            y * stride1 + max_displacement - pad_size for y in range(math.ceil(span / stride1))
        ]
        result = _window_sums(result, dim, starts, range(-radius, radius + 1))
    return result.flatten(1, 2) / (kernel_size**2 * input1.shape[1])


def _cells_and_fractions(positions):
    cells = positions.detach().floor()
    return cells.clamp(-(2**40), 2**40).long().split(1, 1), (positions - cells).split(1, 1)


def _pixels_at(pixels, index):
    """From (B, C, N) and indices (B, *) into N, to (B, C, *)."""
    everywhere = index.flatten(1).unsqueeze(1).expand(-1, pixels.shape[1], -1)
    return pixels.gather(2, everywhere).unflatten(2, index.shape[1:])


def local_correlation(fmap1, fmap2, coords, radius):
    height, width = fmap2.shape[2:]
    (x0, y0), (alpha, beta) = _cells_and_fractions(coords.double())
    first = fmap1.double().unsqueeze(2)
    with_zero = F.pad(fmap2.double().flatten(2), (0, 1))
    offsets = range(-radius, radius + 2)
    y = y0 + torch.tensor(offsets, device=coords.device)[:, None, None]

    def column(x):
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return (first * _pixels_at(with_zero, (y * width + x).where(inside, height * width))).sum(1)

    dots = torch.stack([column(x0 + offset) for offset in offsets], 1)
    across = (1 - alpha.unsqueeze(1)) * dots[:, :-1] + alpha.unsqueeze(1) * dots[:, 1:]
    down = (1 - beta.unsqueeze(1)) * across[:, :, :-1] + beta.unsqueeze(1) * across[:, :, 1:]
    return down.flatten(1, 2)


def resample2d(input, flow, kernel_size=1, bilinear=True):
    height, width = input.shape[2:]
    rows, columns = (torch.arange(size, device=input.device) for size in (height, width))
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
    (x0, y0), (alpha, beta) = _cells_and_fractions(grid + flow.double())
    if not bilinear:
        kernel_size, alpha, beta = 1, (alpha + 0.5).floor(), (beta + 0.5).floor()
    pixels = input.double().flatten(2)
    offsets = torch.arange(kernel_size, device=input.device)[:, None, None]

    def box(y, x):
        y = (y.clamp(0, height - 1) + offsets).clamp(max=height - 1)
        x = (x.clamp(0, width - 1) + offsets).clamp(max=width - 1)
        return _pixels_at(pixels, y.unsqueeze(2) * width + x.unsqueeze(1)).sum((2, 3))

    upper, lower = ((1 - alpha) * box(y, x0) + alpha * box(y, x0 + 1) for y in (y0, y0 + 1))
    return (1 - beta) * upper + beta * lower


def channelnorm(input, norm_deg=2):
    sizes = input.double().abs()
    # In units of the largest, so that no power overflows.
    unit = F.pad(sizes.detach(), (0, 0, 0, 0, 0, 1)).amax(1, keepdim=True)
    unit = unit.where(unit.isfinite() & (unit > 0), 1)
    total = (sizes / unit).pow(norm_deg).sum(1, keepdim=True)
    return unit * total.masked_fill(total == 0, 1).pow(1 / norm_deg).masked_fill(total == 0, 0)
