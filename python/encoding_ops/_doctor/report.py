"""Tries the library on each device, and puts the findings into words."""

import textwrap
from typing import Any

from encoding_ops import _library
from encoding_ops._doctor import machine

_LABELS = {
    "version": "encoding-ops",
    "python": "Python",
    "cxx11_abi": "C++11 ABI",
    "torch_cuda": "torch's CUDA",
    "cuda": "CUDA toolkit",
    "cuda_architectures": "architectures",
    "driver_cuda": "driver's CUDA",
    "gpus": "GPUs",
    "cpu": "CPU",
}


def examine() -> dict[str, Any]:
    """The findings, as ``--json`` prints them. A check's ``error`` holds the remedy."""
    try:
        built = {**_library.build_info(), "library": _library.library_path()}
    except (ImportError, OSError, ValueError):
        built = None
    present = machine.describe()
    try:
        _library.load()
    except ImportError as error:
        errors: dict[str, str | None] = {"import": str(error)}
    else:
        errors = {"import": None, "cpu": _try_operator("cpu"), **_try_gpus(present)}
    checks = [{"name": name, "ok": not error, "error": error} for name, error in errors.items()]
    return {"ok": not any(errors.values()), "built": built, "present": present, "checks": checks}


def as_text(findings: dict[str, Any]) -> str:
    lines = []
    for title, facts in (("Built with", findings["built"]), ("Present", findings["present"])):
        if facts is not None:
            lines += [title, *(_row(_LABELS.get(key, key), value) for key, value in facts.items())]
    lines.append("Checks")
    for check in findings["checks"]:
        lines.append(_row(check["name"], "ok" if check["ok"] else "FAILED"))
        if check["error"]:
            lines.append(textwrap.indent(check["error"], "    "))
    return "\n".join(lines)


def _row(label: str, value: object) -> str:
    if isinstance(value, list):
        words = (v if isinstance(v, str) else f"{v['name']} ({v['capability']})" for v in value)
        value = ", ".join(words) or None
    return f"  {label:15}{'none' if value is None else value}"


def _try_gpus(present: dict[str, Any]) -> dict[str, str | None]:
    import torch

    if present["torch_cuda"] is None:
        return {}  # this torch makes no CUDA tensors, so nothing can go wrong with them
    usable = torch.cuda.device_count() if present["gpus"] and torch.cuda.is_available() else 0
    errors = {}
    for index, gpu in enumerate(present["gpus"]):
        errors[f"cuda:{index}"] = (
            _try_operator(f"cuda:{index}")
            if index < usable
            else f"torch cannot use this {gpu['name']}. torch is built for CUDA "
            f"{present['torch_cuda']}, and the driver supports CUDA {present['driver_cuda']}. "
            "Update the driver, or install a build of torch for the driver's CUDA."
        )
    return errors


def _try_operator(device: str) -> str | None:
    import torch

    try:
        x = torch.tensor([[1.0], [3.0]], device=device)
        results = [result.item() for result in torch.ops.encoding.moments(x)]
    except RuntimeError as error:
        return str(error)
    if results != [2.0, 5.0]:
        return (
            f"The moments of 1 and 3 came out as {results}, not 2 and 5. "
            f"Build the library again:\n  {_library.rebuild_command()}"
        )
    return None
