// `separable_conv`: a different separable K x K filter at every output pixel.
//
//   output[c](y, x) = sum_{j, i} vertical[j](y, x) * horizontal[i](y, x) * input[c](y + j, x + i)
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"

namespace encoding_ops::kernels::interpolation {

// No tensor is empty. An image has fewer than 2^31 pixels, and no side above kMaxSide.
template <typename Real>
struct SeparableInputs {
  AnyMap<const Real> input;  // (B, C, H + K - 1, W + K - 1)
  AnyMap<const Real> vertical;
  AnyMap<const Real> horizontal;
};

// Any result may be absent, and none is zeroed beforehand.
template <typename Real>
struct SeparableGradients {
  AnyMap<const Real> of_output;
  AnyMap<Real> of_input;
  AnyMap<Real> of_vertical;
  AnyMap<Real> of_horizontal;
};

template <typename Real>
void convolve(const CpuContext& context, const SeparableInputs<Real>& inputs,
              const AnyMap<Real>& output);
template <typename Real>
void convolve(const CudaContext& context, const SeparableInputs<Real>& inputs,
              const AnyMap<Real>& output);

template <typename Real>
void convolve_backward(const CpuContext& context, const SeparableInputs<Real>& inputs,
                       const SeparableGradients<Real>& gradients);
template <typename Real>
void convolve_backward(const CudaContext& context, const SeparableInputs<Real>& inputs,
                       const SeparableGradients<Real>& gradients);

}  // namespace encoding_ops::kernels::interpolation
