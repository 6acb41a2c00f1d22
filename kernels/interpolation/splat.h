// `softsplat`, a forward warp: each source pixel p is spread over the four target pixels q around
// where it lands, with bilinear weights b(p, q).
//
//   total(q)     = sum_p b(p, q) * mass(p)
//   output[c](q) = sum_p b(p, q) * mass(p) / total(q) * input[c](p)
//
// Both devices compute the totals first and fold the division into the weights. Every mode is then
// a plain scatter, and the input's gradient a plain gather.
//
// The gradients of the flow and the metric need grad_output(q) . (input(p) - output(q)), a dot
// product over the channels. The output is a weighted sum of source pixels, so grad_output(q) .
// output(q) is the same weighted sum of their dot products. Backward thus needs no saved output,
// which in 16 bits would be too coarse anyway.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"

namespace encoding_ops::kernels::interpolation {

// A source pixel's *mass* is 1, the metric (kLinear) or its exponential (kSoft). kSum does not
// divide by the total. kSoft is a softmax: to avoid overflow, it subtracts from the metric the
// *maximum* over the sources that reach the same target with a weight above zero.
enum class SplatMode : uint8_t { kSum, kAverage, kLinear, kSoft };

// A maximum within this distance of zero is not subtracted: exp() cannot overflow there, and the
// subtraction would only add a rounding error.
inline constexpr float kSafeMetric = 40;

// At a corner of weight zero, a source's metric may exceed the maximum by any amount. Only the
// flow's gradient sees such a corner. These limits, on the exponent and on mass / total, keep it
// finite.
template <typename Real>
inline constexpr Real kMaxExponent = sizeof(Real) == 4 ? 80 : 700;
template <typename Real>
inline constexpr Real kMaxRatio = static_cast<Real>(sizeof(Real) == 4 ? 1e30 : 1e290);

// The channels of `totals`.
inline constexpr int kMassChannel = 0;
inline constexpr int kMaximumChannel = 1;  // for kSoft only

template <typename Real>
View<Real, 4> one_channel(View<Real, 4> totals, int channel) {
  if (!totals || channel >= totals.sizes[1]) return {};
  totals.data += channel * totals.strides[1];
  totals.sizes[1] = 1;
  return totals;
}

// No tensor is empty. An image has fewer than 2^31 pixels, and no side above kMaxSide.
template <typename Real>
struct SplatInputs {
  AnyMap<const Real> input;
  AnyMap<const Real> flow;
  AnyMap<const Real> metric;  // present for kLinear and kSoft
  SplatMode mode = SplatMode::kSum;
};

// Any result may be absent, and none is zeroed beforehand.
template <typename Real>
struct SplatGradients {
  AnyMap<const Real> of_output;
  AnyMap<Real> of_input;
  AnyMap<Real> of_flow;
  AnyMap<Real> of_metric;
};

// `totals` is contiguous, (B, 1 or 2, H, W), and absent for kSum.
template <typename Real>
void splat(const CpuContext& context, const SplatInputs<Real>& inputs, const AnyMap<Real>& output,
           const View<Real, 4>& totals);
template <typename Real>
void splat(const CudaContext& context, const SplatInputs<Real>& inputs, const AnyMap<Real>& output,
           const View<Real, 4>& totals);

template <typename Real>
void splat_backward(const CpuContext& context, const SplatInputs<Real>& inputs,
                    const View<const Real, 4>& totals, const SplatGradients<Real>& gradients);
template <typename Real>
void splat_backward(const CudaContext& context, const SplatInputs<Real>& inputs,
                    const View<const Real, 4>& totals, const SplatGradients<Real>& gradients);

}  // namespace encoding_ops::kernels::interpolation
