// The backward warps. Each output pixel p reads a window of the input around where it lands, with
// bilinear weights b and with indices clamped to the frame.
//
//   flow_warp             output[c](p) = sum over 4 corners q of b(q) * input[c](q)
//   filter_interpolation  output[c](p) = sum over K x K taps t of
//                                        b(corner of t's quadrant) * filter[t](p) * input[c](t)
//
// An inactive pixel is zero in `flow_warp`, and a copy of the input in `filter_interpolation`.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"

namespace encoding_ops::kernels::interpolation {

// No tensor is empty. An image has fewer than 2^31 pixels, and no side above kMaxSide.
template <typename Real>
struct WarpInputs {
  AnyMap<const Real> input;
  AnyMap<const Real> flow;
  AnyMap<const Real> filter;  // (B, K * K, H, W), or absent for `flow_warp`
};

// Any result may be absent, and none is zeroed beforehand.
template <typename Real>
struct WarpGradients {
  AnyMap<const Real> of_output;
  AnyMap<Real> of_input;
  AnyMap<Real> of_flow;
  AnyMap<Real> of_filter;
};

template <typename Real>
void warp(const CpuContext& context, const WarpInputs<Real>& inputs, const AnyMap<Real>& output);
template <typename Real>
void warp(const CudaContext& context, const WarpInputs<Real>& inputs, const AnyMap<Real>& output);

template <typename Real>
void warp_backward(const CpuContext& context, const WarpInputs<Real>& inputs,
                   const WarpGradients<Real>& gradients);
template <typename Real>
void warp_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                   const WarpGradients<Real>& gradients);

}  // namespace encoding_ops::kernels::interpolation
