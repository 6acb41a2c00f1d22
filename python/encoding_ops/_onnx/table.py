"""What each operator becomes.

A translation takes the operator's arguments, which have been checked, and has its defaults. It
returns the leading outputs, in any floating dtype and layout.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from encoding_ops._onnx import cost_volumes, grids, lookup, nms, pooling, rectify, separable, syncbn
from encoding_ops._onnx.primitives import refuse


def _composite(name: str) -> Callable[..., Any]:
    """The operator's formula in stock ATen operators, which the library holds."""
    return lambda *arguments: getattr(torch.ops.encoding_aten, name)(*arguments)


def _match_anchors(*_: object) -> NoReturn:
    refuse("match_anchors", "it makes the targets for training")


_BY_COMPOSITE = (
    "moments",
    "encode",
    "_encode_wide",
    "_encode_train",
    "scaled_l2",
    "_scaled_l2_wide",
    "aggregate",
    "_aggregate_wide",
    "channelnorm",
    "filter_interpolation",
    "softsplat",
    "_softsplat",
    "flow_projection",
    "depth_flow_projection",
    "min_depth_flow_projection",
    "_project_flow",
    "separable_conv_flow",
    "_separable_conv_flow",
    "ms_deform_attn",
    "deform_conv2d",
)

TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **{name: _composite(name) for name in _BY_COMPOSITE},
    "_syncbn_eval": syncbn.evaluate,
    "_syncbn_train": syncbn.train,
    "rectify": rectify.rectify,
    "correlation": cost_volumes.correlation,
    "flownet_correlation": cost_volumes.flownet_correlation,
    "local_correlation": lookup.local_correlation,
    "separable_conv": separable.separable_conv,
    "resample2d": grids.resample2d,
    "flow_warp": grids.flow_warp,
    "roi_crop": grids.roi_crop,
    "roi_align": pooling.roi_align,
    "multiscale_roi_align": pooling.multiscale_roi_align,
    "roi_sample": pooling.roi_sample,
    "roi_pool": pooling.roi_pool,
    "nms_mask": nms.nms_mask,
    "match_anchors": _match_anchors,
}

# These call one of the operators above, and return all that their own schemas do.
REWRITES: dict[str, Callable[..., Any]] = {
    "_syncbn_eval_inplace": syncbn.evaluate_in_place,
    "_syncbn_train_inplace": syncbn.train_in_place,
    "_rectify_inplace": rectify.rectify_in_place,
    "nms": nms.nms,
}
