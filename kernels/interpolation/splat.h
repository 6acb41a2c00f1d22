// `softsplat`: each pixel is spread over the four corners of where its flow takes it.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"

namespace encoding_ops::kernels::interpolation {

// A pixel's *mass* is 1, the metric or its exponential. All modes but kSum divide each result by
// the total mass that reached it. kSoft is thus a softmax, and subtracts from the metric the
// *maximum* of those that reach the same place with a weight above zero.
enum class SplatMode : uint8_t { kSum, kAverage, kLinear, kSoft };

// A maximum within this distance of zero is not subtracted. Nothing overflows without that, and the
// subtraction would round.
inline constexpr float kSafeMetric = 40;

// A corner of weight zero may exceed the maximum by any amount. It matters only to the flow's
// gradient, which stays finite with these limits on a mass and on its ratio to the total.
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
