"""Ours in the place of the deformable attention of Hugging Face's models.

Most of them call a module without parameters. Mask2Former and OneFormer call a function.
"""

import functools
import inspect
import itertools

import torch
from torch import Tensor, nn

from encoding_ops import functional
from encoding_ops.nn._leaf import Leaf

PACKAGE = "transformers.models."
FUNCTION = f"{PACKAGE}multi_scale_deformable_attention"


class DeformableAttention(Leaf):
    """Pickled models name this class, so it must not move."""

    def __init__(self, original: type[nn.Module]) -> None:
        super().__init__()
        self.original = original

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: list[tuple[int, int]],
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        levels = value_spatial_shapes, level_start_index
        samples = sampling_locations, attention_weights
        if value.is_cpu or value.is_cuda:
            shapes, starts = (tensor.to(value.device) for tensor in levels)
            return functional.ms_deform_attn(value, shapes, starts, *samples)
        output: Tensor = self.original().forward(
            value, levels[0], value_spatial_shapes_list, levels[1], *samples, im2col_step
        )
        return output


def stand_in_for(module: nn.Module) -> nn.Module | None:
    kind = type(module)
    if kind.__name__ != "MultiScaleDeformableAttention" or not kind.__module__.startswith(PACKAGE):
        return None
    theirs, ours = (
        list(inspect.signature(each.forward).parameters) for each in (kind, DeformableAttention)
    )
    return DeformableAttention(kind).train(module.training) if theirs == ours else None


def original_for(module: nn.Module) -> nn.Module | None:
    if not isinstance(module, DeformableAttention):
        return None
    return module.original().train(module.training)


def multi_scale_deformable_attention(
    value: Tensor,
    value_spatial_shapes: Tensor | list[tuple[int, int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    shapes = tuple((int(height), int(width)) for height, width in value_spatial_shapes)
    levels = _levels(shapes, value.device)
    return functional.ms_deform_attn(value, *levels, sampling_locations, attention_weights)


@functools.lru_cache(maxsize=256)  # a copy to the GPU would wait for it, in every layer
@torch.inference_mode(False)  # training may save them later
def _levels(shapes: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    starts = list(itertools.accumulate((height * width for height, width in shapes), initial=0))
    return torch.tensor(shapes, device=device), torch.tensor(starts[:-1], device=device)
