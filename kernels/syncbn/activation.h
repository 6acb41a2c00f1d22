// The activations that are fused into normalization. `Vec` is Simd or ThreadVector.
#pragma once

#include <cstdint>
#include <numbers>

#include "kernels/core/dtypes.h"

namespace encoding_ops::kernels::syncbn {

enum class ActivationKind : uint8_t {
  kNone,
  kRelu,
  kLeakyRelu,
  kElu,
  kSilu,
  kRelu6,
  kHardswish,
  kGelu
};

template <typename Real>
struct Activation {
  using enum ActivationKind;

  ActivationKind kind = kNone;
  Real slope = 0;

  // Whether f'(z) can be computed from y = f(z) alone.
  [[nodiscard]] bool output_gives_derivative() const {
    return (kind == kNone || kind == kRelu || kind == kLeakyRelu || kind == kElu) && slope >= 0;
  }

  [[nodiscard]] bool invertible() const {
    return kind == kNone || ((kind == kLeakyRelu || kind == kElu) && slope > 0);
  }

  // See Sweep::unswitch(). Specializes only if the caller's own flags are in their `common_case`.
  template <typename Loop>
  ENCODING_HOST_DEVICE void unswitch(bool common_case, const Loop& loop) const {
    if (common_case && kind == kNone) return loop();
    if (common_case && kind == kRelu) return loop();
    if (common_case && kind == kLeakyRelu) return loop();
#ifndef __CUDA_ARCH__  // a GPU's branches are cheap beside these functions, and its registers few
    if (common_case && kind == kSilu) return loop();
    if (common_case && kind == kRelu6) return loop();
    if (common_case && kind == kHardswish) return loop();
#endif
    loop();
  }

  template <typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Vec apply(const Vec& z) const {
    if (kind == kRelu) return if_nonpositive(z, 0, z);
    if (kind == kLeakyRelu) return if_nonpositive(z, z * slope, z);
    if (kind == kNone) return z;
    if (kind == kElu) return if_nonpositive(z, expm1(z) * slope, z);
    if (kind == kRelu6) return clamp(z, Real{6});
    if (kind == kHardswish) return z * clamp(multiply_add(z, Real{1} / 6, Real{0.5}), Real{1});
    if (kind == kGelu) return z * normal_cdf(z);
    return z * sigmoid(z);
  }

  // dy * f'(z)
  template <typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Vec backward(const Vec& dy, const Vec& z) const {
    if (kind == kRelu) return if_nonpositive(z, 0, dy);
    if (kind == kLeakyRelu) return if_nonpositive(z, dy * slope, dy);
    if (kind == kNone) return dy;
    if (kind == kElu) return if_nonpositive(z, dy * slope * exp(z), dy);
    if (kind == kRelu6) return if_nonpositive(z, 0, if_nonpositive(6 - z, 0, dy));
    if (kind == kHardswish) {
      const Vec between = dy * multiply_add(z, Real{1} / 3, Real{0.5});
      return if_nonpositive(z + 3, 0, if_nonpositive(3 - z, dy, between));
    }
    if (kind == kGelu) return dy * multiply_add(z, normal_density(z), normal_cdf(z));
    const Vec s = sigmoid(z);
    return dy * s * multiply_add(z, 1 - s, 1);
  }

  // dy * f'(z) from y = f(z). Requires output_gives_derivative().
  template <typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Vec backward_from_output(const Vec& dy, const Vec& y) const {
    if (kind == kRelu) return if_nonpositive(y, 0, dy);
    if (kind == kLeakyRelu) return if_nonpositive(y, dy * slope, dy);
    if (kind == kNone) return dy;
    return if_nonpositive(y, dy * (y + slope), dy);
  }

  // Recovers z from a y that was rounded to T. Requires invertible().
  template <typename T, typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Vec invert(const Vec& y) const {
    if (kind == kNone) return y;
    const Vec ratio = y * reciprocal(Vec(slope));
    if (kind == kLeakyRelu) return if_nonpositive(y, ratio, y);
    // A saturated elu rounds to -slope or beyond, where the logarithm is not finite.
    constexpr auto kFloor = static_cast<Real>(kUnitRoundoff<T> - 1);
    return if_nonpositive(y, log1p(if_nonpositive(ratio - kFloor, kFloor, ratio)), y);
  }

 private:
  static constexpr Real kInverseSqrt2 = std::numbers::sqrt2_v<Real> / 2;

  template <typename Vec>
  ENCODING_HOST_DEVICE static Vec normal_cdf(const Vec& z) {
    return multiply_add(erf(z * kInverseSqrt2), Real{0.5}, Real{0.5});
  }

  template <typename Vec>
  ENCODING_HOST_DEVICE static Vec normal_density(const Vec& z) {
    return exp(z * z * Real{-0.5}) * (kInverseSqrt2 * std::numbers::inv_sqrtpi_v<Real>);
  }

  // To [0, top]. NaN stays NaN.
  template <typename Vec>
  ENCODING_HOST_DEVICE static Vec clamp(const Vec& z, Real top) {
    return if_nonpositive(z, 0, if_nonpositive(top - z, top, z));
  }

  template <typename Vec>
  ENCODING_HOST_DEVICE static Vec sigmoid(const Vec& z) {
    return reciprocal(1 + exp(-z));
  }
};

}  // namespace encoding_ops::kernels::syncbn
