"""The layers and functions whose meaning is known, and the calls that rewritten methods make.

Everything is decided anew on each call. So a module may be replaced, hooked, frozen or put into
another mode at any time, and whatever is not known is called as it was.
"""

# ruff: noqa: ANN401 (a model's variables may hold anything)

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from encoding_ops._optimize import kernels
from encoding_ops._optimize.deferred import Deferred, Kernel, force
from encoding_ops._torch_compat import is_recording_graph, under_torch_func
from encoding_ops.nn._leaf import Leaf
from encoding_ops.nn._norm_base import NormHandle, has_hooks, qualified_name

# Does what calling the module does, except that it takes and may return a Deferred.
Step = Callable[[Any, Any], Any]

DEFERRING = "_deferring"  # the attribute of a rewritten forward that holds its step


def call(callee: Any, value: Any) -> Any:
    """``callee(value)``."""
    is_deferred = type(value) is Deferred
    if not isinstance(callee, nn.Module):
        return call_function(callee, value) if is_deferred else callee(value)
    kind: Any = type(callee)
    step = step_of(kind, kind.forward)
    if step and (is_deferred or (type(value) is Tensor and may_fuse())) and is_unobserved(callee):
        return step(callee, value)
    return callee(value.run(then=callee) if is_deferred else value)


def call_function(function: Any, value: Any, /, *arguments: Any, **options: Any) -> Any:
    """``function(value, ...)``, which may be one of torch's activations."""
    if type(value) is not Deferred:
        return function(value, *arguments, **options)
    for known, name, slope_name in _ACTIVATION_FUNCTIONS:
        if function is known and value.norm is not None:
            slope = (arguments[0] if arguments else options.get(slope_name)) if slope_name else None
            if _can_activate(value, name) and options.get("approximate", "none") == "none":
                return value.run(name, slope)
    return function(value.run(then=function), *arguments, **options)


def may_fuse() -> bool:
    """Compilers, tracers, transforms and hooks on all modules get the model as it was written."""
    return not (
        is_recording_graph()
        or under_torch_func()
        or torch.autograd.forward_ad._current_level >= 0
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_backward_pre_hooks
        or module_hooks._global_backward_hooks
    )


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling it would do nothing but run its class's ``forward``."""
    is_patched = "forward" in module.__dict__ or module._compiled_call_impl is not None
    return not is_patched and not has_hooks(module)


@functools.lru_cache(maxsize=1024)
def step_of(kind: Any, forward: Callable[..., Any]) -> Step | None:
    if kind.__call__ not in (nn.Module.__call__, Leaf.__call__):
        return None
    if hasattr(forward, "__wrapped__"):
        # A decorator copies the attributes of what it wraps.
        owner, step = getattr(forward, DEFERRING, (None, None))
        return step if owner is forward else None
    convolve = getattr(kind, "_conv_forward", None)
    if convolve is not None and not qualified_name(convolve).startswith(_TORCH):
        return None  # it may keep its result, which would then not be private
    step = _STEPS.get(_name_of(forward))
    return _convolve if step is _fresh and kind is nn.Conv2d else step


def is_norm(module: nn.Module) -> bool:
    return _name_of(type(module).forward) in _NORMS


def is_activation(module: nn.Module) -> bool:
    return _name_of(type(module).forward) in _ACTIVATIONS


def _name_of(forward: object) -> str:
    return qualified_name(forward).removesuffix(".forward")


def _defer(norm: nn.Module, value: Any, kernel: Kernel) -> Deferred | None:
    if type(value) is not Deferred:
        value = Deferred(value, is_private=False)
    elif value.norm is not None or not value.is_private:
        value = Deferred(value.run(then=norm), is_private=False)
    x = value.tensor
    if not (x.is_cuda or x.is_cpu) or not x.is_floating_point() or x.layout is not torch.strided:
        return None
    if x.stride() not in _plain_strides(x.shape):
        return None
    value.norm, value.kernel = norm, kernel
    return value  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _plain_strides(shape: torch.Size) -> set[tuple[int, ...]]:
    """For any others, the stock layer's result and ours might differ in their layout."""
    contiguous = torch.empty(shape, device="meta")
    if len(shape) not in (4, 5):
        return {contiguous.stride()}
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    channels_last = torch.empty(shape, device="meta", memory_format=last)
    return {
        x.stride() for x in (contiguous, channels_last) if x is contiguous or not x.is_contiguous()
    }


def _batch_norm(norm: Any, value: Any) -> Any:
    return _defer(norm, value, kernels.torch_norm) or norm(force(value))


def _our_norm(norm: Any, value: Any) -> Any:
    # With a child it activates, or a tool has replaced its normalization.
    return ("norm" not in norm._modules and _defer(norm, value, kernels.our_norm)) or norm(
        force(value)
    )


def _defer_ours(norm: Any, value: Any) -> Deferred | None:
    is_whole = isinstance(norm.norm, NormHandle) and not has_hooks(norm.norm)
    return _defer(norm, value, kernels.our_norm) if is_whole and norm.activation == "none" else None


def _frozen_norm(norm: Any, value: Any) -> Any:
    return _defer_frozen(norm, value) or norm(force(value))


def _defer_frozen(norm: Any, value: Any) -> Deferred | None:
    is_private = type(value) is Deferred and value.is_private and value.norm is None
    x = value.tensor if type(value) is Deferred else value
    # The stock layer promotes its input, which only autocast may undo. It also keeps no input for
    # backward, so a model is free to change that later.
    dtype = norm.weight.dtype
    keeps_dtype = x.dtype == dtype or (
        dtype == torch.float32
        and x.element_size() == 2
        and torch.is_autocast_enabled(x.device.type)
    )
    if x.dim() == 4 and keeps_dtype and (is_private or not torch.is_grad_enabled()):
        return _defer(norm, value, kernels.frozen_norm)
    return None


def _then_drop_and_act(defer: Callable[[Any, Any], Deferred | None]) -> Step:
    """timm's norms, which hold their activation."""

    def step(norm: Any, value: Any) -> Any:
        deferred = hasattr(norm, "drop") and hasattr(norm, "act") and defer(norm, value)
        return call(norm.act, call(norm.drop, deferred)) if deferred else norm(force(value))

    return step


def _fresh(layer: nn.Module, value: Any) -> Any:
    result = layer.forward(force(value, then=layer))
    return Deferred(result, is_private=True) if type(result) is Tensor else result


def _convolve(layer: Any, value: Any) -> Any:
    """``_fresh`` for the commonest layer, without the slow lookups of its ``forward``."""
    state = layer.__dict__
    parameters = state["_parameters"]
    if parameters.keys() != {"weight", "bias"} or "weight" in state or "bias" in state:
        return _fresh(layer, value)
    result = layer._conv_forward(force(value, layer), parameters["weight"], parameters["bias"])
    return Deferred(result, True) if type(result) is Tensor else result


def _max_pool(layer: nn.Module, value: Any) -> Any:
    x = force(value, then=layer)
    output = kernels.max_pool(layer, x)
    return layer.forward(x) if output is None else output


def _idle_unless(rate: str) -> Step:
    def step(layer: nn.Module, value: Any) -> Any:
        if not layer.training or getattr(layer, rate) == 0:
            return value
        return layer(force(value, then=layer))

    return step


def _activation(name: str, slope: str | None = None, **settings: object) -> Step:
    """The layer is our activation ``name`` if its attributes have those ``settings``."""

    def step(layer: nn.Module, value: Any) -> Any:
        fuses = type(value) is Deferred and value.norm is not None and _can_activate(value, name)
        if fuses and (not settings or settings.items() <= vars(layer).items()):
            return value.run(name, getattr(layer, slope) if slope else None)
        return layer.forward(force(value, then=layer))

    return step


def _can_activate(value: Deferred, name: str) -> bool:
    """After a residual, the kernel keeps for backward what only ReLU is sure to keep as well."""
    return value.residual is None or name == "relu" or not torch.is_grad_enabled()


_TORCH, _TIMM = "torch.nn.modules", "timm.layers"
_with_activation = _then_drop_and_act(functools.partial(_defer, kernel=kernels.torch_norm))
_NORMS: dict[str, Step] = {
    f"{_TORCH}.batchnorm._BatchNorm": _batch_norm,
    f"{_TORCH}.batchnorm.SyncBatchNorm": _batch_norm,
    "encoding_ops.nn._norm_base.NormBase": _our_norm,
    "encoding_ops.nn.syncbn.SyncBatchNormAct": _then_drop_and_act(_defer_ours),
    "torchvision.ops.misc.FrozenBatchNorm2d": _frozen_norm,
    f"{_TIMM}.norm_act.BatchNormAct2d": _with_activation,
    f"{_TIMM}.norm_act.SyncBatchNormAct": _with_activation,
    f"{_TIMM}.norm_act.FrozenBatchNormAct2d": _then_drop_and_act(_defer_frozen),
}
_ACTIVATIONS: dict[str, Step] = {
    f"{_TORCH}.activation.ReLU": _activation("relu"),
    f"{_TORCH}.activation.LeakyReLU": _activation("leaky_relu", "negative_slope"),
    f"{_TORCH}.activation.ELU": _activation("elu", "alpha"),
    f"{_TORCH}.activation.SiLU": _activation("silu"),
    f"{_TORCH}.activation.Hardtanh": _activation("relu6", min_val=0, max_val=6),
    f"{_TORCH}.activation.Hardswish": _activation("hardswish"),
    f"{_TORCH}.activation.GELU": _activation("gelu", approximate="none"),
    f"{_TIMM}.activations.GELU": _activation("gelu"),
    "transformers.activations.SiLUActivation": _activation("silu"),
    "transformers.activations.GELUActivation": _activation("gelu", act=F.gelu),
}
_STEPS: dict[str, Step] = {
    **_NORMS,
    **_ACTIVATIONS,
    **{f"{_TORCH}.conv.Conv{kind}{n}d": _fresh for kind in ("", "Transpose") for n in (1, 2, 3)},
    f"{_TORCH}.linear.Linear": _fresh,
    f"{_TORCH}.pooling.MaxPool2d": _max_pool,
    f"{_TORCH}.linear.Identity": lambda _, value: value,
    f"{_TORCH}.dropout.Dropout": _idle_unless("p"),
    "torchvision.ops.stochastic_depth.StochasticDepth": _idle_unless("p"),
    f"{_TIMM}.drop.DropPath": _idle_unless("drop_prob"),
}
# Each with our name for it, and the name of its second parameter if that is a slope.
_ACTIVATION_FUNCTIONS: list[tuple[Callable[..., Tensor], str, str]] = [
    (F.relu, "relu", ""),
    (torch.relu, "relu", ""),
    (torch.relu_, "relu", ""),
    (F.leaky_relu, "leaky_relu", "negative_slope"),
    (F.elu, "elu", "alpha"),
    (F.silu, "silu", ""),
    (F.relu6, "relu6", ""),
    (F.hardswish, "hardswish", ""),
    (F.gelu, "gelu", ""),
]
ACTIVATION_NAMES = frozenset(function.__name__ for function, _, _ in _ACTIVATION_FUNCTIONS)
