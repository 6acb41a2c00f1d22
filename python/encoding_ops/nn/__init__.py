"""The operators as layers."""

from encoding_ops.nn.context import ContextEncoding
from encoding_ops.nn.cost_volumes import FlowNetCorrelation, SpatialCorrelationSampler
from encoding_ops.nn.deformable import DeformConv2d, MSDeformAttn
from encoding_ops.nn.encoding import Encoding, EncodingCosine, EncodingDrop
from encoding_ops.nn.interpolation import (
    DepthFlowProjection,
    FilterInterpolation,
    FlowProjection,
    FlowWarp,
    MinDepthFlowProjection,
    SeparableConv,
    SeparableConvFlow,
    SoftSplat,
)
from encoding_ops.nn.pooling import MultiScaleRoIAlign, RoIAlign, RoICrop, RoIPool
from encoding_ops.nn.pyramid import CorrelationPyramid
from encoding_ops.nn.rectification import RFConv2d
from encoding_ops.nn.syncbn import PlainBatchNorm, SyncBatchNorm
from encoding_ops.nn.warping import ChannelNorm, Resample2d

__all__ = [
    "ChannelNorm",
    "ContextEncoding",
    "CorrelationPyramid",
    "DeformConv2d",
    "DepthFlowProjection",
    "Encoding",
    "EncodingCosine",
    "EncodingDrop",
    "FilterInterpolation",
    "FlowNetCorrelation",
    "FlowProjection",
    "FlowWarp",
    "MSDeformAttn",
    "MinDepthFlowProjection",
    "MultiScaleRoIAlign",
    "PlainBatchNorm",
    "RFConv2d",
    "Resample2d",
    "RoIAlign",
    "RoICrop",
    "RoIPool",
    "SeparableConv",
    "SeparableConvFlow",
    "SoftSplat",
    "SpatialCorrelationSampler",
    "SyncBatchNorm",
]
