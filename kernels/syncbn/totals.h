// The two kinds of *total*, the result of a reduction over a channel. of() makes a partial total
// from the sums over a chunk of values, merge() combines two, and a value-initialised one is empty.
#pragma once

#include "kernels/core/portability.h"

namespace encoding_ops::kernels::syncbn {

// Σa and Σab.
template <typename Real>
struct Sums {
  static constexpr bool kNeedsPivot = false;

  Real sum_a;
  Real sum_ab;

  ENCODING_HOST_DEVICE static Sums of(Real /*count*/, Real /*pivot*/, Real sum_a, Real sum_ab) {
    return {sum_a, sum_ab};
  }

  ENCODING_HOST_DEVICE friend Sums merge(const Sums& a, const Sums& b) {
    return {a.sum_a + b.sum_a, a.sum_ab + b.sum_ab};
  }

  template <typename To>
  [[nodiscard]] Sums<To> as() const {
    return {static_cast<To>(sum_a), static_cast<To>(sum_ab)};
  }
};

// Count, mean and M2 = Σ(x − mean)². Unlike Σx², M2 keeps its precision when the mean is large.
template <typename Real>
struct CentralMoments {
  // Each chunk is summed relative to a *pivot*, one of its first values (the shifted-data method).
  // One pivot for a whole channel would lose the variance whenever that value is an outlier.
  static constexpr bool kNeedsPivot = true;

  Real count;
  Real mean;
  Real m2;

  // Here a = b = x − pivot.
  ENCODING_HOST_DEVICE static CentralMoments of(Real count, Real pivot, Real sum_a, Real sum_ab) {
    if (count == 0) return {};
    const Real mean_step = sum_a * inverse(count);
    const Real m2 = sum_ab - sum_a * mean_step;
    return {count, pivot + mean_step, m2 < 0 ? 0 : m2};
  }

  // Chan, Golub and LeVeque's update.
  ENCODING_HOST_DEVICE friend CentralMoments merge(const CentralMoments& a,
                                                   const CentralMoments& b) {
    const Real count = a.count + b.count;
    const Real delta = b.mean - a.mean;
    const Real mean_step = delta * (b.count * inverse(count));
    const CentralMoments merged{count, a.mean + mean_step,
                                a.m2 + b.m2 + delta * mean_step * a.count};
    if (a.count == 0) return b;
    return b.count == 0 ? a : merged;
  }

  template <typename To>
  [[nodiscard]] CentralMoments<To> as() const {
    return {static_cast<To>(count), static_cast<To>(mean), static_cast<To>(m2)};
  }

 private:
  ENCODING_HOST_DEVICE static Real inverse(Real count) {
#ifdef __CUDA_ARCH__
    // The approximate reciprocal is one instruction, and merges are on every block's critical path.
    if constexpr (sizeof(Real) == sizeof(float)) return __fdividef(1.0F, count);
#endif
    return 1 / count;
  }
};

}  // namespace encoding_ops::kernels::syncbn
