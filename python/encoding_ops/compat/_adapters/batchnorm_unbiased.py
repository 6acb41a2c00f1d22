"""The layers of ``encoding.nn.syncbn`` up to 0.5 and in FastFCN, which store unbiased variances."""

from encoding_ops.compat._adapters.batchnorm import AffineFourth


class SyncBatchNorm(AffineFourth):
    _UNBIASED = True


class BatchNorm1d(SyncBatchNorm):
    pass


class BatchNorm2d(SyncBatchNorm):
    pass


class BatchNorm3d(SyncBatchNorm):
    pass
