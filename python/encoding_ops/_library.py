"""Finds and loads the compiled library."""

import json
from pathlib import Path
from typing import Any

import torch

_PREFIX = Path(__file__).resolve().parent


def library_path() -> str:
    """The path of ``libencoding_ops.so``."""
    return str(_PREFIX / "lib" / "libencoding_ops.so")


def cmake_prefix_path() -> str:
    """What to add to ``CMAKE_PREFIX_PATH`` for ``find_package(EncodingOps)``."""
    return str(_PREFIX)


def build_info() -> dict[str, Any]:
    """What the library was built with. ``"cuda"`` is None if it has no CUDA kernels."""
    info: dict[str, Any] = json.loads((_PREFIX / "lib" / "build_info.json").read_text())
    return info


def load() -> None:
    if hasattr(torch.ops.encoding, "syncbn_forward"):
        return  # a second copy would abort the process
    if not Path(library_path()).exists():
        raise ImportError(
            f"encoding_ops is not built: {library_path()} is missing. "
            "Run scripts/setup, or install the package with pip."
        )
    torch.ops.load_library(library_path())
