// A row of `rois`, and its geometry on a map.
#pragma once

#include "kernels/core/view.h"
#include "kernels/detection/geometry/footprint.h"

namespace encoding_ops::kernels::detection {

// A product that is never contracted into an FMA, so that equal corners stay exactly zero apart.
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

  // For a scaled roi. Returns -1 if the roi is *void*: its image does not exist, or a coordinate is
  // NaN or out of range.
  [[nodiscard]] ENCODING_HOST_DEVICE int image_index(int images) const {
    const auto in_range = [](Real coordinate) { return std::fabs(coordinate) <= kMaxCoordinate; };
    const int index = locate(image, -1, images).cell;
    return index < images && in_range(x1) && in_range(y1) && in_range(x2) && in_range(y2) ? index
                                                                                          : -1;
  }
};

// Axis is a SampledAxis or a BinnedAxis. The default is a void roi, whose axes touch no pixel.
template <typename Axis>
struct RoiGeometry {
  int image = 0;
  int level = 0;
  Axis y;
  Axis x;
};

// The footprint of a rectangle of a roi's bins.
template <typename Pooler>
ENCODING_HOST_DEVICE Footprint footprint_of_roi(const Pooler& pooler, int roi, Span rows,
                                                Span columns) {
  const auto geometry = pooler.geometry(roi);
  return Footprint::of(geometry.image * pooler.level_count + geometry.level,
                       geometry.y.pixels_of(rows), geometry.x.pixels_of(columns));
}

}  // namespace encoding_ops::kernels::detection
