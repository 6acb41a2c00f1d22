"""Variants of a ``BatchNorm2d`` subclass that ``isinstance`` takes for another norm, or for none.

A variant is a subclass with the same name and behaviour. Only its method resolution order differs,
which is what ``isinstance`` reads. Users' own subclasses get variants in the same way.
"""

import functools
from typing import TypeVar, cast

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

_Layer = TypeVar("_Layer", bound=nn.Module)
_TORCH_BASES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, _BatchNorm)


def declared_class(layer: _Layer) -> type[_Layer]:
    """The class that the layer's is a variant of, or else that class itself."""
    return cast(type[_Layer], vars(type(layer)).get("_variant_of", type(layer)))


@functools.cache
def with_torch_base(declared: type[_Layer], base: type[_BatchNorm] | None) -> type[_Layer]:
    """``declared`` with ``base`` in the place of ``BatchNorm2d``. None makes it no batch norm."""
    if base is nn.BatchNorm2d:
        return declared
    replacement = [] if base is None else [base, _BatchNorm]

    class Rebasing(type(declared)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            order: list[type] = [k for k in super().mro() if k not in _TORCH_BASES]
            place = order.index(_NormBase)
            return [*order[:place], *replacement, *order[place:]]

    members = {"__module__": declared.__module__, "_variant_of": declared}
    return cast(type[_Layer], Rebasing(declared.__name__, (declared,), members))
