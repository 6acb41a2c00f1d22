// The two kinds of per-channel total. Each is made from a stretch of values and can be merged
// with another of its kind; a value-initialised one is empty.
#pragma once

#include "kernels/core/portability.h"

namespace encoding_ops::kernels::syncbn {

// Σa and Σab.
template <typename Real>
struct Sums {
  static constexpr bool kNeedsPivot = false;

  Real first;
  Real second;

  ENCODING_HOST_DEVICE static Sums of(Real /*count*/, Real /*pivot*/, Real first, Real second) {
    return {first, second};
  }

  ENCODING_HOST_DEVICE friend Sums merge(const Sums& a, const Sums& b) {
    return {a.first + b.first, a.second + b.second};
  }

  template <typename To>
  [[nodiscard]] Sums<To> as() const {
    return {static_cast<To>(first), static_cast<To>(second)};
  }
};

// Mean and Σ(x − mean)², which unlike Σx² keeps its digits when the mean is large.
template <typename Real>
struct Spread {
  // Each stretch is summed relative to its own first value. One pivot for a whole channel would
  // lose the variance whenever that value is an outlier.
  static constexpr bool kNeedsPivot = true;

  Real count;
  Real mean;
  Real squares;

  // From Σ(x − pivot) and Σ(x − pivot)².
  ENCODING_HOST_DEVICE static Spread of(Real count, Real pivot, Real first, Real second) {
    if (count == 0) return {};
    const Real shift = first * inverse(count);
    const Real squares = second - first * shift;
    return {count, pivot + shift, squares < 0 ? 0 : squares};
  }

  // Chan, Golub and LeVeque's update.
  ENCODING_HOST_DEVICE friend Spread merge(const Spread& a, const Spread& b) {
    const Real count = a.count + b.count;
    const Real distance = b.mean - a.mean;
    const Real shift = distance * (b.count * inverse(count));
    const Spread both{count, a.mean + shift, a.squares + b.squares + distance * shift * a.count};
    if (a.count == 0) return b;
    return b.count == 0 ? a : both;
  }

  template <typename To>
  [[nodiscard]] Spread<To> as() const {
    return {static_cast<To>(count), static_cast<To>(mean), static_cast<To>(squares)};
  }

 private:
  ENCODING_HOST_DEVICE static Real inverse(Real count) {
#ifdef __CUDA_ARCH__
    // One instruction: merges are on every block's critical path.
    if constexpr (sizeof(Real) == sizeof(float)) return __fdividef(1.0F, count);
#endif
    return 1 / count;
  }
};

}  // namespace encoding_ops::kernels::syncbn
