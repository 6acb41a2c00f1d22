"""Other libraries' functions and modules that ours can stand for, inside one model."""

# ruff: noqa: ANN401 (torchvision is not imported)

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from encoding_ops import functional
from encoding_ops._optimize import attention, report
from encoding_ops._optimize.layers import may_fuse
from encoding_ops.nn import CorrelationPyramid
from encoding_ops.nn._norm_base import qualified_name

_CORR_BLOCK = "torchvision.models.optical_flow.raft.CorrBlock"
_STANDS_IN = "_stands_for_corr_block"


def substitute(function: Any) -> Any:
    """What a rewritten method calls in the place of ``function``."""
    if not may_fuse():
        return function
    name = qualified_name(function)
    if name.startswith(attention.PACKAGE):  # each model has its own copy
        name = attention.PACKAGE + name.rpartition(".")[2]
    ours = _FUNCTIONS.get(name)
    return function if ours is None else functools.partial(_choose, ours, function)


def _choose(ours: Callable[..., Any], theirs: Any, /, *arguments: Any, **options: Any) -> Any:
    values = [*arguments, *options.values()]
    inner = (item for value in values if isinstance(value, list | tuple) for item in value)
    tensors = [value for value in (*values, *inner) if isinstance(value, Tensor | torch.fx.Proxy)]
    plain = all(type(x) in (Tensor, nn.Parameter) for x in tensors)
    if plain and all(not x.is_quantized and (x.is_cpu or x.is_cuda) for x in tensors):
        result = ours(*arguments, **options)
        if result is not None:
            report.note_substitute(theirs.__name__)
            return result
    return theirs(*arguments, **options)


def _as_torchvision(pooler: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Its results are contiguous, and heads count on that when they flatten them."""

    def pool(*arguments: Any, **options: Any) -> Tensor | None:
        pooled = pooler(*arguments, **options)
        return None if pooled is None else pooled.contiguous()

    return pool


def _multiscale_roi_align(
    features: list[Tensor],
    boxes: list[Tensor],
    output_size: Any,
    sampling_ratio: int,
    scales: list[float],
    mapper: Any,
) -> Tensor | None:
    # torchvision counts levels from the first, and we go by their scales.
    halves = all(scale == scales[0] / 2**level for level, scale in enumerate(scales))
    if not halves or len(features) > 8 or len({(x.dtype, x.shape[:2]) for x in features}) > 1:
        return None
    return functional.multiscale_roi_align(
        features, boxes, output_size, scales, sampling_ratio, False, mapper.s0, mapper.lvl0
    )


def _deform_conv2d(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Even under autocast, torchvision's result has the input's dtype."""
    return functional.deform_conv2d(input, *arguments, **options).to(input.dtype)


_FUNCTIONS: dict[str, Callable[..., Tensor | None]] = {
    "torchvision.ops.boxes.nms": functional.nms,
    "torchvision.ops.boxes.batched_nms": functional.batched_nms,
    "torchvision.ops.roi_align.roi_align": _as_torchvision(functional.roi_align),
    "torchvision.ops.roi_pool.roi_pool": _as_torchvision(functional.roi_pool),
    "torchvision.ops.poolers._multiscale_roi_align": _as_torchvision(_multiscale_roi_align),
    "torchvision.ops.deform_conv.deform_conv2d": _as_torchvision(_deform_conv2d),
    attention.FUNCTION: attention.multi_scale_deformable_attention,
}
SUBSTITUTED_NAMES = frozenset(name.rpartition(".")[2] for name in _FUNCTIONS)


def stand_in_for(module: nn.Module) -> nn.Module | None:
    return _pyramid_for(module) or attention.stand_in_for(module)


def original_for(module: nn.Module) -> nn.Module | None:
    return _corr_block_for(module) or attention.original_for(module)


def _pyramid_for(module: Any) -> nn.Module | None:
    """Ours, for the correlation block of torchvision's RAFT."""
    if qualified_name(type(module)) != _CORR_BLOCK:
        return None
    pyramid = CorrelationPyramid(num_levels=module.num_levels, radius=module.radius)
    setattr(pyramid, _STANDS_IN, True)
    return pyramid.train(module.training)


def _corr_block_for(module: Any) -> nn.Module | None:
    if _STANDS_IN not in vars(module):
        return None
    from torchvision.models.optical_flow.raft import CorrBlock

    block: nn.Module = CorrBlock(num_levels=module.num_levels, radius=module.radius)
    return block.train(module.training)


def stands_in(module: nn.Module) -> bool:
    return _STANDS_IN in vars(module) or isinstance(module, attention.DeformableAttention)
