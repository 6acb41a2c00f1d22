"""Fast TorchScript custom operators for computer vision.

Importing this package loads ``libencoding_ops.so``, which registers ``torch.ops.encoding``.
Nothing is compiled or written.
"""

from encoding_ops import _command_line  # isort: skip (it must come before torch)
from encoding_ops import _library, compat
from encoding_ops._library import build_info, cmake_prefix_path, library_path

__version__ = "0.2.0"

__all__ = [
    "batch_norm_act",
    "build_info",
    "cmake_prefix_path",
    "compat",
    "convert_sync_batchnorm",
    "functional",
    "library_path",
    "nn",
    "optimization_report",
    "optimize",
    "revert_sync_batchnorm",
    "unoptimize",
]


try:
    _library.load()
except ImportError:
    if not _command_line.IS_OURS:  # the doctor has to start, and reports the error itself
        raise
else:
    from encoding_ops import _flops, _onnx, functional, nn
    from encoding_ops._optimize import optimization_report, optimize, unoptimize
    from encoding_ops.nn.conversion import convert_sync_batchnorm, revert_sync_batchnorm
    from encoding_ops.nn.fusion import batch_norm_act

    _flops.register()
    _onnx.register()
