"""The extension modules of optical flow. Each class holds the two functions of one."""

import torch
from torch import Tensor

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import check_shape, fill
from encoding_ops.compat._adapters.flow import warn_if_ignored

_SUCCESS = 1
_BOTH = [True, True]


class Sampler:
    """``spatial_correlation_sampler_backend``."""

    @staticmethod
    def forward(input1: Tensor, input2: Tensor, *sizes: int) -> Tensor:
        return functional.correlation(input1, input2, *_pairs_in_our_order(sizes))

    @staticmethod
    def backward(input1: Tensor, input2: Tensor, grad_output: Tensor, *sizes: int) -> list[Tensor]:
        pairs = _pairs_in_our_order(sizes)
        backward = torch.ops.encoding._correlation_backward
        gradients = backward(grad_output, input1, input2, *pairs, _BOTH)
        return [gradient.contiguous() for gradient in gradients]


class Correlation:
    """``correlation_cuda``. Its results arrive empty, and the scratch tensors are not needed."""

    @staticmethod
    @torch.no_grad()
    def forward(
        input1: Tensor, input2: Tensor, rbot1: Tensor, rbot2: Tensor, output: Tensor, *options: int
    ) -> int:
        volume = functional.flownet_correlation(input1, input2, *_without_multiply(options))
        output.resize_(volume.shape).copy_(volume)
        return _SUCCESS

    @staticmethod
    @torch.no_grad()
    def backward(
        input1: Tensor,
        input2: Tensor,
        rbot1: Tensor,
        rbot2: Tensor,
        grad_output: Tensor,
        grad_input1: Tensor,
        grad_input2: Tensor,
        *options: int,
    ) -> int:
        gradients = torch.ops.encoding._flownet_correlation_backward(
            grad_output, input1, input2, *_without_multiply(options), _BOTH
        )
        for target, gradient in zip((grad_input1, grad_input2), gradients, strict=True):
            target.resize_(gradient.shape).copy_(gradient)
        return _SUCCESS


class Resample2d:
    """``resample2d_cuda``."""

    @staticmethod
    @torch.no_grad()
    def forward(
        input1: Tensor, input2: Tensor, output: Tensor, kernel_size: int, bilinear: bool = True
    ) -> int:
        warped = functional.resample2d(input1, input2, kernel_size, bilinear)
        return _fill("resample2d_cuda.forward", output=(output, warped))

    @staticmethod
    @torch.no_grad()
    def backward(
        input1: Tensor,
        input2: Tensor,
        grad_output: Tensor,
        grad_input1: Tensor,
        grad_input2: Tensor,
        kernel_size: int,
        bilinear: bool = True,
    ) -> int:
        of_input, of_flow = torch.ops.encoding._resample2d_backward(
            grad_output, input1, input2, kernel_size, bilinear, _BOTH
        )
        return _fill(
            "resample2d_cuda.backward",
            grad_input1=(grad_input1, of_input),
            grad_input2=(grad_input2, of_flow),
        )


class ChannelNorm:
    """``channelnorm_cuda``."""

    @staticmethod
    @torch.no_grad()
    def forward(input1: Tensor, output: Tensor, norm_deg: int) -> int:
        warn_if_ignored(norm_deg)
        return _fill("channelnorm_cuda.forward", output=(output, functional.channelnorm(input1, 2)))

    @staticmethod
    @torch.no_grad()
    def backward(
        input1: Tensor, output: Tensor, grad_output: Tensor, grad_input1: Tensor, norm_deg: int
    ) -> int:
        gradient = torch.ops.encoding._channelnorm_backward(grad_output, input1, 2)
        return _fill("channelnorm_cuda.backward", grad_input1=(grad_input1, gradient))


class Lookup:
    """RAFT's ``alt_cuda_corr``. Maps are (B, H, W, C), and ``coords`` is (B, N, H, W, 2)."""

    @staticmethod
    def forward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
        lookups = _lookups("alt_cuda_corr.forward", fmap1, fmap2, coords)
        volumes = [functional.local_correlation(*lookup, radius) for lookup in lookups]
        # RAFT has N = 1, which needs no copy.
        return [volumes[0].unsqueeze(1) if len(volumes) == 1 else torch.stack(volumes, 1)]

    @staticmethod
    def backward(
        fmap1: Tensor, fmap2: Tensor, coords: Tensor, corr_grad: Tensor, radius: int
    ) -> list[Tensor]:
        lookups = _lookups("alt_cuda_corr.backward", fmap1, fmap2, coords)
        check_shape(
            "alt_cuda_corr.backward", "corr_grad", corr_grad, [-1, len(lookups), -1, -1, -1]
        )
        gradients = [
            torch.ops.encoding._local_correlation_backward(grad, *lookup, radius, [True] * 3)
            for lookup, grad in zip(lookups, corr_grad.unbind(1), strict=True)
        ]
        of_fmap1, of_fmap2, of_coords = (
            [gradient.movedim(1, -1) for gradient in of_argument]
            for of_argument in zip(*gradients, strict=True)
        )
        return [
            sum(of_fmap1[1:], of_fmap1[0]).contiguous(),
            sum(of_fmap2[1:], of_fmap2[0]).contiguous(),
            torch.stack(of_coords, 1).contiguous(),
        ]


def _pairs_in_our_order(sizes: tuple[int, ...]) -> list[list[int]]:
    if len(sizes) != 12:
        raise TypeError(
            "spatial_correlation_sampler_backend: expected 12 integers after the tensors, "
            f"got {len(sizes)}"
        )
    kernel, patch, padding, dilation, dilation_patch, stride = (
        list(sizes[start : start + 2]) for start in range(0, 12, 2)
    )
    return [kernel, patch, stride, padding, dilation, dilation_patch]


def _without_multiply(options: tuple[int, ...]) -> tuple[int, ...]:
    if len(options) != 6:
        raise TypeError(
            f"correlation_cuda: expected 6 integers after the tensors, got {len(options)}"
        )
    return options[:5]


def _fill(caller: str, **targets_and_results: tuple[Tensor, Tensor]) -> int:
    fill(caller, **targets_and_results)
    return _SUCCESS


def _lookups(
    caller: str, fmap1: Tensor, fmap2: Tensor, coords: Tensor
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The tensors of ``local_correlation`` for each of the N, as views."""
    check_shape(caller, "fmap1", fmap1, [-1, -1, -1, -1])
    batch, height, width, channels = fmap1.shape
    check_shape(caller, "fmap2", fmap2, [batch, -1, -1, channels])
    check_shape(caller, "coords", coords, [batch, -1, height, width, 2])
    if coords.size(1) == 0:
        raise RuntimeError(f"{caller}: expected coords to hold N >= 1 positions a pixel, got 0")
    maps = fmap1.movedim(-1, 1), fmap2.movedim(-1, 1)
    return [(*maps, positions) for positions in coords.movedim(-1, 2).unbind(1)]
