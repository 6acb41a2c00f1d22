"""Fast TorchScript custom operators for computer vision.

Importing this package loads ``libencoding_ops.so``, which registers ``torch.ops.encoding``.
Nothing is compiled or written.
"""

import sys

from encoding_ops import _library, compat
from encoding_ops._library import build_info, cmake_prefix_path, library_path

__version__ = "0.1.0"

__all__ = [
    "batch_norm_act",
    "build_info",
    "cmake_prefix_path",
    "compat",
    "convert_sync_batchnorm",
    "functional",
    "library_path",
    "nn",
    "revert_sync_batchnorm",
]


def _is_our_command_line() -> bool:
    """Whether Python imports us on its way to ``python -m encoding_ops``."""
    if sys.argv[:1] != ["-m"]:
        return False
    return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__


try:
    _library.load()
except ImportError:
    if not _is_our_command_line():  # the doctor has to start, and reports the error itself
        raise
else:
    from encoding_ops import functional, nn
    from encoding_ops.nn.conversion import convert_sync_batchnorm, revert_sync_batchnorm
    from encoding_ops.nn.fusion import batch_norm_act
