// Where the points of roi_crop's grids fall. Each point is one bin: a bilinear sample with zero
// padding. Along each axis, -1 is the centre of the first pixel and 1 that of the last.
#pragma once

#include "kernels/core/view.h"
#include "kernels/detection/geometry/footprint.h"

namespace encoding_ops::kernels::detection {

// One coordinate of a point. A tap that is off the map takes the pixel of the other tap and a
// weight of zero, so both are safe to read.
template <typename Real>
struct CropAxis {
  bool on_map = false;
  Taps<Real> taps{};
  Real slope[2] = {};  // each weight's derivative with respect to the grid's value

  ENCODING_HOST_DEVICE static CropAxis at(Real value, int size) {
    const Real half = static_cast<Real>(size - 1) / 2;
    const Real position = (value + 1) * half;
    const auto [cell, fraction] = locate(position, -2, size);
    const bool has_first = cell >= 0;
    const bool has_second = cell + 1 < size;
    return {cell >= -1 && cell < size && position <= kMaxCoordinate,
            {{has_first ? cell : 0, has_second ? cell + 1 : cell},
             {has_first ? 1 - fraction : 0, has_second ? fraction : 0}},
            {has_first ? -half : 0, has_second ? half : 0}};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Span pixels() const {
    return {taps.pixel[0], taps.pixel[1] + 1};
  }
};

template <typename Real>
struct CropPoint {
  CropAxis<Real> y;
  CropAxis<Real> x;

  [[nodiscard]] ENCODING_HOST_DEVICE bool on_map() const { return y.on_map && x.on_map; }

  [[nodiscard]] ENCODING_HOST_DEVICE Footprint footprint(int image) const {
    return on_map() ? Footprint::of(image, y.pixels(), x.pixels()) : Footprint{};
  }

  // The gradient of the grid's y (axis 0) or x (axis 1). `dots` holds, for the four taps in
  // row-major order, the dot product over channels of the tap's pixel and the incoming gradient.
  [[nodiscard]] ENCODING_HOST_DEVICE Real gradient(int axis, const Real (&dots)[4]) const {
    Real sum = 0;
    ENCODING_UNROLL
    for (int tap = 0; tap < 4; ++tap) {
      sum += dots[tap] * (axis == 0 ? y.slope[tap / 2] * x.taps.weight[tap % 2]
                                    : y.taps.weight[tap / 2] * x.slope[tap % 2]);
    }
    return sum;
  }
};

template <typename Real>
struct RoiCrop {
  static constexpr int level_count = 1;  // NOLINT(readability-identifier-naming): as in RoiAlign

  View<const Real, 4> grid;
  int grids_per_image = 0;
  int rows = 0;  // of points
  int columns = 0;
  int height = 0;
  int width = 0;

  [[nodiscard]] ENCODING_HOST_DEVICE int image_of(int roi) const { return roi / grids_per_image; }

  [[nodiscard]] ENCODING_HOST_DEVICE CropPoint<Real> point(int roi, int row, int column) const {
    return {CropAxis<Real>::at(grid(roi, row, column, 0), height),
            CropAxis<Real>::at(grid(roi, row, column, 1), width)};
  }
};

}  // namespace encoding_ops::kernels::detection
