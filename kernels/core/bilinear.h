// Linear interpolation along one axis: the two pixels around a position, and their weights.
#pragma once

#include <cmath>

#include "kernels/core/integer.h"

namespace encoding_ops::kernels {

// The largest height or width. Kernels keep coordinates in ints, and need room to add two of them.
inline constexpr int kMaxSide = (1 << 29) - 1;

// fmax and fmin, for a `b` that is not NaN unless `a` is. On the host those are library calls.
template <typename Real>
ENCODING_HOST_DEVICE Real greater_of(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return std::fmax(a, b);
#else
  return a > b ? a : b;
#endif
}

template <typename Real>
ENCODING_HOST_DEVICE Real lesser_of(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return std::fmin(a, b);
#else
  return a < b ? a : b;
#endif
}

template <typename Real>
struct LinearTaps {
  int cell;       // the pixel at or before the position
  Real fraction;  // NaN if the position is not finite

  // For a position that is known to be in the range of an int.
  ENCODING_HOST_DEVICE static LinearTaps at(Real position) {
    const Real whole = std::floor(position);
    return {static_cast<int>(whole), position - whole};
  }

  // The weight of pixel cell + tap, for tap 0 or 1.
  [[nodiscard]] ENCODING_HOST_DEVICE Real weight(int tap) const {
    return tap == 0 ? 1 - fraction : fraction;
  }
};

// The taps of any position, even a non-finite one. The cell is clamped to [low, high], so it is
// safe as an index, and NaN gives `low`. The fraction is not clamped.
template <typename Real>
ENCODING_HOST_DEVICE LinearTaps<Real> locate(Real position, int low, int high) {
  constexpr Real kIntLimit = 0x1p30;
  const Real whole = std::floor(position);
  const Real bounded_below = whole > -kIntLimit ? whole : -kIntLimit;
  const Real bounded = bounded_below < kIntLimit ? bounded_below : kIntLimit;
  return {clamp(static_cast<int>(bounded), low, high), position - whole};
}

}  // namespace encoding_ops::kernels
