// The range tests of the operators. A pixel is *active* if it lands in the operator's domain.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/core/portability.h"

namespace encoding_ops::kernels::interpolation {

// A closed interval. NaN is in none.
template <typename Real>
struct Interval {
  Real low;
  Real high;

  // Rounds `high` down: a float cannot hold every size above 2^24, and rounding up would let a
  // position leave the frame.
  static Interval up_to(Real low, double high) {
    const auto rounded = static_cast<Real>(high);
    constexpr Real kDown = -std::numeric_limits<Real>::infinity();
    return {low, rounded > high ? std::nextafter(rounded, kDown) : rounded};
  }
  static Interval below(Real low, double bound) { return up_to(low, std::nextafter(bound, low)); }
  static Interval magnitude_below(double bound) {
    const Real high = below(0, bound).high;
    return {-high, high};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool contains(Real value) const {
    return (value >= low) & (value <= high);
  }
};

template <typename Real>
struct Domain {
  Interval<Real> x;
  Interval<Real> y;

  // [0, size - 1] on each axis: from the first pixel's centre to the last one's.
  static Domain inside(int height, int width) {
    return {Interval<Real>::up_to(0, width - 1), Interval<Real>::up_to(0, height - 1)};
  }
  // [first, size) on each axis.
  static Domain starting_at(Real first, int height, int width) {
    return {Interval<Real>::below(first, width), Interval<Real>::below(first, height)};
  }
  // |u| < width / 2 and |v| < height / 2. This one tests the flow, not where it lands.
  static Domain flow_within_half(int height, int width) {
    return {Interval<Real>::magnitude_below(width / 2.0),
            Interval<Real>::magnitude_below(height / 2.0)};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool contains(Real at_x, Real at_y) const {
    return x.contains(at_x) & y.contains(at_y);
  }
};

}  // namespace encoding_ops::kernels::interpolation
