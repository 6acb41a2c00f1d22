"""Makes AOTInductor packages whose inputs encoding-server can check. See docs/serving.md."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from encoding_ops._shape_guards import shape_guards

__all__ = ["add_signature", "package"]

_SIGNATURE_KEY = "encoding_ops.signature"  # server/runtime/package_model.cpp reads it
_UNBOUNDED = 2**63 - 1
_DATATYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
}


def package(program: ExportedProgram, path: str | os.PathLike[str]) -> None:
    """``aoti_compile_and_package``, which also records the names, dtypes and shapes of the tensors.

    Compiled code trusts the shapes that it is given, and reads out of bounds if they are wrong.
    With this record the server refuses such a request. The package still loads anywhere else.

    Args:
        program: From ``torch.export.export``, with contiguous example inputs on the device that
            will serve it. It must return only tensors, and write to no buffer or parameter.
        path: Ends in ``.pt2``.
    """
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    # Export has made constants of the other arguments.
    inputs = {
        name: values[name]
        for name in program.graph_signature.user_inputs
        if isinstance(name, str) and isinstance(values.get(name), torch.Tensor)
    }
    for name, example in inputs.items():
        if not example.is_contiguous():
            raise ValueError(
                f"package: the example of '{name}' must be contiguous, as requests are"
            )
    results = [values.get(name) for name in program.graph_signature.user_outputs]
    outputs = dict(zip(_output_names(program), results, strict=True))
    signature: dict[str, Any] = {
        "inputs": [_describe(program, *item) for item in inputs.items()],
        "outputs": [_describe(program, *item) for item in outputs.items()],
        "is_stateless": True,
    }
    # Only a functional graph lists what it writes to.
    for spec in program.run_decompositions({}).graph_signature.output_specs:
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            raise ValueError(
                f"package: the program writes to '{spec.target}', so one request would change the "
                "next. Export it in eval mode, or have it take and return its state."
            )
    # That has traced it again, which gives a program from a file its guards back.
    signature["guards"] = shape_guards(inputs)
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=os.fspath(path),
        inductor_configs={"aot_inductor.metadata": {_SIGNATURE_KEY: json.dumps(signature)}},
    )


def add_signature(
    path: str | os.PathLike[str], inputs: Mapping[str, tuple[torch.dtype, Sequence[Any]]]
) -> None:
    """Adds the record of :func:`package` to a package that torch alone has made.

    It first runs the package in another process, to check the shapes and learn the outputs, so this
    machine must be able to run it. See docs/serving.md#packages.

    Args:
        path: The package. It is replaced in one step, or not at all.
        inputs: The name, dtype and shape of each input tensor, in order. A size is an ``int``, or a
            ``torch.export.Dim`` with the bounds that it had at export. Sizes that must agree share
            a ``Dim``, or are derived from one, as in ``2 * frames + 1``.
    """
    specs = [_stated_input(name, *stated) for name, stated in inputs.items()]
    file = Path(path).resolve()
    with zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise ValueError(f"add_signature: {path} is damaged, in {damaged}")
        metadata = {
            name: json.loads(archive.read(name))
            for name in archive.namelist()
            if "data/aotinductor/model/" in name and name.endswith("_metadata.json")
        }
        if not metadata:
            raise ValueError(f"add_signature: {path} is not an AOTInductor package")
        device = next(iter(metadata.values()))["AOTI_DEVICE_KEY"]
        signature = {"inputs": specs, "outputs": _outputs_of_trial(file, device, specs)}
        record = {_SIGNATURE_KEY: json.dumps(signature)}
        _rewrite(file, archive, {name: json.dumps(old | record) for name, old in metadata.items()})


def _stated_input(name: str, dtype: torch.dtype, shape: Sequence[Any]) -> dict[str, Any]:
    if dtype not in _DATATYPES:
        raise ValueError(f"add_signature: '{name}' must have a dtype that the server supports")
    sizes = []
    for size in shape:
        if isinstance(size, int) and size >= 0:
            sizes.append(_size("", 0, size))
        elif all(hasattr(size, field) for field in ("__name__", "min", "max")):
            root, formula = getattr(size, "root", size), getattr(size, "fn", lambda value: value)
            offset = formula(0)
            sizes.append(_size(root.__name__, formula(1) - offset, offset, size.min, size.max))
        else:
            raise ValueError(
                f"add_signature: each size of '{name}' must be an int from 0 up or a named "
                f"torch.export.Dim, got {size!r}"
            )
    return {"name": name, "datatype": _DATATYPES[dtype], "shape": sizes}


def _outputs_of_trial(file: Path, device: str, specs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """In a process of its own, since a wrong shape can crash it."""
    with tempfile.NamedTemporaryFile("r") as report:
        trial = subprocess.run(
            [sys.executable, "-m", "encoding_ops._package_trial", file, device, report.name],
            input=json.dumps(specs),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if trial.returncode != 0:
            raise ValueError(
                f"add_signature: {file} does not run with the stated inputs:\n{trial.stderr}"
            )
        return [
            {"name": f"OUTPUT__{i}", "datatype": datatype, "shape": [_size("any", 1, 0)] * rank}
            for i, (datatype, rank) in enumerate(json.load(report))
        ]


def _rewrite(file: Path, archive: zipfile.ZipFile, replacements: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        with draft.open("wb") as stream:
            with zipfile.ZipFile(stream, "w") as copy:
                for entry in archive.infolist():
                    if entry.filename in replacements:
                        copy.writestr(entry.filename, replacements[entry.filename])
                        continue
                    header = zipfile.ZipInfo(entry.filename)
                    header.file_size = entry.file_size  # which decides on Zip64
                    with archive.open(entry) as source, copy.open(header, "w") as target:
                        shutil.copyfileobj(source, target)
            stream.flush()
            os.fsync(stream.fileno())
        shutil.copymode(file, draft)
        draft.replace(file)


def _output_names(program: ExportedProgram) -> list[str]:
    numbered = [f"OUTPUT__{i}" for i in range(len(program.graph_signature.user_outputs))]
    result = program.call_spec.out_spec.unflatten(numbered)
    if isinstance(result, dict) and list(result.values()) == numbered:
        return [str(key) for key in result]
    return numbered


def _describe(program: ExportedProgram, name: str, tensor: object) -> dict[str, Any]:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _DATATYPES:
        raise ValueError(f"package: '{name}' must be a tensor of a dtype that the server supports")
    shape = [_dimension(program, size) for size in tensor.shape]
    return {"name": name, "datatype": _DATATYPES[tensor.dtype], "shape": shape}


def _dimension(program: ExportedProgram, size: int | torch.SymInt) -> dict[str, Any]:
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return _size("", 0, int(size))
    offset, term = size.node.expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    bounds = program.range_constraints.get(size.node.expr)
    lower, upper = (0, _UNBOUNDED) if bounds is None else (bounds.lower, bounds.upper)
    return _size(str(symbol), int(scale), int(offset), lower, upper)


def _size(
    symbol: str, scale: int, offset: int, lower: int = 0, upper: int = _UNBOUNDED
) -> dict[str, Any]:
    """The size ``scale * symbol + offset``. A bound may be sympy's, and so infinite."""
    # A bound of 2 only keeps export from specializing. The program serves 1 too.
    least = 1 if lower == 2 else int(max(lower, 0))
    most = int(min(upper, _UNBOUNDED))
    return {"symbol": symbol, "scale": scale, "offset": offset, "least": least, "most": most}
