// `separable_conv_flow`: the centroid of each pixel's two filters, relative to the middle tap.
//
//   output = sum_i(i * k[i]) / sum_i(k[i]) - (K - 1) / 2
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"

namespace encoding_ops::kernels::interpolation {

// The result for a filter whose sum is zero or NaN.
inline constexpr float kNoCentroid = -2000;

// The horizontal filter and then the vertical one, in the order of the output's channels. Neither
// is empty.
template <typename Real>
struct FilterPair {
  AnyMap<Real> along[2];
};

// `moments` may be absent. It is (B, 4, H, W): for each filter in turn, the mean tap index and the
// sum of the taps. Backward reads these instead of the filters.
template <typename Real>
void find_centroids(const CpuContext& context, const FilterPair<const Real>& filters,
                    const AnyMap<Real>& output, const AnyMap<Real>& moments);
template <typename Real>
void find_centroids(const CudaContext& context, const FilterPair<const Real>& filters,
                    const AnyMap<Real>& output, const AnyMap<Real>& moments);

// Either gradient may be absent.
template <typename Real>
void find_centroids_backward(const CpuContext& context, const AnyMap<const Real>& grad_output,
                             const AnyMap<const Real>& moments, const FilterPair<Real>& gradients);
template <typename Real>
void find_centroids_backward(const CudaContext& context, const AnyMap<const Real>& grad_output,
                             const AnyMap<const Real>& moments, const FilterPair<Real>& gradients);

}  // namespace encoding_ops::kernels::interpolation
