"""Deformable DETR's extension, its copy in GroundingDINO, and mmcv's form of it."""

import torch
from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import fill


@torch.no_grad()
def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    return functional.ms_deform_attn(
        value, spatial_shapes, level_start_index, sampling_loc, attn_weight
    )


@torch.no_grad()
def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    arguments = value, spatial_shapes, level_start_index, sampling_loc, attn_weight
    return list(torch.ops.encoding._ms_deform_attn_backward(grad_output, *arguments, [True] * 3))


@torch.no_grad()
def backward_into(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    """mmcv allocates the gradients."""
    levels = value_spatial_shapes, value_level_start_index
    of_value, of_locations, of_weights = ms_deform_attn_backward(
        value, *levels, sampling_locations, attention_weights, grad_output, im2col_step
    )
    fill(
        "ms_deform_attn_backward",
        grad_value=(grad_value, of_value),
        grad_sampling_loc=(grad_sampling_loc, of_locations),
        grad_attn_weight=(grad_attn_weight, of_weights),
    )
