"""Lets ``torch.onnx.export(..., dynamo=True)`` write our operators as standard ONNX ones.

The exporter discovers no plug-ins, but it functionalizes the program before it translates it. A
rule for that mode replaces each of our operators there, and only during an ONNX export. An entry
in torch's table of decompositions would also reach Inductor and fake tensors.

The mode lies below our Autograd kernels, so it meets the inner operators that those call.
"""

# ruff: noqa: ANN401 (the arguments are those of any operator)

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from encoding_ops._onnx.table import REWRITES, TRANSLATIONS
from encoding_ops._torch_compat import is_exporting_to_onnx

_LIBRARY = torch.library.Library("encoding", "FRAGMENT")


def register() -> None:
    for name in REWRITES | TRANSLATIONS:
        torch.library.register_torch_dispatch(
            f"encoding::{name}", FunctionalTensorMode, _rule, lib=_LIBRARY
        )


def _rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not is_exporting_to_onnx():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        if op._opname in REWRITES:
            return REWRITES[op._opname](*args, **kwargs)
        translated = TRANSLATIONS[op._opname](*args, **kwargs)

    # The operator's own call gives the dtypes and layouts, and the outputs that only backward
    # reads. It is dead code unless the model uses one of those, which is then refused by name.
    original = mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        if isinstance(original, Tensor):
            return _like(original, translated)
        leading = (translated,) if isinstance(translated, Tensor) else translated
        return *map(_like, original, leading), *original[len(leading) :]


def _like(original: Tensor, result: Tensor) -> Tensor:
    """The program's later views were recorded for the original's strides."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports sympy

    is_one = [statically_known_true(stride == 1) for stride in original.stride()]
    if len(is_one) < 3 or is_one[-1] or not is_one[1]:
        return result.to(original.dtype).clone(memory_format=torch.contiguous_format)
    channels_last = result.to(original.dtype).movedim(1, -1)
    return channels_last.clone(memory_format=torch.contiguous_format).movedim(-1, 1)
