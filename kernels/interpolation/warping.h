// `flow_warp` and `filter_interpolation`: each pixel reads the input where its flow takes it.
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
