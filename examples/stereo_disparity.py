"""Estimates the disparity of a stereo pair from a cost volume, and compares it with the truth.

The data are the motorcycle pair that ships in scikit-image, from the Middlebury 2014 benchmark:
D. Scharstein, H. Hirschmüller, Y. Kitajima, G. Krathwohl, N. Nešić, X. Wang and P. Westling,
"High-resolution stereo datasets with subpixel-accurate ground truth", GCPR 2014.
"""

import argparse
from pathlib import Path

import skimage.data
import skimage.io
import torch
import torch.nn.functional as F
from torch import Tensor

import encoding_ops
from encoding_ops.functional import correlation

DISPARITIES = 65  # from 0 to 64 pixels
FEATURE_PATCH = 5
WINDOW = 9
TOLERANCE = 2  # pixels


def patch_features(image: Tensor) -> Tensor:
    """Which neighbours are brighter than each pixel. That does not depend on the exposure."""
    gray = image.mean(1, keepdim=True)
    patches = F.unfold(gray, FEATURE_PATCH, padding=FEATURE_PATCH // 2).unflatten(2, gray.shape[2:])
    return torch.tanh(100 * (patches - gray))


def match_scores(left: Tensor, right: Tensor) -> Tensor:
    """(disparity, H, W): how well each window of `left` matches the one that far to its left."""
    # The displacements are centred on zero, so move the right image by half of their range.
    reach = DISPARITIES // 2
    volume = correlation(
        F.pad(left, (0, reach)),
        F.pad(right, (reach, 0)),
        kernel_size=WINDOW,
        patch_size=(1, DISPARITIES),
        padding=WINDOW // 2,
    )
    return volume[0, 0, :, :, :-reach].flip(0)


def subpixel_peak(scores: Tensor) -> Tensor:
    """The top of the parabola through the best score and its two neighbours."""
    best = scores.argmax(0, keepdim=True).clamp(1, len(scores) - 2)
    before, peak, after = (scores.gather(0, best + step) for step in (-1, 0, 1))
    offset = (after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-6)
    return (best + offset.clamp(-1, 1))[0]


def estimate_disparity(images: Tensor) -> Tensor:
    """From the left and the right image, (2, 3, H, W), to the left one's disparity, (H, W)."""
    features = F.normalize(patch_features(images), dim=1)
    return subpixel_peak(match_scores(*features.split(1)))


def save_picture(path: Path, left: Tensor, estimate: Tensor, truth: Tensor) -> None:
    """Above, the left image and its bad pixels in cyan. Below, the estimate and the truth."""
    bad = truth.isfinite() & ((estimate - truth).abs() > TOLERANCE)
    marked = torch.where(bad, left.new_tensor([0, 1, 1]).view(3, 1, 1), left)
    disparities = torch.cat([estimate, truth.nan_to_num(posinf=0)], 1) / (DISPARITIES - 1)
    picture = torch.cat([torch.cat([left, marked], 2), disparities.expand(3, -1, -1)], 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    skimage.io.imsave(path, (255 * picture.clamp(0, 1)).byte().permute(1, 2, 0).cpu().numpy())


def main() -> None:
    has_gpu = torch.cuda.is_available() and encoding_ops.build_info()["cuda"] is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("disparity.png"), help="the picture")
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    args = parser.parse_args()

    *pair, truth = (torch.tensor(a, device=args.device) for a in skimage.data.stereo_motorcycle())
    images = torch.stack(pair).permute(0, 3, 1, 2) / 255
    estimate = estimate_disparity(images)

    errors = (estimate - truth).abs()[truth.isfinite()]
    print(f"{len(errors):,} pixels have a true disparity")
    print(f"median error: {errors.median():.2f} px, mean error: {errors.mean():.2f} px")
    print(f"within {TOLERANCE} px: {(errors <= TOLERANCE).float().mean():.1%}")
    save_picture(args.output, images[0], estimate, truth)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
