"""The operators as typed, scriptable functions."""

from encoding_ops.functional.cost_volumes import correlation, flownet_correlation, local_correlation
from encoding_ops.functional.encoding import aggregate, encode, scaled_l2
from encoding_ops.functional.rectification import rectify
from encoding_ops.functional.syncbn import moments, syncbn_forward, syncbn_forward_
from encoding_ops.functional.warping import channelnorm, resample2d

__all__ = [
    "aggregate",
    "channelnorm",
    "correlation",
    "encode",
    "flownet_correlation",
    "local_correlation",
    "moments",
    "rectify",
    "resample2d",
    "scaled_l2",
    "syncbn_forward",
    "syncbn_forward_",
]
