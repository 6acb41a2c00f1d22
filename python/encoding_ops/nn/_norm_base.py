"""The base of our batch norm layers, which decides what other people's tools take them for.

Converters, freezers and weight-decay filters find batch norms by ``isinstance`` with torch's
classes. Some only read or set attributes, and others put a stock layer in the place of what they
find, which would lose an activation. So:

- A layer that only normalizes is an instance of the torch class that it stands for.
- A layer that does more is not. It has a child, ``norm``, that is. This *handle* has no state of
  its own, so keys and parameter names stay flat. What a tool sets on it reaches the layer, and a
  module that a tool puts in its place takes over only the normalization.
"""

# ruff: noqa: ANN401 (these override untyped methods of torch.nn.Module)

import copyreg
from collections.abc import Iterator
from typing import Any, ClassVar, SupportsIndex, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from encoding_ops.nn._classes import declared_class, with_torch_base
from encoding_ops.nn._leaf import Leaf, refuse_to_trace
from encoding_ops.nn._normalization import add_and_activate, check_activation

TORCH_CLASSES: dict[str, type[_BatchNorm]] = {
    layer.__name__: layer for layer in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
}
_PARAMETERS = ("weight", "bias")
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_SETTINGS = ("num_features", "eps", "momentum", "affine", "track_running_stats", "training")
_SHARED = (*_PARAMETERS, *_BUFFERS, *_SETTINGS)


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def qualified_name(thing: object) -> str:
    """A name, so that no library need be imported to know its layers and functions."""
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"


def has_torch_forward(module: nn.Module) -> bool:
    """Whether it is a batch norm that does nothing but what torch's do."""
    known = (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    return "forward" not in module.__dict__ and type(module).forward in known


class NormBase(Leaf, nn.BatchNorm2d):
    """``activation(batch_norm(input) + residual)``. Subclasses define ``_fused``."""

    __jit_unused_properties__ = ["__jit_ignored_attributes__"]  # noqa: RUF012
    _TORCH_CLASS: ClassVar[type[_BatchNorm]] = nn.BatchNorm2d

    activation: str
    slope: float | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "none",
        slope: float | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        check_activation(type(self).__name__, activation)
        self.slope = None if slope is None else float(slope)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalizes (N, C, *), adds a ``residual`` of the same shape if given, and activates."""
        return self._forward(input, residual)

    def _forward(self, input: Tensor, residual: Tensor | None) -> Tensor:
        """For subclasses, since TorchScript has no ``super``."""
        if not torch.jit.is_scripting():
            refuse_to_trace(self, input)
            norm = self._modules.get("norm")
            if norm is not None and (not isinstance(norm, NormHandle) or has_hooks(norm)):
                return self._through_norm(input, residual)
        elif hasattr(self, "norm"):  # a script leaves the handle out
            return self._through_norm(input, residual)
        return self._fused(input, residual, self.activation, self.slope)

    def _fused(
        self, input: Tensor, residual: Tensor | None, activation: str, slope: float | None
    ) -> Tensor:
        raise NotImplementedError

    def _through_norm(self, input: Tensor, residual: Tensor | None) -> Tensor:
        # What has replaced a BatchNorm2d takes only four dimensions.
        planes = input if input.dim() == 4 else input.unsqueeze(-1).flatten(2).unsqueeze(-1)
        z = self.norm(planes).reshape(input.shape)  # type: ignore[operator]
        return add_and_activate(z, residual, self.activation, self.slope)

    def extra_repr(self) -> str:
        common: str = super().extra_repr()  # type: ignore[no-untyped-call]
        slope = "" if self.slope is None else f", slope={self.slope}"
        return f"{common}, activation={self.activation!r}{slope}"

    # What tools see.

    def _present(self) -> None:
        """Becomes an instance of torch's class, or else gets a handle."""
        declared = declared_class(self)
        only_normalizes = self.activation == "none" and declared.forward is NormBase.forward
        torch_class = None
        if self._replacement() is None and only_normalizes:
            self._modules.pop("norm", None)
            torch_class = TORCH_CLASSES.get(getattr(self, "_converted_from", ""), self._TORCH_CLASS)
        elif self._replacement() is None:
            self._modules["norm"] = NormHandle(self)
        self.__class__ = with_torch_base(declared, torch_class)  # type: ignore[arg-type]

    @property
    def __jit_ignored_attributes__(self) -> list[str]:
        return ["norm"] if isinstance(self._modules.get("norm"), NormHandle) else []

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        # Filters that go module by module are to meet the parameters once, at the handle. Code
        # that asks for duplicates wants the module that really holds them.
        if not recurse and remove_duplicate and isinstance(self._modules.get("norm"), NormHandle):
            return (
                item for item in super().named_parameters(prefix, False) if not _is_shared(item)
            )
        return super().named_parameters(prefix, recurse, remove_duplicate)

    # What tools do.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "norm" and name in self._modules:
            return self.add_module(name, value)
        super().__setattr__(name, value)
        if name in ("activation", "_converted_from") and not hasattr(self, "_is_replica"):
            self._present()
        return None

    def add_module(self, name: str, module: nn.Module | None) -> None:
        is_new_norm = name == "norm" and name in self._modules and module is not None
        super().add_module(name, module)
        if not is_new_norm or module is None or isinstance(module, NormHandle):
            return
        absorbs = (
            has_torch_forward(module) and not has_hooks(module) and self._can_stand_for(module)
        )
        for registry, names in ((self._parameters, _PARAMETERS), (self._buffers, _BUFFERS)):
            registry.update({key: getattr(module, key) if absorbs else None for key in names})
        if absorbs:
            self._absorb(module)
            self._modules["norm"] = NormHandle(self)

    def _can_stand_for(self, norm: nn.Module) -> bool:
        return True

    def _absorb(self, norm: nn.Module) -> None:
        for name in _SETTINGS:
            setattr(self, name, getattr(norm, name))

    # A module that has replaced the handle keeps the layer's keys.

    def _replacement(self) -> nn.Module | None:
        norm = self._modules.get("norm")
        return None if isinstance(norm, NormHandle) else norm

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        if (norm := self._replacement()) is not None:
            for key in norm.state_dict():
                state[prefix + key] = state.pop(f"{prefix}norm.{key}")
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self._replacement() is None:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[f"{prefix}norm.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        return None

    # Pickles name the layer's own class, and hold no handle.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        children = self._modules.items()
        state["_modules"] = {key: m for key, m in children if not isinstance(m, NormHandle)}
        return copyreg._reconstructor, (declared_class(self), object, None), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._present()


def _is_shared(item: tuple[str, Tensor]) -> bool:
    return item[0].rpartition(".")[2] in _PARAMETERS


class NormHandle(Leaf, nn.BatchNorm2d):
    """The batch norm inside a layer that also activates, for tools to find."""

    def __init__(self, layer: NormBase) -> None:
        nn.Module.__init__(self)
        del vars(self)["training"]
        vars(self)["_layer"] = layer  # not a child

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name) if name in _SHARED else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED:
            setattr(self._layer, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        return cast(NormBase, self._layer)._fused(input, None, "none", None)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if remove_duplicate:
            yield from filter(_is_shared, nn.Module.named_parameters(self._layer, prefix, False))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        pass

    def extra_repr(self) -> str:
        return ""
