"""Finds the torch to build for, from inside an installer's build environment."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Importing torch would take seconds. The first path entry is the current folder.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata, importlib.util
print(importlib.util.find_spec("torch").submodule_search_locations[0])
print(importlib.metadata.version("torch"))
"""

_UV_REFUSAL = """\
encoding-ops: uv hides your torch from the build, and would then replace it. Run:
  uv pip install torch scikit-build-core
  uv pip install --no-build-isolation <this package>"""


@dataclass(frozen=True)
class _Process:
    program: str
    search_paths: dict[str, str]  # the environment variables that decide what Python imports
    folder: Path | None


@dataclass(frozen=True)
class Torch:
    folder: str
    version: str

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])


@cache
def find_torch() -> Torch | None:
    """The build environment's torch, or else that of the environment being installed into."""
    torch = _torch_of(sys.executable, os.environ) or _torch_of_installer()
    if torch and tuple(map(int, torch.minor.split("."))) < (2, 6):
        sys.exit(f"encoding-ops needs torch 2.6 or newer, but {torch.version} is installed.")
    return torch


def require_torch() -> Torch:
    return find_torch() or sys.exit(
        "encoding-ops: there is no torch to build for. Install it first, or isolate the build."
    )


def _torch_of_installer() -> Torch | None:
    """pip hides its environment from this process, but it is the parent, and runs in that one."""
    installer = _parent_process()
    name = Path(installer.program).name
    if name in ("uv", "uvx"):
        sys.exit(_UV_REFUSAL)
    python = installer.program if name.startswith("python") else sys.executable
    ours = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    return _torch_of(python, ours | installer.search_paths, installer.folder)


def _parent_process() -> _Process:
    parent = Path("/proc", str(os.getppid()))
    try:
        program = os.fsdecode((parent / "cmdline").read_bytes()).split("\0")[0]
        variables = os.fsdecode((parent / "environ").read_bytes()).split("\0")
    except OSError:
        return _Process(sys.executable, {}, None)
    search_paths = dict(v.split("=", 1) for v in variables if v.startswith(("PYTHON", "PATH=")))
    return _Process(program, search_paths, parent / "cwd")


def _torch_of(python: str, environment: Mapping[str, str], cwd: Path | None = None) -> Torch | None:
    result = subprocess.run(
        [python, "-c", _PROBE], env=environment, cwd=cwd, capture_output=True, text=True
    )
    return Torch(*result.stdout.splitlines()[-2:]) if result.returncode == 0 else None
