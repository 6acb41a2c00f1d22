"""The operators as typed, scriptable functions."""

from encoding_ops.functional.encoding import aggregate, encode, scaled_l2
from encoding_ops.functional.rectification import rectify
from encoding_ops.functional.syncbn import moments, syncbn_forward, syncbn_forward_

__all__ = [
    "aggregate",
    "encode",
    "moments",
    "rectify",
    "scaled_l2",
    "syncbn_forward",
    "syncbn_forward_",
]
