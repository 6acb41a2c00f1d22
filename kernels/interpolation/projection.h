// The three flow projections. Each source pixel p writes -flow(p) where it lands, which gives the
// flow back from there. Where several land on one target pixel, `flow_projection` and
// `depth_flow_projection` take their weighted mean, and `min_depth_flow_projection` keeps the
// *winner* of a depth test.
//
// A target pixel that gets no value is a *hole*. Filling gives it the mean of its *donors*: the
// nearest pixels to its left, to its right, above and below it that are not holes.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"

namespace encoding_ops::kernels::interpolation {

// No tensor is empty. An image has fewer than 2^31 pixels, and no side above kMaxSide.
template <typename Real>
struct ProjectionInputs {
  AnyMap<const Real> flow;
  AnyMap<const Real> inv_depth;  // may be absent for a mean, whose weights are then 1
  bool fill_holes = false;
};

// The *support* of a target pixel is what forward saves for backward: for a mean, the total weight
// that landed on it; for a depth test, the winner's y * width + x, or kNoWinner.
inline constexpr int32_t kNoWinner = -1;

template <std::floating_point Real>
ENCODING_HOST_DEVICE bool is_hole(Real total) {
  return total <= 0;
}
ENCODING_HOST_DEVICE bool is_hole(int32_t winner) { return winner < 0; }

// Filling stores a hole's number of donors in its support, so that backward need not count them.
// The code is negative, so the pixel still reads as a hole.
template <typename Support>
ENCODING_HOST_DEVICE Support encode_donor_count(int donors) {
  return static_cast<Support>(-1 - donors);
}
// Gives at least 1 whatever the support holds, because it is used as a divisor.
template <typename Real, typename Support>
ENCODING_HOST_DEVICE Real decode_donor_count(Support hole) {
  return hole < -2 ? -1 - static_cast<Real>(hole) : 1;
}

// Either result may be absent, and neither is zeroed beforehand.
template <typename Real>
struct ProjectionGradients {
  AnyMap<const Real> of_output;
  AnyMap<Real> of_flow;
  AnyMap<Real> of_inv_depth;  // for a mean only
};

// The output is dense. The support is contiguous and (B, 1, H, W); its type selects the mean (Real)
// or the depth test (int32_t).
template <typename Real, typename Support>
void project(const CpuContext& context, const ProjectionInputs<Real>& inputs,
             const View<Real, 4>& output, const View<Support, 4>& support);
template <typename Real, typename Support>
void project(const CudaContext& context, const ProjectionInputs<Real>& inputs,
             const View<Real, 4>& output, const View<Support, 4>& support);

// `output` is read only for the gradient of inv_depth. The support may hold any values.
template <typename Real, typename Support>
void project_backward(const CpuContext& context, const ProjectionInputs<Real>& inputs,
                      const View<const Real, 4>& output, const View<const Support, 4>& support,
                      const ProjectionGradients<Real>& gradients);
template <typename Real, typename Support>
void project_backward(const CudaContext& context, const ProjectionInputs<Real>& inputs,
                      const View<const Real, 4>& output, const View<const Support, 4>& support,
                      const ProjectionGradients<Real>& gradients);

}  // namespace encoding_ops::kernels::interpolation
