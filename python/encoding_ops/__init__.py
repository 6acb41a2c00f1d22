"""Fast TorchScript custom operators for computer vision.

Importing this package loads ``libencoding_ops.so``, which registers ``torch.ops.encoding``.
Nothing is compiled or written.
"""

from encoding_ops import _library, functional, nn
from encoding_ops._library import build_info, cmake_prefix_path, library_path
from encoding_ops.nn.conversion import convert_sync_batchnorm, revert_sync_batchnorm

__version__ = "0.1.0"

__all__ = [
    "build_info",
    "cmake_prefix_path",
    "convert_sync_batchnorm",
    "functional",
    "library_path",
    "nn",
    "revert_sync_batchnorm",
]

_library.load()
