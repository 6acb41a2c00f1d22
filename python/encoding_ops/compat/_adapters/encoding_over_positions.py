"""The Encoding layers up to PyTorch-Encoding 0.4, which take the softmax over the positions."""

from encoding_ops.compat._adapters import encoding


class Encoding(encoding.Encoding):
    _SOFTMAX_DIM = 1


class EncodingDrop(encoding.EncodingDrop):
    _SOFTMAX_DIM = 1
