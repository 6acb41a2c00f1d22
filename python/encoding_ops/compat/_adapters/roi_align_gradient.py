"""RoIAlign's backward pass, for extensions whose callers write their own autograd function."""

from collections.abc import Sequence

import torch
from torch import Tensor


def roi_align_gradient(
    grad_output: Tensor, rois: Tensor, shape: Sequence[int], scale: float, ratio: int, aligned: bool
) -> Tensor:
    """For one contiguous feature map of that shape."""
    gradients: list[Tensor] = torch.ops.encoding._roi_align_backward(
        grad_output,
        rois,
        input_sizes=[shape[0], *shape[2:]],
        channels_last=False,
        spatial_scales=[scale],
        sampling_ratio=ratio,
        aligned=aligned,
        canonical_scale=224.0,  # one level leaves nothing for these two to choose
        canonical_level=4,
    )
    return gradients[0]
