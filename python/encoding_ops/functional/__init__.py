"""The operators as typed, scriptable functions."""

from encoding_ops.functional.boxes import batched_nms, match_anchors, nms, nms_mask
from encoding_ops.functional.cost_volumes import correlation, flownet_correlation, local_correlation
from encoding_ops.functional.deformable import deform_conv2d, ms_deform_attn
from encoding_ops.functional.encoding import aggregate, encode, scaled_l2
from encoding_ops.functional.interpolation import (
    depth_flow_projection,
    filter_interpolation,
    flow_projection,
    flow_warp,
    min_depth_flow_projection,
    separable_conv,
    separable_conv_flow,
    softsplat,
)
from encoding_ops.functional.pooling import (
    multiscale_roi_align,
    roi_align,
    roi_crop,
    roi_pool,
    roi_sample,
)
from encoding_ops.functional.rectification import rectify
from encoding_ops.functional.syncbn import moments, syncbn_forward, syncbn_forward_
from encoding_ops.functional.warping import channelnorm, resample2d

__all__ = [
    "aggregate",
    "batched_nms",
    "channelnorm",
    "correlation",
    "deform_conv2d",
    "depth_flow_projection",
    "encode",
    "filter_interpolation",
    "flow_projection",
    "flow_warp",
    "flownet_correlation",
    "local_correlation",
    "match_anchors",
    "min_depth_flow_projection",
    "moments",
    "ms_deform_attn",
    "multiscale_roi_align",
    "nms",
    "nms_mask",
    "rectify",
    "resample2d",
    "roi_align",
    "roi_crop",
    "roi_pool",
    "roi_sample",
    "scaled_l2",
    "separable_conv",
    "separable_conv_flow",
    "softsplat",
    "syncbn_forward",
    "syncbn_forward_",
]
