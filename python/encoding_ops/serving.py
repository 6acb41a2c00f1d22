"""Makes AOTInductor packages whose inputs encoding-server can check. See docs/serving.md."""

import json
import os
from typing import Any

import torch
from torch.export import ExportedProgram

__all__ = ["package"]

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
            will serve it. It must return only tensors.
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
    signature = {
        "inputs": [_describe(program, *item) for item in inputs.items()],
        "outputs": [_describe(program, *item) for item in outputs.items()],
    }
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=os.fspath(path),
        inductor_configs={"aot_inductor.metadata": {_SIGNATURE_KEY: json.dumps(signature)}},
    )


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
    """The size as ``scale * symbol + offset``, and its bounds."""
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return {"symbol": "", "scale": 0, "offset": int(size), "least": 0, "most": _UNBOUNDED}
    offset, term = size.node.expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    least, most = 0, _UNBOUNDED
    if (bounds := program.range_constraints.get(size.node.expr)) is not None:
        # A bound of 2 only keeps export from specializing. The program serves 1 too.
        least = 1 if bounds.lower == 2 else int(max(bounds.lower, 0))
        most = int(min(bounds.upper, _UNBOUNDED))
    terms = {"symbol": str(symbol), "scale": int(scale), "offset": int(offset)}
    return {**terms, "least": least, "most": most}
