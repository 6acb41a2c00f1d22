// A row of `rois`, and what becomes of it on a map.
#pragma once

#include "kernels/core/view.h"
#include "kernels/detection/geometry/footprint.h"

namespace encoding_ops::kernels::detection {

// Never fused with an addition, so that equal corners are exactly zero apart.
template <typename Real>
ENCODING_HOST_DEVICE Real rounded_product(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  const volatile Real product = a * b;
  return product;
#endif
}

template <typename Real>
struct Roi {
  Real image;
  Real x1, y1, x2, y2;

  ENCODING_HOST_DEVICE static Roi at(const View<const Real, 2>& rois, int index) {
    return {rois(index, 0), rois(index, 1), rois(index, 2), rois(index, 3), rois(index, 4)};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Roi scaled(Real scale) const {
    return {image, rounded_product(x1, scale), rounded_product(y1, scale),
            rounded_product(x2, scale), rounded_product(y2, scale)};
  }

  // Of a scaled roi. -1 if the roi is void.
  [[nodiscard]] ENCODING_HOST_DEVICE int image_among(int images) const {
    const auto is_near = [](Real coordinate) { return std::fabs(coordinate) <= kFarthest; };
    const int index = locate(image, -1, images).cell;
    return index < images && is_near(x1) && is_near(y1) && is_near(x2) && is_near(y2) ? index : -1;
  }
};

// The default region is void: its axes touch no pixel.
template <typename Axis>
struct Region {
  int image = 0;
  int level = 0;
  Axis y;
  Axis x;
};

// Of some rows of a region's bins.
template <typename Pooler>
ENCODING_HOST_DEVICE Footprint footprint_of_roi(const Pooler& pooler, int roi, Span rows) {
  const auto region = pooler.region(roi);
  return Footprint::of(region.image * pooler.level_count + region.level, region.y.pixels_of(rows),
                       region.x.pixels_of({0, pooler.columns}));
}

}  // namespace encoding_ops::kernels::detection
