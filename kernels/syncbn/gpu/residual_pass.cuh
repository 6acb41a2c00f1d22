// The summing half of backward_pass.h, for a ReLU after a residual. It stores g, which is the
// residual's gradient, while it sums. Mapping then reads g in place of both dy and y.
//
// In a ResNet, dy is the sum of two gradients: the next block's first convolution's, and its
// shortcut's. Adding them here as well brings the traffic down from 11 tensors to 8.
#pragma once

#include "kernels/syncbn/sweep.h"
#include "kernels/syncbn/syncbn.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
class ResidualPass : public Sweep<T, 4, 4, 0> {
  static constexpr int kGradOutput = 0;
  static constexpr int kInput = 1;
  static constexpr int kOutput = 2;
  static constexpr int kShortcutGradient = 3;

 public:
  using Real = Compute<T>;
  template <typename Number>
  using Total = Sums<Number>;

  T* first_factor;  // sweep.cuh stores `a` here

  explicit ResidualPass(const BackwardParams<T>& params)
      : Sweep<T, 4, 4, 0>{.geometry = Geometry::of(params.input),
                          .inputs = {params.grad_output.data, params.input.data, params.output.data,
                                     params.shortcut_gradient.data},
                          .sums = true},
        first_factor(params.grad_residual.data),
        statistics_(params.statistics) {}

  // What is left to do once g is stored: the backward of a plain batch norm, with g for dy.
  static BackwardParams<T> remainder(BackwardParams<T> params) {
    params.layer.activation = {};
    params.grad_output.data = params.grad_residual.data;
    params.output = params.shortcut_gradient = {};
    params.grad_residual = {};
    return params;
  }

  [[nodiscard]] bool aligned_to(int bytes) const {
    return Sweep<T, 4, 4, 0>::aligned_to(bytes) && is_aligned(first_factor, bytes);
  }

  [[nodiscard]] __device__ Coefficients<Real> load(int64_t channel) const {
    return {.centre = statistics_(kMeanRow, channel)};
  }

  template <typename Vec>
  [[nodiscard]] __device__ Factors<Vec> factors(const Coefficients<Vec>& c, const Vec* in) const {
    // Rounded, so that the sums are those of the stored values.
    const Vec dy = Vec::unpack((in[kGradOutput] + in[kShortcutGradient]).pack());
    return {if_nonpositive(in[kOutput], 0, dy), in[kInput] - c.centre};
  }

 private:
  View<const Real, 2> statistics_;
};

}  // namespace encoding_ops::kernels::syncbn
