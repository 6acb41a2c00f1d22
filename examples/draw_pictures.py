"""Draws the manual's pictures of what each family of operators computes.

The photographs ship in scikit-image. The motorcycle pair is from the Middlebury 2014 benchmark, as
stereo_disparity.py says. The astronaut (NASA) and the rocket (SpaceX) are in the public domain, and
the coffee cup and the cat are CC0.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from encoding_ops import functional as ops
from middle_view import middle_view
from stereo_disparity import DISPARITIES, estimate_disparity

Panels = dict[str, Image.Image]  # by title

WIDTH, GAP, TITLE_HEIGHT = 840, 8, 26
BOX_COLOURS = ["yellow", "cyan", "lime", "magenta"]


def as_tensor(photograph: np.ndarray) -> Tensor:
    return torch.tensor(photograph).permute(2, 0, 1)[None] / 255


def as_image(tensor: Tensor) -> Image.Image:
    """From (1, C, H, W), with one channel or three and values from 0 to 1."""
    levels = (255 * tensor[0].clamp(0, 1)).round().byte().expand(3, -1, -1)
    return Image.fromarray(levels.permute(1, 2, 0).numpy())


def enlarged(tensor: Tensor, factor: int) -> Tensor:
    return F.interpolate(tensor, scale_factor=factor)


def syncbn() -> Panels:
    """A dark image on one rank and a bright one on another."""
    rocket, cat = (as_tensor(getattr(skimage.data, name)()) for name in ("rocket", "chelsea"))
    ranks = [rocket[..., 120:420, 220:420], 0.25 + cat[..., 90:290]]

    def normalized(batch: Tensor) -> Tensor:
        weight, bias = torch.full([1], 0.22), torch.full([1], 0.5)  # into the range of a picture
        return ops.syncbn_forward(batch, weight, bias, None, None)

    batch = torch.cat(ranks).mean(1, keepdim=True)
    # A process group gives the result of one call on all of its ranks' values.
    batches = {
        "the inputs of two ranks": batch,
        "each rank's own statistics": torch.cat([normalized(rank) for rank in batch.split(1)]),
        "synchronized statistics": normalized(batch),
    }
    return {title: as_image(torch.cat(x.split(1), 3)) for title, x in batches.items()}


def residual_plot(x: Tensor, tints: Tensor, codewords: Tensor, residuals: Tensor) -> Image.Image:
    """Each pixel is a dot at its two features, and each residual an arrow from its codeword."""
    cells, cell_size = 200, 4
    canvas = torch.full([1, 3, cells, cells], 0.96)
    columns, rows = (x[0].flatten(1) * (cells - 1)).long()
    canvas[0, :, cells - 1 - rows, columns] = 0.3 + 0.7 * tints[0].flatten(1)
    plot = as_image(enlarged(canvas, cell_size))
    pen = ImageDraw.Draw(plot)
    for codeword, residual in zip(codewords, residuals, strict=True):
        start, end = (plot.width * complex(p[0], 1 - p[1]) for p in (codeword, codeword + residual))
        back = 24 * (start - end) / abs(start - end)
        arrow = [start, end, end + back * (1 + 0.5j), end, end + back * (1 - 0.5j)]
        pen.line([(p.real, p.imag) for p in arrow], "black", 6, "curve")
        pen.circle((start.real, start.imag), 13, "white", "black", 5)
    return plot


def encoding() -> Panels:
    """The features are each pixel's red and green, so that they can be plotted."""
    photograph = as_tensor(skimage.data.coffee())[..., 100:500]
    x = photograph[:, :2]
    codewords = torch.tensor([[0.3, 0.22], [0.55, 0.04], [0.6, 0.48], [0.93, 0.42], [0.78, 0.88]])
    palette = [[68, 119, 170], [238, 102, 119], [34, 136, 51], [204, 187, 68], [102, 204, 238]]
    colours = torch.tensor(palette) / 255
    scale = torch.full([len(codewords)], -100.0)

    assignments = ops.scaled_l2(x.flatten(2).mT, codewords, scale).softmax(2)
    mean_residuals = ops.encode(x, codewords, scale)[0] / assignments[0].sum(0)[:, None]
    tints = (assignments @ colours).mT.reshape(photograph.shape)
    return {
        "input": as_image(photograph),
        "soft assignments to 5 codewords": as_image(tints),
        "encode: a residual per codeword": residual_plot(x, tints, codewords, mean_residuals),
    }


def rectify() -> Panels:
    size, padding = 5, 2
    x = F.interpolate(as_tensor(skimage.data.chelsea()), (40, 60), mode="area")
    blurred = F.conv2d(x, torch.full([3, 1, size, size], size**-2), padding=padding, groups=3)
    rectified = ops.rectify(blurred, [40, 60], [size] * 2, [1, 1], [padding] * 2, [1, 1])
    results = {"input": x, "5 x 5 mean with zero padding": blurred, "rectify": rectified}
    return {title: as_image(enlarged(result, 10)) for title, result in results.items()}


def correlation() -> Panels:
    *pair, truth = skimage.data.stereo_motorcycle()
    images = torch.cat([as_tensor(photograph) for photograph in pair])

    def coloured(disparity: Tensor) -> Image.Image:
        gray = as_image(disparity.nan_to_num(posinf=0)[None, None] / (DISPARITIES - 1))
        return ImageOps.colorize(gray.convert("L"), "#000020", "#fff59d", "#c2388a")

    return {
        "left image": as_image(images[:1]),
        "disparity from correlation": coloured(estimate_disparity(images)),
        "ground truth": coloured(torch.tensor(truth)),
    }


def detection() -> Panels:
    """The candidates are jittered copies of four boxes, scored by how little they moved."""
    photograph = as_tensor(skimage.data.astronaut())
    objects = torch.tensor(
        [[150, 30, 300, 200], [350, 20, 470, 270], [120, 330, 220, 430], [285, 345, 490, 495]]
    )
    jitter = 9 * torch.randn(8, *objects.shape, generator=torch.Generator().manual_seed(0))
    boxes, scores = (objects + jitter).flatten(0, 1), -jitter.norm(dim=2).flatten()
    kept = sorted(ops.nms(boxes, scores, 0.4).tolist(), key=lambda index: index % len(objects))
    pooled = ops.roi_align(photograph, [boxes[kept]], 14, aligned=True)

    def with_boxes(indices: list[int], width: int) -> Image.Image:
        image = as_image(photograph)
        for index in indices:
            colour = BOX_COLOURS[index % len(objects)]
            ImageDraw.Draw(image).rectangle(boxes[index].tolist(), outline=colour, width=width)
        return image

    grid = Image.new("RGB", (512, 512), "white")
    for place, (bins, colour) in enumerate(zip(pooled.split(1), BOX_COLOURS, strict=True)):
        tile = ImageOps.expand(as_image(enlarged(bins, 17)), 6, colour)
        grid.paste(tile, (262 * (place % 2), 262 * (place // 2)))
    return {
        f"{len(boxes)} candidate boxes": with_boxes(list(range(len(boxes))), 2),
        "nms": with_boxes(kept, 5),
        "roi_align to 14 x 14": grid,
    }


def interpolation() -> Panels:
    *pair, disparity = skimage.data.stereo_motorcycle()
    left, right = map(as_tensor, pair)
    inv_depth = torch.tensor(disparity)[None, None]
    flow = torch.cat([-inv_depth, torch.zeros_like(inv_depth)], 1)
    with_depth = partial(ops.min_depth_flow_projection, inv_depth=inv_depth)
    views = {
        "both cameras, overlaid": (left + right) / 2,
        "flow_projection": middle_view(left, right, flow, ops.flow_projection),
        "min_depth_flow_projection": middle_view(left, right, flow, with_depth),
    }
    return {title: as_image(view[..., 90:400, 380:690]) for title, view in views.items()}


def side_by_side(panels: Panels) -> Image.Image:
    """The panels have the same proportions."""
    width = (WIDTH - GAP) // len(panels) - GAP
    first = next(iter(panels.values()))
    height = width * first.height // first.width
    picture = Image.new("RGB", (WIDTH, TITLE_HEIGHT + height + GAP), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(15)
    for place, (title, panel) in enumerate(panels.items()):
        left = GAP + place * (width + GAP)
        picture.paste(panel.resize((width, height), Image.Resampling.LANCZOS), (left, TITLE_HEIGHT))
        pen.text((left + width / 2, TITLE_HEIGHT / 2), title, "black", font, anchor="mm")
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="folder for the pictures")
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    for draw in (syncbn, encoding, rectify, correlation, detection, interpolation):
        path = args.output / f"{draw.__name__}.webp"
        side_by_side(draw()).save(path, quality=80)
        print(f"saved {path}")


if __name__ == "__main__":
    main()
