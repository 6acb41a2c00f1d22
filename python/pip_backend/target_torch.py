"""Finds the torch to build for, from inside an installer's build environment."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

# Importing torch would take seconds. The first path entry is the current folder.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata, importlib.util
print(importlib.util.find_spec("torch").submodule_search_locations[0])
print(importlib.metadata.version("torch"))
"""

_NO_TORCH = """\
encoding-ops is compiled for your torch, and the build sees none. Install torch first:
  pip install torch
If you have it, then the build's isolation hides it, as uv's does. Install scikit-build-core, and \
add --no-build-isolation."""


@dataclass(frozen=True)
class Torch:
    folder: str
    version: str

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])


@cache
def find_torch() -> Torch:
    """Ends the build if there is none that will do."""
    # pip builds with the user's interpreter, and hides its packages by these two variables alone.
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    unhidden = {name: value for name, value in os.environ.items() if name not in isolation}
    torch = _torch_under(os.environ) or _torch_under(unhidden) or sys.exit(_NO_TORCH)
    if tuple(map(int, torch.minor.split("."))) < (2, 6):
        sys.exit(f"encoding-ops needs torch 2.6 or newer, but {torch.version} is installed.")
    return torch


def _torch_under(environment: Mapping[str, str]) -> Torch | None:
    result = subprocess.run(
        [sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True
    )
    return Torch(*result.stdout.splitlines()[-2:]) if result.returncode == 0 else None
