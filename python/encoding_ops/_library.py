"""Finds and loads the compiled library. This module can be imported without torch."""

import json
import shlex
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

_LIBRARY = Path("lib", "libencoding_ops.so")
_PACKAGE = Path(__file__).resolve().parent
# Only the release wheel has this folder, with an installed tree for each torch.
_BUILDS = _PACKAGE / "builds"


def library_path() -> str:
    """The path of ``libencoding_ops.so``."""
    return str(_prefix() / _LIBRARY)


def cmake_prefix_path() -> str:
    """What to add to ``CMAKE_PREFIX_PATH`` for ``find_package(EncodingOps)``."""
    return str(_prefix())


def build_info() -> dict[str, Any]:
    """What the library was built with.

    Returns:
        A dictionary with the keys "version", "torch", "cxx11_abi", "compiler", "cuda" and
        "cuda_architectures". "cuda" is None if the library has no CUDA kernels.
    """
    info: dict[str, Any] = json.loads((_prefix() / "lib" / "build_info.json").read_text())
    return info


def load() -> None:
    """Registers the operators, or raises an ImportError that says how to make that possible."""
    try:
        built = build_info()
    except (OSError, ValueError):
        raise ImportError(
            f"encoding_ops has no compiled library in {_prefix()}. Build it:\n  {rebuild_command()}"
        ) from None
    torch = _import_torch(_same_minor(built["torch"]))

    # The dynamic loader would only name a missing symbol, or notice nothing and crash later.
    _check_torch(built, str(torch.__version__), torch.compiled_with_cxx11_abi())
    try:
        torch.ops.load_library(library_path())
    except OSError as error:
        raise ImportError(
            f"encoding_ops, built for torch {built['torch']} with {built['compiler']}, does not "
            f"load under torch {torch.__version__}: {error.__cause__ or error}\n"
            f"Build it again on this machine:\n  {rebuild_command()}"
        ) from None


def rebuild_command() -> str:
    """The shell command that builds this package again for the torch that is installed."""
    python = shlex.quote(sys.executable)
    setup = _PACKAGE.parent.parent / "scripts" / "setup"
    if _installation() == _PACKAGE and _PACKAGE.parent.name == "python" and setup.exists():
        return f"PYTHON={python} {shlex.quote(str(setup))}"
    return f"{python} -m pip install --force-reinstall --no-deps --no-cache-dir {_source()}"


def _installation() -> Path:
    """The package's folder, or the second one in which an editable install keeps its library."""
    folders = (Path(folder).resolve() for folder in sys.modules["encoding_ops"].__path__)
    return next((f for f in folders if f != _PACKAGE and (f / _LIBRARY).exists()), _PACKAGE)


@cache
def _prefix() -> Path:
    """The folder with lib and include."""
    if not _BUILDS.is_dir():
        return _installation()
    torch = _import_torch("torch")
    abi = int(torch.compiled_with_cxx11_abi())
    prefix = _BUILDS / f"torch{_minor(torch.__version__)}-abi{abi}"
    if not prefix.is_dir():
        raise ImportError(
            f"This wheel of encoding_ops has no library for torch {torch.__version__} with C++11 "
            f"ABI {abi}. Build one from source:\n  {rebuild_command()}"
        )
    return prefix


def _import_torch(requirement: str) -> ModuleType:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise ImportError(
            f"encoding_ops needs torch, but importing it failed: {error}\n"
            f"Install it:\n  {_install_command(requirement)}"
        ) from error
    return torch


def _check_torch(built: dict[str, Any], version: str, cxx11_abi: bool) -> None:
    if _minor(built["torch"]) != _minor(version):
        raise ImportError(
            f"encoding_ops was built for torch {built['torch']}, but torch {version} is installed."
            f" Build it again:\n  {rebuild_command()}\n"
            f"or go back to that torch:\n  {_install_command(_same_minor(built['torch']))}"
        )
    if built["cxx11_abi"] != cxx11_abi:
        raise ImportError(
            f"encoding_ops was built for torch {built['torch']} with C++11 ABI "
            f"{built['cxx11_abi']}, but the installed torch {version} has C++11 ABI "
            f"{int(cxx11_abi)}. Build it again:\n  {rebuild_command()}"
        )


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _same_minor(version: str) -> str:
    return f"torch=={_minor(version)}.*"


def _install_command(requirement: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", requirement])


def _source() -> str:
    """What the installer built this package from, as it recorded that (PEP 610)."""
    for record in _installation().parent.glob("encoding_ops-*.dist-info/direct_url.json"):
        origin = json.loads(record.read_text())
        if vcs := origin.get("vcs_info"):
            return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
        if not origin["url"].endswith(".whl"):
            editable = origin.get("dir_info", {}).get("editable")
            return ("-e " if editable else "") + shlex.quote(origin["url"])
    return "/path/to/the/encoding-ops/source"
