"""Deformable attention and convolution."""

import math

import torch
from torch import Tensor, nn

from encoding_ops.functional._pairs import Pair, as_list
from encoding_ops.functional.deformable import deform_conv2d, ms_deform_attn
from encoding_ops.nn._leaf import Leaf


class MSDeformAttn(Leaf):
    """:func:`ms_deform_attn` between its four linear layers.

    It has the arguments and the state_dict of Deformable DETR's layer. See
    docs/deformable.md#msdeformattn.

    Args:
        d_model: The channels of the queries, the values and the result.
        n_levels: The number of maps.
        n_heads: The number of heads, which divides ``d_model``.
        n_points: The samples that each head takes of each map.
    """

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        _check_divides(self, "n_heads", n_heads, d_model=d_model)
        self.d_model = d_model
        self.n_levels = n_levels
        self.n_heads = n_heads
        self.n_points = n_points
        samples = n_heads * n_levels * n_points
        self.sampling_offsets = nn.Linear(d_model, 2 * samples)
        self.attention_weights = nn.Linear(d_model, samples)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Points each head in its own direction, with equal weights 1, 2, ... pixels away."""
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.zero_()
            nn.init.xavier_uniform_(self.value_proj.weight)
            nn.init.xavier_uniform_(self.output_proj.weight)
            angles = torch.arange(self.n_heads) * (math.tau / self.n_heads)
            on_circle = torch.stack([angles.cos(), angles.sin()], 1)
            on_square = nn.functional.normalize(on_circle, p=math.inf)
            points = on_square[:, None, None] * torch.arange(1, self.n_points + 1)[:, None]
            self.sampling_offsets.bias.copy_(points.expand(-1, self.n_levels, -1, -1).flatten())

    # Deformable DETR's transformer calls it by this name.
    _reset_parameters = reset_parameters

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """From queries (B, Q, d_model) and pixels (B, S, d_model) to (B, Q, d_model).

        Args:
            query: (B, Q, d_model).
            reference_points: (B, Q, n_levels, 2) as x and y from 0 to 1, or (B, Q, n_levels, 4)
                with a box's width and height after those. n_levels may be 1, for all.
            input_flatten: (B, S, d_model), the pixels of all levels.
            input_spatial_shapes: (n_levels, 2), each level's height and width.
            input_level_start_index: (n_levels), each level's first pixel.
            input_padding_mask: (B, S), true at the pixels that are padding.
        """
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask.unsqueeze(-1), 0)
        logits = self.attention_weights(query).unflatten(-1, [self.n_heads, -1])
        weights = logits.softmax(-1).unflatten(-1, [self.n_levels, self.n_points])
        offsets = self.sampling_offsets(query).unflatten(
            -1, [self.n_heads, self.n_levels, self.n_points, 2]
        )
        output: Tensor = self.output_proj(
            ms_deform_attn(
                value.unflatten(-1, [self.n_heads, -1]),
                input_spatial_shapes,
                input_level_start_index,
                self._locations(offsets, reference_points, input_spatial_shapes),
                weights,
            )
        )
        return output

    def _locations(self, offsets: Tensor, reference_points: Tensor, shapes: Tensor) -> Tensor:
        if reference_points.dim() != 4 or reference_points.size(3) not in (2, 4):
            raise ValueError(
                "MSDeformAttn: expected reference_points to be (B, Q, n_levels, 2 or 4), "
                f"got {list(reference_points.shape)}"
            )
        # In 16 bits, a location would be off by up to a pixel.
        dtype = torch.float64 if offsets.dtype == torch.float64 else torch.float32
        reference = reference_points.to(dtype)[:, :, None, :, None]
        if reference.size(-1) == 2:
            unit = shapes.flip(1)[:, None].to(dtype).reciprocal()
        else:
            unit = reference[..., 2:] / (2 * self.n_points)
        return torch.addcmul(reference[..., :2], offsets.to(dtype), unit)

    def extra_repr(self) -> str:
        return (
            f"d_model={self.d_model}, n_levels={self.n_levels}, n_heads={self.n_heads}, "
            f"n_points={self.n_points}"
        )


class DeformConv2d(Leaf):
    """:func:`deform_conv2d` as a layer, in place of ``torchvision.ops.DeformConv2d``.

    It has the arguments and the state_dict of that layer, and starts as ``torch.nn.Conv2d`` does.

    Args:
        in_channels: C.
        out_channels: O.
        kernel_size: One integer, or (height, width).
        stride: Likewise.
        padding: Likewise.
        dilation: Likewise.
        groups: The groups of weights, which divide both numbers of channels.
        bias: Whether to learn a bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        _check_divides(self, "groups", groups, in_channels=in_channels, out_channels=out_channels)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = _as_tuple(kernel_size)
        self.stride = _as_tuple(stride)
        self.padding = _as_tuple(padding)
        self.dilation = _as_tuple(dilation)
        self.groups = groups
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly, within one over the root of the fan-in."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """From (B, C, H, W) to (B, O, Ho, Wo). See :func:`deform_conv2d` for the other two."""
        bias: Tensor | None = self.bias  # type: ignore[assignment]
        return deform_conv2d(
            input, offset, self.weight, bias, self.stride, self.padding, self.dilation, mask
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )


def _as_tuple(pair: Pair) -> tuple[int, int]:
    height, width = as_list(pair)
    return height, width


def _check_divides(layer: nn.Module, name: str, divisor: int, **sizes: int) -> None:
    for size_name, size in sizes.items():
        if divisor < 1 or size < 1 or size % divisor != 0:
            raise ValueError(
                f"{type(layer).__name__}: expected {size_name} to be a positive multiple of "
                f"{name}, got {size} and {divisor}"
            )
