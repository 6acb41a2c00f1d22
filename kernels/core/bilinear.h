// Where a real position lies among pixel centres, and the weights of its neighbours.
#pragma once

#include <cmath>

#include "kernels/core/integer.h"

namespace encoding_ops::kernels {

// Kernels that sample keep coordinates in ints, with room to add two of them.
inline constexpr int kMaxSide = (1 << 29) - 1;

template <typename Real>
struct LinearTaps {
  int cell;       // the pixel at or before the position
  Real fraction;  // NaN if the position is not finite

  // For a position that is known to be in the range of an int.
  ENCODING_HOST_DEVICE static LinearTaps at(Real position) {
    const Real whole = std::floor(position);
    return {static_cast<int>(whole), position - whole};
  }

  // Of pixel cell + tap, for tap 0 or 1.
  [[nodiscard]] ENCODING_HOST_DEVICE Real weight(int tap) const {
    return tap == 0 ? 1 - fraction : fraction;
  }
};

// Only the cell is clamped, so that any value is safe as an index. NaN gives `low`.
template <typename Real>
ENCODING_HOST_DEVICE LinearTaps<Real> locate(Real position, int low, int high) {
  constexpr Real kFar = 0x1p30;
  const Real whole = std::floor(position);
  const Real not_far_below = whole > -kFar ? whole : -kFar;
  const Real near = not_far_below < kFar ? not_far_below : kFar;
  return {clamp(static_cast<int>(near), low, high), position - whole};
}

}  // namespace encoding_ops::kernels
