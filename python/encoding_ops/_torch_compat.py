"""The calls into torch whose form depends on its version."""

import sys

import torch

_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_HAS_EXPORT_QUERY = hasattr(torch.compiler, "is_exporting")


def is_exporting() -> bool:
    """Whether torch.export is tracing, as opposed to torch.compile or nothing."""
    if _HAS_EXPORT_FLAG:  # in some versions the query answers True under torch.compile as well
        return torch.compiler._is_exporting_flag
    if _HAS_EXPORT_QUERY:
        return torch.compiler.is_exporting()
    if torch.compiler.is_dynamo_compiling():  # torch 2.6
        return _dynamo_is_exporting()
    return torch.compiler.is_compiling()


def is_exporting_to_onnx() -> bool:
    """An older torch cannot tell. Its exporter then meets our operators, and refuses them."""
    onnx = sys.modules.get("torch.onnx")  # a compiler should not pay for importing it
    return onnx is not None and hasattr(onnx, "ops") and bool(onnx.is_in_onnx_export())


def is_recording_graph() -> bool:
    """Whether a compiler or tracer may keep the calls that are made now, to run them later."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0  # as under make_fx


under_torch_func = torch._C._are_functorch_transforms_active


def _dynamo_is_exporting() -> bool:
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)


# What torch.compiler.assume_constant_result does, without its second of importing.
vars(_dynamo_is_exporting)["_dynamo_marked_constant"] = True
