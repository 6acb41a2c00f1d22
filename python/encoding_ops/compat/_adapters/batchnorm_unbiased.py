"""The layers of ``encoding.nn.syncbn`` up to 0.5 and in FastFCN, which store unbiased variances."""

from torch import nn

from encoding_ops.compat._adapters.batchnorm import AffineFourth


class SyncBatchNorm(AffineFourth):
    _UNBIASED = True


class BatchNorm1d(SyncBatchNorm):
    _TORCH_CLASS = nn.BatchNorm1d


class BatchNorm2d(SyncBatchNorm):
    pass


class BatchNorm3d(SyncBatchNorm):
    _TORCH_CLASS = nn.BatchNorm3d
