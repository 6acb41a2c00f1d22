"""What is present on this machine. A thing that is absent is None."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, TypedDict

_CAPABILITY_ATTRIBUTES = (75, 76)  # the driver's numbers for its major and minor part


class Gpu(TypedDict):
    name: str
    capability: str


def describe() -> dict[str, Any]:
    driver, gpus = _driver_and_gpus()
    return {
        "python": platform.python_version(),
        **_torch(),
        "compiler": _version_of(os.environ.get("CXX", "c++"), r"(.+)"),
        "cuda": _version_of(_nvcc(), r"V(\d+\.[\d.]+)"),
        "driver_cuda": driver,
        "gpus": gpus,
        "cpu": _instruction_set(),
    }


def _torch() -> dict[str, Any]:
    try:
        import torch
    except (ImportError, OSError):
        return dict.fromkeys(["torch", "cxx11_abi", "torch_cuda"])
    return {
        "torch": str(torch.__version__),
        "cxx11_abi": int(torch.compiled_with_cxx11_abi()),
        "torch_cuda": torch.version.cuda,
    }


def _nvcc() -> str:
    """The one that a build would take."""
    if named := os.environ.get("CUDACXX"):
        return named
    if toolkit := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(toolkit, "bin")) or "nvcc"
    return shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


def _version_of(program: str, pattern: str) -> str | None:
    try:
        result = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(pattern, result.stdout)
    return match[1] if match else None


def _driver_and_gpus() -> tuple[str | None, list[Gpu]]:
    """From the driver itself: torch sees no GPU if it has no CUDA, or needs a newer driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, []

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    gpus = []
    for index in range(ask("cuDeviceGetCount") if driver.cuInit(0) == 0 else 0):
        device = ask("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        parts = [str(ask("cuDeviceGetAttribute", part, device)) for part in _CAPABILITY_ATTRIBUTES]
        gpus.append(Gpu(name=name.value.decode(), capability=".".join(parts)))
    version = ask("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}", gpus


def _instruction_set() -> str:
    """The architecture, and the extensions that our CPU kernels look for."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        flags = set()
    return " ".join([platform.machine(), *sorted(flags & {"avx2", "fma", "f16c"})])
