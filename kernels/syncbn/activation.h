// The activations that are fused into normalisation. `Pack` is Simd or Lanes.
#pragma once

#include <cstdint>

#include "kernels/core/dtypes.h"

namespace encoding_ops::kernels::syncbn {

enum class ActivationKind : uint8_t { kNone, kRelu, kLeakyRelu, kElu, kSilu };

template <typename Real>
struct Activation {
  using enum ActivationKind;

  ActivationKind kind = kNone;
  Real slope = 0;

  // Whether y = f(z) tells what f'(z) is.
  [[nodiscard]] bool output_gives_derivative() const { return kind != kSilu && slope >= 0; }

  [[nodiscard]] bool invertible() const {
    return kind == kNone || ((kind == kLeakyRelu || kind == kElu) && slope > 0);
  }

  // See Sweep::unswitch(). `ordinary` is the caller's own most common case.
  template <typename Loop>
  ENCODING_HOST_DEVICE void unswitch(bool ordinary, const Loop& loop) const {
    if (ordinary && kind == kNone) return loop();
    if (ordinary && kind == kRelu) return loop();
    if (ordinary && kind == kLeakyRelu) return loop();
    loop();
  }

  template <typename Pack>
  [[nodiscard]] ENCODING_HOST_DEVICE Pack apply(const Pack& z) const {
    if (kind == kRelu) return if_nonpositive(z, 0, z);
    if (kind == kLeakyRelu) return if_nonpositive(z, z * slope, z);
    if (kind == kNone) return z;
    if (kind == kElu) return if_nonpositive(z, expm1(z) * slope, z);
    return z * sigmoid(z);
  }

  // dy * f'(z)
  template <typename Pack>
  [[nodiscard]] ENCODING_HOST_DEVICE Pack backward(const Pack& dy, const Pack& z) const {
    if (kind == kRelu) return if_nonpositive(z, 0, dy);
    if (kind == kLeakyRelu) return if_nonpositive(z, dy * slope, dy);
    if (kind == kNone) return dy;
    if (kind == kElu) return if_nonpositive(z, dy * slope * exp(z), dy);
    const Pack s = sigmoid(z);
    return dy * s * multiply_add(z, 1 - s, 1);
  }

  // The same from y, if output_gives_derivative().
  template <typename Pack>
  [[nodiscard]] ENCODING_HOST_DEVICE Pack backward_from_output(const Pack& dy,
                                                               const Pack& y) const {
    if (kind == kRelu) return if_nonpositive(y, 0, dy);
    if (kind == kLeakyRelu) return if_nonpositive(y, dy * slope, dy);
    if (kind == kNone) return dy;
    return if_nonpositive(y, dy * (y + slope), dy);
  }

  // z from a y that was rounded to T, if invertible().
  template <typename T, typename Pack>
  [[nodiscard]] ENCODING_HOST_DEVICE Pack invert(const Pack& y) const {
    if (kind == kNone) return y;
    const Pack ratio = y * reciprocal(Pack(slope));
    if (kind == kLeakyRelu) return if_nonpositive(y, ratio, y);
    // A saturated elu rounds to -slope or beyond, where the logarithm is not finite.
    constexpr auto kFloor = static_cast<Real>(kUnitRoundoff<T> - 1);
    return if_nonpositive(y, log1p(if_nonpositive(ratio - kFloor, kFloor, ratio)), y);
  }

 private:
  template <typename Pack>
  ENCODING_HOST_DEVICE static Pack sigmoid(const Pack& z) {
    return reciprocal(1 + exp(-z));
  }
};

}  // namespace encoding_ops::kernels::syncbn
