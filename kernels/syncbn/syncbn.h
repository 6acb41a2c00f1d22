// Batch normalization with a fused residual and activation: parameters and launchers.
//
// The (N, C, L) views of one call are dense and have the same strides, contiguous or
// channels-last. Results always repeat bit for bit.
#pragma once

#include "kernels/core/context.h"
#include "kernels/core/view.h"
#include "kernels/syncbn/activation.h"
#include "kernels/syncbn/exchange.h"

namespace encoding_ops::kernels::syncbn {

// Rows of the (2, C) statistics that forward leaves for backward.
inline constexpr int kMeanRow = 0;
inline constexpr int kInverseStdRow = 1;

// The parameters that forward and backward share.
template <typename T>
struct Layer {
  MixedView<const T, 1> weight;  // optional
  MixedView<const T, 1> bias;    // optional
  Activation<Compute<T>> activation;
  bool training = true;
  bool in_place = false;  // the output overwrites the input, so backward inverts the layer
  Phase phase = Phase::kWhole;
  Exchange<Compute<T>> exchange = {};  // unused if the phase is kWhole

  [[nodiscard]] ENCODING_HOST_DEVICE Compute<T> effective_weight(Compute<T> value) const {
    // In place, backward divides by the weight, so keep it away from zero.
    constexpr auto kMinMagnitude = static_cast<Compute<T>>(1e-5);
    if (in_place && value > -kMinMagnitude && value < kMinMagnitude) {
      return value < 0 ? -kMinMagnitude : kMinMagnitude;
    }
    return value;
  }
};

template <typename T>
struct ForwardParams {
  Layer<T> layer;
  View<T, 3> output;
  View<const T, 3> input;     // may be the output
  View<const T, 3> residual;  // optional
  View<Compute<T>, 2> statistics;
  MixedView<T, 1> running_mean;  // optional in training; only read in evaluation
  MixedView<T, 1> running_var;
  Compute<T> momentum = 0;
  Compute<T> eps = 0;
  bool unbiased = true;
  int64_t* num_batches_tracked = nullptr;  // optional; incremented
};

template <typename T>
struct BackwardParams {
  Layer<T> layer;
  View<const T, 3> grad_output;
  View<const T, 3> input;  // in place, this holds forward's output
  // After a forward with a residual, f'(z) comes from one of these two.
  View<const T, 3> output;
  View<const T, 3> residual;
  View<const Compute<T>, 2> statistics;
  // Only the gradients that are present are computed.
  View<T, 3> grad_input;
  View<T, 3> grad_residual;
  MixedView<T, 1> grad_weight;
  MixedView<T, 1> grad_bias;
  // CUDA only, for training with a ReLU and `output`: grad_residual is stored while summing, and
  // grad_input is computed from it (gpu/residual_pass.cuh). Both phases of an exchange must agree.
  bool residual_first = false;
  View<const T, 3> shortcut_gradient = {};  // optional with residual_first; added to grad_output
};

template <typename T>
void forward(const CpuContext& context, const ForwardParams<T>& params);
template <typename T>
void forward(const CudaContext& context, const ForwardParams<T>& params);
template <typename T>
void backward(const CpuContext& context, const BackwardParams<T>& params);
template <typename T>
void backward(const CudaContext& context, const BackwardParams<T>& params);

}  // namespace encoding_ops::kernels::syncbn
