"""Random problems for the correlation family."""

from functools import partial

import torch
from torch import Tensor

from encoding_ops import functional
from families.correlation.stock import AllPairs, shifted_products
from harness.draw import Draw
from harness.flows import pixel_grid
from harness.grid_sample import grid_of, sample_with_border, warp_problem
from harness.random_shapes import REFERENCE, Maker, Problem


def correlation(draw: Draw) -> Problem:
    patch = draw.choice([(3, 3), (7, 7), (9, 9), (9, 9), (1, 49), (21, 21)])
    spacing, kernel = draw.choice([(1, 1), (1, 1), (2, 1), (1, 3)])
    shape = draw.shape(cost=patch[0] * patch[1] / 4)
    ours = partial(
        functional.correlation,
        kernel_size=kernel,
        patch_size=patch,
        padding=kernel // 2,
        dilation_patch=spacing,
    )
    stock = partial(shifted_products, patch=patch, spacing=spacing, kernel=kernel)
    label = draw.describe(shape, f"patch {patch[0]}×{patch[1]}, spacing {spacing}, kernel {kernel}")
    return Problem(label, [draw.maps(shape), draw.maps(shape)], ours, REFERENCE, stock)


def flownet_correlation(draw: Draw) -> Problem:
    reach, spacing = draw.choice([(3, 1), (4, 1), (4, 1), (6, 2), (20, 2)])
    side = 2 * reach // spacing + 1
    shape = draw.shape(cost=side * side / 4)
    return Problem(
        draw.describe(shape, f"displacement {reach}, stride {spacing}"),
        [draw.maps(shape), draw.maps(shape)],
        lambda a, b: functional.flownet_correlation(a, b, reach, 1, reach, 1, spacing),
        REFERENCE,
        lambda a, b: shifted_products(a, b, (side, side), spacing, 1).flatten(1, 2) / shape[1],
    )


def local_correlation(draw: Draw) -> Problem:
    radius, channels = draw.choice([1, 3, 4, 4, 7]), draw.choice([128, 256, draw.size(1, 256)])
    while True:
        shape = batch, _, height, width = draw.shape(cost=2, channels=channels)
        queries = batch * height * width
        # The peer's volume must fit, and cuDNN's grid_sample takes no larger batch.
        if (
            queries * (height * width + (2 * radius + 1) ** 2) <= 2 * draw.budget
            and queries < 2**16
        ):
            break
    flow, kind = draw.flow(shape)
    coords = pixel_grid(batch, height, width, draw.device) + flow.detach()

    def all_pairs(fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> Tensor:
        return AllPairs(fmap1, fmap2, 1, radius)(coords)

    return Problem(
        draw.describe(shape, f"radius {radius}", kind),
        [draw.maps(shape), draw.maps(shape), coords],
        partial(functional.local_correlation, radius=radius),
        "all pairs",
        all_pairs,
        exact=lambda *inputs: all_pairs(*inputs) * channels**0.5,
    )


def channelnorm(draw: Draw) -> Problem:
    shape = draw.shape()
    stock = partial(torch.linalg.vector_norm, dim=1, keepdim=True)
    inputs = [draw.maps(shape)]
    return Problem(draw.describe(shape), inputs, functional.channelnorm, "vector_norm", stock)


def _resampled(input: Tensor, flow: Tensor) -> Tensor:
    return sample_with_border(input, grid_of(flow))


PROBLEMS: dict[str, Maker] = {
    "correlation": correlation,
    "flownet_correlation": flownet_correlation,
    "local_correlation": local_correlation,
    "resample2d": partial(warp_problem, functional.resample2d, _resampled),
    "channelnorm": channelnorm,
}
