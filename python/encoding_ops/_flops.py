"""Formulas for ``torch.utils.flop_counter.FlopCounterMode``.

As in torch's own, only sums of products count, at two operations for each term, padding included.
A formula takes the operator's arguments, with shapes for tensors.
"""

from collections.abc import Callable, Sequence
from math import prod
from types import ModuleType
from typing import Any

import torch

from encoding_ops._after_import import after_import

Shape = Sequence[int]
Formula = Callable[..., int]


def register() -> None:
    """The counter's module is left for the user to import, because it imports triton."""
    after_import("torch.utils.flop_counter", _register_with)


def _register_with(flop_counter: ModuleType) -> None:
    for names, formula in _FORMULAS.items():
        operators = [getattr(torch.ops.encoding, name) for name in names]
        flop_counter.register_flop_formula(operators)(formula)


def _scaled_l2(x: Shape, codewords: Shape, *_: object, out_shape: object) -> int:
    return 2 * prod(x) * codewords[0]


def _aggregate(assignments: Shape, x: Shape, codewords: Shape, *, out_shape: object) -> int:
    return _scaled_l2(x, codewords, out_shape=None)


def _encode(x: Shape, codewords: Shape, *_: object, out_shape: object) -> int:
    return 2 * _scaled_l2(x, codewords, out_shape=None)


def _correlation(
    first: Shape, second: Shape, kernel_size: Shape = (1, 1), *_: object, out_shape: Shape
) -> int:
    return 2 * prod(out_shape) * first[1] * kernel_size[0] * kernel_size[-1]


def _flownet_correlation(
    first: Shape, second: Shape, pad_size: int, kernel_size: int, *_: object, out_shape: Shape
) -> int:
    window = (kernel_size - 1) // 2 * 2 + 1
    return 2 * prod(out_shape) * first[1] * window * window


def _local_correlation(
    first: Shape, second: Shape, coords: Shape, radius: int, *, out_shape: object
) -> int:
    side = 2 * radius + 2  # the results are interpolated between this many dot products
    return 2 * prod(first) * side * side


def _separable_conv(input: Shape, vertical: Shape, horizontal: Shape, *, out_shape: Shape) -> int:
    return 2 * prod(out_shape) * vertical[1] * horizontal[1]


def _filter_interpolation(input: Shape, flow: Shape, filter: Shape, *, out_shape: Shape) -> int:
    return 2 * prod(out_shape) * filter[1]


def _ms_deform_attn(
    value: Shape,
    shapes: Shape,
    starts: Shape,
    locations: Shape,
    weights: Shape,
    *,
    out_shape: object,
) -> int:
    return 2 * prod(weights) * value[3]


def _deform_conv2d(input: Shape, offset: Shape, weight: Shape, *_: object, out_shape: Shape) -> int:
    return 2 * prod(out_shape) * prod(weight[1:])


def _backward(forward: Formula, passes: Callable[[Sequence[bool]], int] = sum) -> Formula:
    """By default, each gradient that is wanted costs as much as the forward pass."""

    def formula(grad_output: Shape, *arguments: Any, out_shape: object) -> int:  # noqa: ANN401
        *others, wanted = arguments
        return passes(wanted) * forward(*others, out_shape=grad_output)

    return formula


def _aggregate_passes(wanted: Sequence[bool]) -> int:
    assignments, x, _ = wanted  # the codewords' gradient needs only sums of the assignments
    return assignments + x


def _encode_passes(wanted: Sequence[bool]) -> int:
    """Every gradient goes through that of the assignments, and x's has a term from each step."""
    x, codewords, _ = wanted
    return any(wanted) + 2 * x + codewords


def _attention_passes(wanted: Sequence[bool]) -> int:
    value, locations, weights = wanted
    return value + (locations or weights)


def _deform_conv2d_passes(wanted: Sequence[bool]) -> int:
    input, offset, weight, _, mask = wanted
    return weight + (input or offset or mask)


_FORMULAS: dict[tuple[str, ...], Formula] = {
    ("scaled_l2", "_scaled_l2_wide"): _scaled_l2,
    ("_scaled_l2_backward",): _backward(_scaled_l2),
    ("aggregate", "_aggregate_wide"): _aggregate,
    ("_aggregate_backward",): _backward(_aggregate, _aggregate_passes),
    ("encode", "_encode_wide", "_encode_train"): _encode,
    ("_encode_backward",): _backward(_scaled_l2, _encode_passes),
    ("correlation",): _correlation,
    ("_correlation_backward",): _backward(_correlation),
    ("flownet_correlation",): _flownet_correlation,
    ("_flownet_correlation_backward",): _backward(_flownet_correlation),
    ("local_correlation",): _local_correlation,
    ("_local_correlation_backward",): _backward(_local_correlation),
    ("separable_conv",): _separable_conv,
    ("_separable_conv_backward",): _backward(_separable_conv),
    ("filter_interpolation",): _filter_interpolation,
    ("_filter_interpolation_backward",): _backward(_filter_interpolation),
    ("ms_deform_attn",): _ms_deform_attn,
    ("_ms_deform_attn_backward",): _backward(_ms_deform_attn, _attention_passes),
    ("deform_conv2d",): _deform_conv2d,
    ("_deform_conv2d_backward",): _backward(_deform_conv2d, _deform_conv2d_passes),
}
