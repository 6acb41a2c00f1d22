// `channelnorm`: the p-norm over the channels of each pixel.
//
//   output[pixel] = (sum over c of |input[c, pixel]|^degree)^(1 / degree)
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/core/context.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::correlation {

// The arithmetic for any degree. Kernels have a faster form of it for degree 2.
template <typename Real>
struct Norm {
  static constexpr Real kMaxFinite = std::numeric_limits<Real>::max();
  // The reciprocal of a smaller norm may overflow.
  static constexpr Real kMinNormal = std::numeric_limits<Real>::min();
  static constexpr Real kMinSafeSum = kMinNormal * 0x1p28F;

  Real degree;

  [[nodiscard]] ENCODING_HOST_DEVICE Real term(Real value) const {
    return std::pow(std::abs(value), degree);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Real of_sum(Real sum) const {
    return std::pow(sum, 1 / degree);
  }
  // Whether a sum of terms has overflowed, or may have lost some of them to underflow.
  [[nodiscard]] ENCODING_HOST_DEVICE static bool is_out_of_range(Real sum) {
    return sum < kMinSafeSum || sum > kMaxFinite;
  }
  // The slow path for such a pixel: the norm of value(channel), with each value first divided by
  // the max magnitude.
  template <typename Value>
  [[nodiscard]] ENCODING_HOST_DEVICE Real rescaled(int64_t channels, const Value& value) const {
    Real max_abs = 0;
    ENCODING_UNROLL_BY(1)
    for (int64_t c = 0; c < channels; ++c) max_abs = std::fmax(max_abs, std::abs(value(c)));
    if (max_abs == 0 || max_abs > kMaxFinite) return max_abs;
    Real sum = 0;
    ENCODING_UNROLL_BY(1)
    for (int64_t c = 0; c < channels; ++c) {
      const Real ratio = value(c) / max_abs;
      sum += degree == 2 ? ratio * ratio : term(ratio);
    }
    return max_abs * (degree == 2 ? std::sqrt(sum) : of_sum(sum));
  }
  // The derivative of `norm` by one of its values.
  [[nodiscard]] ENCODING_HOST_DEVICE Real slope(Real value, Real norm) const {
    if (norm == 0 || value == 0) return 0;
    return std::copysign(std::pow(std::abs(value) / norm, degree - 1), value);
  }
};

// Views are (B, C, pixels) and (B, pixels). None is empty, and the results are contiguous.
template <typename T>
struct NormParams {
  int64_t degree = 2;
  View<const T, 3> input;
  View<T, 2> output;
};

// Backward computes the norm again. A saved one would have been rounded to T, and cost another
// read.
template <typename T>
struct NormBackwardParams {
  int64_t degree = 2;
  View<const T, 2> grad_output;
  View<const T, 3> input;
  View<T, 3> grad_input;
};

template <typename T>
void channel_norm(const CpuContext& context, const NormParams<T>& params);
template <typename T>
void channel_norm(const CudaContext& context, const NormParams<T>& params);

template <typename T>
void channel_norm_backward(const CpuContext& context, const NormBackwardParams<T>& params);
template <typename T>
void channel_norm_backward(const CudaContext& context, const NormBackwardParams<T>& params);

}  // namespace encoding_ops::kernels::correlation
