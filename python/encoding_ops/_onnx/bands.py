"""Dot products of each position of one sequence with a few nearby positions of another.

They are a band of the matrix of all dot products. Cutting the sequences into tiles keeps the work
and the memory linear in their length, and takes a few nodes however wide the band is.
"""

from typing import NamedTuple

from torch import Tensor

from encoding_ops._onnx.primitives import indices, node, take

_SHORTEST_TILE = 16  # smaller matrix products cost more in overhead than they save


class Band(NamedTuple):
    """Query n meets the keys n, n + step, and so on: ``taps`` of them."""

    length: int  # of the queries
    taps: int
    step: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.step

    @property
    def tile(self) -> int:
        return max(self.reach, _SHORTEST_TILE)

    def queries(self, sequence: Tensor, dim: int) -> Tensor:
        """Splits ``dim`` into (tiles, tile)."""
        return self._tiles(sequence, dim, 0)

    def keys(self, sequence: Tensor, dim: int) -> Tensor:
        """Splits ``dim``, which is ``reach`` longer, into (tiles, tile + reach)."""
        return self._tiles(sequence, dim, self.reach)

    def products(self, queries: Tensor, keys: Tensor) -> Tensor:
        """From (..., tile, D) and (..., D, tile + reach) to (..., tile, taps).

        The queries may be broadcast.
        """
        diagonal = indices(self.tile, keys) * (self.tile + self.reach + 1)
        band = diagonal[:, None] + indices(self.taps, keys) * self.step
        # torch's matmul would freeze each size that is 1 in the example, as it broadcasts.
        shape = (*keys.shape[:-2], self.tile, keys.size(-1))
        return take(node("MatMul", [queries, keys], keys.dtype, shape).flatten(-2), -1, band)

    def joined(self, tiles: Tensor) -> Tensor:
        """From (..., tiles, tile) to (..., length)."""
        return take(tiles.flatten(-2), -1, indices(self.length, tiles))

    def _tiles(self, sequence: Tensor, dim: int, halo: int) -> Tensor:
        starts = indices((self.length + self.tile - 1) // self.tile, sequence) * self.tile
        positions = starts[:, None] + indices(self.tile + halo, sequence)
        # The last tile repeats the last position, and what comes of that is dropped.
        return take(sequence, dim, positions.clamp(max=self.length + halo - 1))
