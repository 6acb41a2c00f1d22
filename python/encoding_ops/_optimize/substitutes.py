"""torchvision's functions and modules that ours can stand for, inside one model."""

# ruff: noqa: ANN401 (torchvision is not imported)

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from encoding_ops import functional
from encoding_ops._optimize import report
from encoding_ops._optimize.layers import may_fuse
from encoding_ops.nn import CorrelationPyramid
from encoding_ops.nn._norm_base import qualified_name

_CORR_BLOCK = "torchvision.models.optical_flow.raft.CorrBlock"
_STANDS_IN = "_stands_for_corr_block"


def substitute(function: Any) -> Any:
    """What a rewritten method calls in the place of ``function``."""
    if not may_fuse():
        return function
    ours = _FUNCTIONS.get(qualified_name(function))
    return function if ours is None else functools.partial(_choose, ours, function)


def _choose(ours: Callable[..., Any], theirs: Any, /, *arguments: Any, **options: Any) -> Any:
    values = [*arguments, *options.values()]
    inner = (item for value in values if isinstance(value, list | tuple) for item in value)
    tensors = [value for value in (*values, *inner) if isinstance(value, Tensor | torch.fx.Proxy)]
    if all(type(x) is Tensor and not x.is_quantized and (x.is_cpu or x.is_cuda) for x in tensors):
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


_FUNCTIONS: dict[str, Callable[..., Tensor | None]] = {
    "torchvision.ops.boxes.nms": functional.nms,
    "torchvision.ops.boxes.batched_nms": functional.batched_nms,
    "torchvision.ops.roi_align.roi_align": _as_torchvision(functional.roi_align),
    "torchvision.ops.roi_pool.roi_pool": _as_torchvision(functional.roi_pool),
    "torchvision.ops.poolers._multiscale_roi_align": _as_torchvision(_multiscale_roi_align),
}
SUBSTITUTED_NAMES = frozenset(name.rpartition(".")[2] for name in _FUNCTIONS)


def pyramid_for(module: Any) -> nn.Module | None:
    """Ours, for the correlation block of torchvision's RAFT."""
    if qualified_name(type(module)) != _CORR_BLOCK:
        return None
    pyramid = CorrelationPyramid(num_levels=module.num_levels, radius=module.radius)
    setattr(pyramid, _STANDS_IN, True)
    return pyramid.train(module.training)


def corr_block_for(module: Any) -> nn.Module | None:
    if not stands_in(module):
        return None
    from torchvision.models.optical_flow.raft import CorrBlock

    block: nn.Module = CorrBlock(num_levels=module.num_levels, radius=module.radius)
    return block.train(module.training)


def stands_in(module: nn.Module) -> bool:
    return _STANDS_IN in vars(module)
