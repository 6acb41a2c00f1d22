"""Makes our layers leaves for torch.fx, as torch's own are.

FX traces through every module outside ``torch.nn``. That would fix a layer's mode and process group
for good, and take its buffers for constants.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy, Tracer
from torch.fx.proxy import TraceError


class Leaf(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor:  # the usual call, quickly
            return super().__call__(args[0])
        tracer = None if torch.compiler.is_compiling() else _tracer_in((*args, *kwargs.values()))
        if tracer is None:
            return super().__call__(*args, **kwargs)

        def record(*args: object, **kwargs: object) -> object:
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)

        # Through the tracer, which keeps track of the module that each node belongs to.
        return tracer.call_module(self, record, args, kwargs)


def _tracer_in(values: Iterable[object]) -> Tracer | None:
    for value in values:
        if type(value) is Tensor:
            continue
        if isinstance(value, Proxy):
            return cast(Tracer, value.tracer)
        inner = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list | tuple) and (tracer := _tracer_in(cast(Any, inner))):
            return tracer
    return None


def refuse_to_trace(layer: nn.Module, input: object) -> None:
    """For a ``forward`` that depends on the mode. FX enters it if the layer is the root."""
    if isinstance(input, Proxy):
        raise TraceError(
            f"{type(layer).__name__}: tracing its forward would fix its train or eval mode. "
            "Trace a module that calls the layer, such as torch.nn.Sequential(layer)."
        )
