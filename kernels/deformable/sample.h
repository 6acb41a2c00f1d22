// One bilinear sample of a map that is zero outside its frame. Its *corners* are the four pixels
// around it, numbered row by row.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/core/frame.h"

namespace encoding_ops::kernels::deformable {

inline constexpr int kCorners = 4;

// A frame whose pixels are numbered row by row, from `first` on.
struct Level {
  int first;
  Point frame;
};

template <typename Real>
struct SampleGradient {
  Real y;
  Real x;
  Real scale;
};

// The default sample lies outside every frame.
template <typename Real>
struct Sample {
  Point cell = {-2, -2};  // of the first corner
  Real down = 0;
  Real right = 0;
  Real scale = 0;  // the attention weight, or the mask

  // A position that is not finite has its cell outside the frame, so its NaN is dropped here.
  ENCODING_HOST_DEVICE static Sample at(LinearTaps<Real> y, LinearTaps<Real> x, Real scale,
                                        Point frame) {
    const Point cell{y.cell, x.cell};
    const bool touches = is_in_frame(cell + Point{1, 1}, frame + Point{1, 1});
    return touches ? Sample{cell, y.fraction, x.fraction, scale} : Sample{};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool has(int corner, const Level& level) const {
    return is_in_frame(cell + Point{corner / 2, corner % 2}, level.frame);
  }

  // The number of a corner. For one outside the frame it may have wrapped around.
  [[nodiscard]] ENCODING_HOST_DEVICE unsigned number(int corner, const Level& level) const {
    const unsigned row = cell.y + corner / 2;
    return row * level.frame.x + level.first + cell.x + corner % 2;
  }

  // The same, or -1 outside the frame.
  [[nodiscard]] ENCODING_HOST_DEVICE int pixel(int corner, const Level& level) const {
    return has(corner, level) ? static_cast<int>(number(corner, level)) : -1;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Real weight(int corner) const {
    return scale * (corner < 2 ? 1 - down : down) * (corner % 2 == 0 ? 1 - right : right);
  }

  // From each corner's dot product with the incoming gradient. The position is in pixels.
  [[nodiscard]] ENCODING_HOST_DEVICE SampleGradient<Real> gradient(
      const Real (&dots)[kCorners]) const {
    const Real upper = (1 - right) * dots[0] + right * dots[1];
    const Real lower = (1 - right) * dots[2] + right * dots[3];
    return {.y = scale * (lower - upper),
            .x = scale * ((1 - down) * (dots[1] - dots[0]) + down * (dots[3] - dots[2])),
            .scale = (1 - down) * upper + down * lower};
  }
};

}  // namespace encoding_ops::kernels::deformable
