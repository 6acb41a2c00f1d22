"""The operators as layers."""

from encoding_ops.nn.context import ContextEncoding
from encoding_ops.nn.encoding import Encoding, EncodingCosine, EncodingDrop
from encoding_ops.nn.rectification import RFConv2d
from encoding_ops.nn.syncbn import PlainBatchNorm, SyncBatchNorm

__all__ = [
    "ContextEncoding",
    "Encoding",
    "EncodingCosine",
    "EncodingDrop",
    "PlainBatchNorm",
    "RFConv2d",
    "SyncBatchNorm",
]
