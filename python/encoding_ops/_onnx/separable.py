"""Convolution with a separable kernel per pixel, in a number of nodes that K does not change."""

from torch import Tensor

from encoding_ops._onnx.bands import Band
from encoding_ops._onnx.primitives import indices, take, widened


def separable_conv(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Down each column, a pixel's horizontal kernel meets the windows of K rows."""
    _, taps, height, width = vertical.shape
    band = Band(height, int(taps))

    def tiled(kernels: Tensor) -> Tensor:  # (B, 1, tiles, W, tile, K)
        return band.queries(widened(kernels), 2).permute(0, 2, 4, 3, 1).unsqueeze(1)

    columns = band.keys(widened(input), 2).transpose(3, 4)
    windows = take(columns, 3, indices(width, input)[:, None] + indices(taps, input))
    rows = band.products(tiled(horizontal), windows)  # (B, C, tiles, W, tile, K)
    return band.joined((rows * tiled(vertical)).sum(-1).transpose(2, 3)).transpose(2, 3)
