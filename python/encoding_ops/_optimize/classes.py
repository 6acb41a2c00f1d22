"""An optimized module's class: a subclass of the same name that has the rewritten methods.

A method on the instance would not do. Copies and the replicas of ``DataParallel`` would go on
calling the original's.
"""

# ruff: noqa: ANN401 (mypy takes a module's class for unhashable, and these are cached by it)

import functools
import inspect
from types import FunctionType
from typing import Any, SupportsIndex

from torch import nn

from encoding_ops._optimize import methods

# The name of each rewritten method, and whether it fuses or only has functions substituted.
Plan = tuple[tuple[str, bool], ...]

_ORIGINAL = "_optimized_from"


def optimized(original: Any, plan: Plan) -> Any:
    functions = (
        methods.rewrite(original, inspect.getattr_static(original, name), fuses).function
        for name, fuses in plan
    )
    return _subclass(original, plan, tuple(functions))


@functools.lru_cache(maxsize=1024)
def _subclass(original: Any, plan: Plan, functions: tuple[FunctionType, ...]) -> Any:
    def reduce(self: nn.Module, protocol: SupportsIndex) -> tuple[Any, ...]:
        return revive, (original, plan), self.__getstate__()

    members: dict[str, Any] = dict(zip(dict(plan), functions, strict=True))
    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    # TorchScript reads only the nearest annotations.
    members["__annotations__"] = next(
        filter(None, map(inspect.get_annotations, original.__mro__)), {}
    )
    members |= {_ORIGINAL: original, "__reduce_ex__": reduce}
    return type(original)(original.__name__, (original,), members)


def revive(original: Any, plan: Plan) -> nn.Module:
    """Pickled models name this function, so it must not move."""

    def is_still_safe(name: str, fuses: bool) -> bool:
        function = inspect.getattr_static(original, name, None)
        try:
            return isinstance(function, FunctionType) and bool(
                methods.rewrite(original, function, fuses)
            )
        except methods.UnsafeError:
            return False

    # The class may have changed since, or be loaded where it has no source.
    kind = optimized(original, tuple(step for step in plan if is_still_safe(*step)))
    module: nn.Module = kind.__new__(kind)
    return module


def is_optimized(kind: type) -> bool:
    return hasattr(kind, _ORIGINAL)


def restored(kind: type) -> type:
    """The class without our part. FSDP2 and parametrizations put a subclass above ours."""
    if not is_optimized(kind):
        return kind
    if _ORIGINAL in vars(kind):
        return vars(kind)[_ORIGINAL]  # type: ignore[no-any-return]
    return type(kind)(kind.__name__, tuple(map(restored, kind.__bases__)), dict(vars(kind)))
