"""Makes the view midway between a stereo pair from its true disparity, with depth and without.

The data are the motorcycle pair that ships in scikit-image, from the Middlebury 2014 benchmark:
D. Scharstein, H. Hirschmüller, Y. Kitajima, G. Krathwohl, N. Nešić, X. Wang and P. Westling,
"High-resolution stereo datasets with subpixel-accurate ground truth", GCPR 2014.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import skimage.data
import skimage.io
import torch
from torch import Tensor

from encoding_ops.functional import flow_projection, flow_warp, min_depth_flow_projection

Projection = Callable[..., Tensor]


def middle_view(left: Tensor, right: Tensor, flow: Tensor, project: Projection) -> Tensor:
    """`flow` leads from the left view to the right one."""
    to_left = project(flow / 2, fill_holes=True)
    # Every disparity is positive, so only a hole is zero. The left camera does not see those.
    is_hole = project(flow / 2)[:, :1] == 0
    right_sees = flow_warp(torch.ones_like(right), -to_left) > 0
    return torch.where(is_hole & right_sees, flow_warp(right, -to_left), flow_warp(left, to_left))


def right_view_error(left: Tensor, right: Tensor, flow: Tensor, project: Projection) -> Tensor:
    """Of each pixel. There is no photograph of the middle, but there is one of the far end."""
    return (flow_warp(left, project(flow, fill_holes=True)) - right).abs().mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("middle_view.png"), help="the picture")
    args = parser.parse_args()

    *pair, disparity = map(torch.tensor, skimage.data.stereo_motorcycle())
    left, right = torch.stack(pair).permute(0, 3, 1, 2).float().split(1)
    # An unknown disparity is infinite, so that pixel lands outside and takes no part.
    flow = torch.stack([-disparity, torch.zeros_like(disparity)])[None]
    # Nearer surfaces have larger disparities, and only the order matters.
    with_depth = partial(min_depth_flow_projection, inv_depth=disparity[None, None])
    projections: dict[str, Projection] = {"with": with_depth, "without": flow_projection}

    is_seen = with_depth(flow)[:, 0] != 0
    print("mean error of the right view, where the left camera sees it, in levels of 255")
    for name, project in projections.items():
        print(f"{name} depth: {right_view_error(left, right, flow, project)[is_seen].mean():.2f}")

    views = [middle_view(left, right, flow, project) for project in projections.values()]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    skimage.io.imsave(args.output, torch.cat(views, 3)[0].round().byte().permute(1, 2, 0).numpy())
    print(f"saved {args.output}: with depth on the left, without it on the right")


if __name__ == "__main__":
    main()
