"""Runs a package on inputs of stated shapes, for ``serving.add_signature``.

The arguments are the package, its device, and a file for the outputs' datatypes and ranks. The
inputs' part of the signature comes on stdin.
"""

import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from encoding_ops.serving import _DATATYPES

_DTYPES = {name: dtype for dtype, name in _DATATYPES.items()}


def _shapes_to_try(specs: list[dict[str, Any]]) -> Iterator[list[list[int]]]:
    """The smallest, though with no size under 2, and then with each symbol raised on its own."""
    sizes = [size for spec in specs for size in spec["shape"]]
    smallest = dict.fromkeys((size["symbol"] for size in sizes), 0)
    for size in sizes:
        if symbol := size["symbol"]:
            needed = math.ceil((max(size["least"], 2) - size["offset"]) / size["scale"])
            smallest[symbol] = max(smallest[symbol], needed)

    def value(size: dict[str, Any], raised: str) -> int:
        steps = smallest[size["symbol"]] + (size["symbol"] == raised)
        return int(size["scale"] * steps + size["offset"])

    for raised in ["", *filter(None, smallest)]:
        if not raised or all(value(size, raised) <= size["most"] for size in sizes):
            yield [[value(size, raised) for size in spec["shape"]] for spec in specs]


def _followed_by(filling: float, shape: list[int], dtype: torch.dtype, device: str) -> Tensor:
    """Random floats or zero indices, at the start of a larger buffer."""
    count = math.prod(shape)
    buffer = torch.full([4 * count], filling if dtype.is_floating_point else 0, dtype=dtype)
    buffer[:count] = torch.rand(count)
    return buffer.to(device)[:count].view(shape)


def _main(path: str, device: str, report: str) -> None:
    # The package then checks the dtypes, the fixed sizes, the lower bounds and the strides.
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or loading would need a compiler, to probe it
    specs = json.load(sys.stdin)
    dtypes = [_DTYPES[spec["datatype"]] for spec in specs]
    loader = torch._inductor.aoti_load_package(path).loader

    def run(shapes: list[list[int]], filling: float) -> list[Tensor]:
        torch.manual_seed(0)
        inputs = zip(shapes, dtypes, strict=True)
        return list(loader.run([_followed_by(filling, *each, device) for each in inputs]))

    for shapes in _shapes_to_try(specs):
        print(f"with the shapes {shapes}", file=sys.stderr, flush=True)
        # It does not check that sizes agree, but then the NaNs beyond an input reach an output.
        outputs = run(shapes, 0)
        for clean, padded in zip(outputs, run(shapes, math.nan), strict=True):
            if padded.isnan().sum() > clean.isnan().sum():
                sys.exit("it reads beyond an input: sizes that must agree need the same Dim")
    described = [(_DATATYPES[output.dtype], output.dim()) for output in outputs]
    Path(report).write_text(json.dumps(described))


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except RuntimeError as error:
        sys.exit(str(error))
