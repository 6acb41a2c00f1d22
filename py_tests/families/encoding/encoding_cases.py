"""Random problems for encode, scaled_l2 and aggregate, and their comparison with float64.

How much rounding matters depends on the data: a softmax multiplies it by the size of the logits,
and sums may cancel. So the tolerance is measured on each problem, as a multiple of the error that
plain torch makes on it.
"""

from functools import partial
from typing import NamedTuple

import pytest
import torch

import encoding_references
import matrix_forms
from support import assert_rounded_from, compute_dtype, evaluate, in_layout

TIMES_THE_ERROR_OF_TORCH = 8
LARGEST_RESIDUAL_TENSOR = 2**23


class Size(NamedTuple):
    images: int
    positions: int
    features: int
    codewords: int


# On the GPU, the direct kernel takes codewords of up to 256 values, with both of their sizes
# rounded up to 8, 16 or 32. It takes up to 512 values if images are tiny or sizes odd. The fused
# kernel takes up to 32 codewords, in variants for 128 and 512 features, if x and the codewords are
# multiples of 16 bytes. It spreads tiles of 16 or 32 positions over at least 132 blocks. The
# general path takes everything else.
SIZES = {
    "one_of_each": Size(1, 1, 1, 1),
    "full_128": Size(2, 64, 128, 32),
    "full_256": Size(2, 32, 256, 32),
    "full_512": Size(1, 64, 512, 32),
    "aligned_padded_128": Size(2, 40, 72, 24),
    "aligned_padded_256": Size(2, 72, 200, 8),
    "aligned_padded_512": Size(2, 24, 392, 16),
    "odd_128": Size(8, 37, 35, 8),
    "odd_256": Size(8, 33, 129, 16),
    "odd_512": Size(8, 31, 257, 24),
    "odd_codewords": Size(2, 31, 264, 31),
    "rows_of_fours": Size(3, 36, 100, 12),
    "rows_of_twos": Size(2, 50, 510, 4),
    "many_tiny_images": Size(300, 3, 24, 7),
    "runs_cross_images": Size(37, 250, 16, 6),
    "over_65535_positions": Size(1, 66001, 8, 5),
    "over_65535_images": Size(66002, 2, 2, 4),
    "general_odd": Size(3, 37, 19, 17),
    "odd_over_65535_positions": Size(1, 66001, 3, 5),
    "odd_over_65535_images": Size(66001, 2, 3, 2),
    "general_33_codewords": Size(2, 45, 40, 33),
    "general_513_features": Size(2, 35, 513, 6),
    "general_several_tiles": Size(2, 70, 70, 130),
    "general_whole_quads": Size(2, 148, 132, 64),
    "general_rows_beyond_registers": Size(2, 21, 17, 260),
}
# Many tiles for each block, and slow on a CPU.
GPU_SIZES = {
    "encnet": Size(16, 60 * 60, 512, 32),
    "encnet_769": Size(2, 97 * 97, 512, 32),
    "deepten": Size(64, 11 * 11, 128, 32),
    "long_runs_128": Size(8, 3501, 127, 24),
    "long_runs_256": Size(9, 2504, 256, 20),
    "several_images_per_block": Size(450, 49, 250, 32),
    "several_tiles_of_several_images_per_block": Size(333, 70, 512, 32),
    "fused_tiny_images": Size(2100, 3, 24, 20),
    "fused_runs_cross_images": Size(37, 250, 24, 18),
    "fused_over_65535_positions": Size(1, 66001, 24, 17),
    "direct_32_codewords": Size(5, 301, 7, 32),
    "direct_two_slices": Size(5, 301, 13, 11),
    "direct_wide_tiny_images": Size(2100, 12, 11, 32),
    "direct_wide_two_slices": Size(3, 301, 29, 11),
    "direct_longest_splits": Size(2, 600_001, 2, 17),
    "general_over_65535_positions": Size(1, 66001, 17, 33),
    "general_over_65535_images": Size(66001, 1, 17, 17),
    "chunks_of_codewords": Size(10, 7001, 24, 70),
    "chunks_with_an_odd_last_one": Size(520, 5, 67, 41),
    "chunks_in_the_direct_kernel": Size(3, 1201, 3, 70),
    "last_images_apart": Size(2503, 7, 67, 8),
    "last_images_apart_in_chunks": Size(1101, 5, 67, 40),
    "ranges_of_images": Size(3100, 4, 200, 12),
    "general_large": Size(3, 2001, 1030, 70),
    "general_large_whole_quads": Size(3, 2000, 1028, 72),
}
# One for each kernel, with partial tiles, and rows that are aligned unless the tensor is not.
KERNEL_SIZES = {
    "direct": Size(3, 72, 12, 7),
    "128": Size(3, 72, 120, 20),
    "512": Size(3, 40, 504, 12),
    "general": Size(3, 72, 40, 35),
}

# The dtype of x, and that of the other tensors.
PRECISIONS = {
    "float32": (torch.float32, torch.float32),
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float16_float32": (torch.float16, torch.float32),
    "bfloat16_float32": (torch.bfloat16, torch.float32),
    "float64": (torch.float64, torch.float64),
}
ARGUMENTS = {
    "encode": ("x", "codewords", "scale"),
    "scaled_l2": ("x", "codewords", "scale"),
    "aggregate": ("assignments", "x", "codewords"),
}
INNERMOST = ["positions", "features"]

each_operator = pytest.mark.parametrize("name", ARGUMENTS)
each_kernel = pytest.mark.parametrize(
    "size",
    [
        # The direct kernel's size takes no other path on the CPU.
        pytest.param(size, id=label, marks=[pytest.mark.cuda] * (label == "direct"))
        for label, size in KERNEL_SIZES.items()
    ],
)
each_innermost = pytest.mark.parametrize("innermost", INNERMOST)
each_size_and_precision = pytest.mark.parametrize(
    ("device", "size", "precision"),
    [
        pytest.param(device, size, precision, id=f"{device}-{label}-{precision}", marks=marks)
        for device, sizes, marks in [
            ("cpu", SIZES, ()),
            ("cuda", SIZES | GPU_SIZES, pytest.mark.cuda),
        ]
        for label, size in sizes.items()
        for precision in PRECISIONS
        if label in SIZES or precision != "float64"
    ],
)


def each_precision(*names):
    return pytest.mark.parametrize("precision", names or PRECISIONS)


def with_innermost(name, arguments, innermost):
    """`arguments`, with x dense and either its positions or its features adjacent in memory."""
    last = "positions" if name == "encode" else "features"
    layout = "contiguous" if innermost == last else "channels_last"
    return arguments | {"x": in_layout(arguments["x"], layout)}


def random_arguments(name, size, device, precision="float32", spread=1.0, offset=0.0):
    """Logits differ by about 1. Nearly one-hot assignments would hide errors in them."""
    images, positions, features, codewords = size
    dtype, other_dtype = PRECISIONS[precision]
    normal = partial(torch.randn, device=device, dtype=compute_dtype(dtype))
    x_shape = (images, features, positions) if name == "encode" else (images, positions, features)
    tensors = {
        "x": offset + spread * normal(x_shape),
        "codewords": offset + normal(codewords, features) / (spread * max(features, 1) ** 0.5),
        "scale": -0.5 + normal(codewords) / (spread**2 * max(features, 64)),
        "assignments": normal(images, positions, codewords),
    }
    return {key: tensors[key].to(dtype if key == "x" else other_dtype) for key in ARGUMENTS[name]}


def random_gradient(name, arguments, dtype=None):
    """Small enough that the gradient of the scales stays within the range of float16."""
    x, codewords = arguments["x"], arguments["codewords"]
    shape = (*x.shape[:2], len(codewords)) if name == "scaled_l2" else (len(x), *codewords.shape)
    return torch.randn(shape, device=x.device, dtype=dtype or x.dtype) / 64


class Problem:
    """An operator's arguments and incoming gradient, with the results that they must give."""

    def __init__(self, name, arguments, grad_output=None):
        self.name, self.arguments = name, arguments
        self.grad_output = random_gradient(name, arguments) if grad_output is None else grad_output
        x = arguments["x"]

        small = x.numel() * len(arguments["codewords"]) <= LARGEST_RESIDUAL_TENSOR
        reference = getattr(encoding_references if small else matrix_forms, name)
        self.exact = evaluate(reference, arguments, self.grad_output, dtype=torch.float64)

        product = matrix_forms.product_of_16_bit_operands if x.itemsize == 2 else torch.bmm
        plain = partial(getattr(matrix_forms, name), product=product)
        # Three tries, because a result of few elements can come out right by luck.
        tries = [
            evaluate(plain, arguments, self.grad_output, dtype=compute_dtype(x.dtype))
            for _ in range(3)
        ]
        self.error_of_torch = {
            key: float(torch.stack([(got[key] - exact).abs().max() for got in tries]).max())
            for key, exact in self.exact.items()
        }

    def check(self, arguments=None, grad_output=None, wanted=None, function=None):
        """Runs the operator. Any tensors given here must hold the values of the problem's own."""
        arguments = arguments or self.arguments
        grad_output = self.grad_output if grad_output is None else grad_output
        function = function or getattr(torch.ops.encoding, self.name)
        got = evaluate(function, arguments, grad_output, wanted)
        assert got["output"].dtype == grad_output.dtype
        assert got["output"].is_contiguous()
        for key, tensor in got.items():
            allowance = TIMES_THE_ERROR_OF_TORCH * self.error_of_torch[key]
            try:
                assert_rounded_from(tensor, self.exact[key], allowance=allowance)
            except AssertionError as error:
                raise AssertionError(
                    f"{key} of {self.name}, with x of strides {arguments['x'].stride()}, where "
                    f"torch is off by {self.error_of_torch[key]:.3g}: {error}"
                ) from None
        return got

    def check_both_layouts(self, **options):
        for innermost in INNERMOST:
            self.check(with_innermost(self.name, self.arguments, innermost), **options)
