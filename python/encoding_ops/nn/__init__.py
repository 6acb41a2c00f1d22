"""The operators as layers."""

from encoding_ops.nn.syncbn import PlainBatchNorm, SyncBatchNorm

__all__ = ["PlainBatchNorm", "SyncBatchNorm"]
