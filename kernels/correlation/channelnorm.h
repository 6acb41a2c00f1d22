// `channelnorm`: the p-norm over the channels of each pixel.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/context.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::correlation {

// The arithmetic for any degree. Kernels have a faster form of it for degree 2.
template <typename Real>
struct Norm {
  Real degree;

  [[nodiscard]] ENCODING_HOST_DEVICE Real term(Real value) const {
    return std::pow(std::abs(value), degree);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Real of_sum(Real sum) const {
    return std::pow(sum, 1 / degree);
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

// The norm is computed again: a saved one would be rounded, and cost a read.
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
