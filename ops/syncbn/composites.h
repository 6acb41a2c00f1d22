// Batch normalization and its gradient in stock operators (ops/core/composite.h).
#pragma once

#include <ATen/ops/batch_norm.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>

#include <tuple>

#include "ops/core/composite.h"
#include "ops/core/operator.h"
#include "ops/syncbn/layer.h"

namespace encoding_ops::ops::syncbn {

// torch's collectives have no derivatives in C++. This one is linear, and its own transpose.
struct SumOverRanks {
  static constexpr std::string_view kSchema = "_sum_over_ranks(Tensor input, str group) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static Tensor run(const Tensor& input, std::string_view group) {
    kCheck("input", input).floating().rank(1);
    Tensor sum = at::empty_symint(input.sym_sizes(), input.options());
    if constexpr (kComputes<Backend>) {
      const std::optional<ProcessGroup> ranks = find_group(kCheck, group);
      sum.copy_(input);
      if (ranks && ranks->size > 1) all_reduce_sum_(sum, ranks->name);
    }
    return sum;
  }

  using Saved = Tape<std::string>;

  static Tensor forward(Saved tape, const Tensor& input, std::string_view group) {
    tape.save(std::string(group));
    return call<SumOverRanks>(input, group);
  }

  static void backward(Gradients& gradients, const std::string& group) {
    gradients[0] = call<SumOverRanks>(gradients.of_output(), group);
  }
};

namespace composite {

using ops::composite::widened;

// The mean of each channel over all ranks, as (C, 1).
class BatchMean {
 public:
  BatchMean(const Tensor& rows, GroupName group) : group_(group) {
    const Tensor count = at::full({1}, rows.sym_size(0) * rows.sym_size(2), rows.options());
    count_ = over_ranks(count).clamp_min(1);
  }

  Tensor operator()(const Tensor& rows) const {
    return (over_ranks(channel_sums(rows)) / count_).unsqueeze(1);
  }

 private:
  [[nodiscard]] Tensor over_ranks(const Tensor& sums) const {
    return group_ ? call<SumOverRanks>(sums, *group_) : sums;
  }

  GroupName group_;
  Tensor count_;
};

// An absent weight or bias.
inline Tensor widened_or_undefined(const OptionalTensor& tensor, const Tensor& input) {
  return tensor && tensor->defined() ? widened(*tensor, input) : Tensor();
}

inline Tensor affine(Tensor rows, const OptionalTensor& weight, const OptionalTensor& bias) {
  if (weight && weight->defined()) rows = rows * widened(*weight, rows).unsqueeze(1);
  if (bias && bias->defined()) rows = rows + widened(*bias, rows).unsqueeze(1);
  return rows;
}

inline Tensor activate(const Activation& activation, const Tensor& z) {
  using enum kernels::syncbn::ActivationKind;
  if (activation.kind == kRelu) return z.relu();
  if (activation.kind == kLeakyRelu) return at::leaky_relu(z, activation.slope);
  if (activation.kind == kElu) return at::elu(z, activation.slope);
  if (activation.kind == kSilu) return z * z.sigmoid();  // silu's gradient has no forward mode
  if (activation.kind == kRelu6) return at::hardtanh(z, 0, 6);
  if (activation.kind == kHardswish) return at::hardswish(z);
  if (activation.kind == kGelu) return at::gelu(z);
  return z;
}

inline Tensor finish(Tensor z, const Tensor& input, const OptionalTensor& residual,
                     std::string_view activation, Slope slope) {
  if (residual && residual->defined()) z = z + widened(*residual);
  return activate(parse_activation(kCheck, activation, slope), z).to(input.scalar_type());
}

inline Tensor train(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& /*running_mean*/, const OptionalTensor& /*running_var*/,
                    double /*momentum*/, double eps, std::string_view activation, Slope slope,
                    GroupName group, const OptionalTensor& /*totals*/,
                    const OptionalTensor& residual, bool /*unbiased*/) {
  const Tensor rows = as_rows(input);
  const BatchMean mean(rows, group);
  const Tensor centred = rows - mean(rows);
  const Tensor z = affine(centred * (mean(centred * centred) + eps).rsqrt(), weight, bias);
  return finish(z.reshape_symint(input.sym_sizes()), input, residual, activation, slope);
}

// By torch's own operator, which ONNX's tools know how to fold into a convolution.
inline Tensor eval(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                   const OptionalTensor& running_mean, const OptionalTensor& running_var,
                   double eps, std::string_view activation, Slope slope,
                   const OptionalTensor& residual) {
  const Tensor z = at::batch_norm(
      widened(input), widened_or_undefined(weight, input), widened_or_undefined(bias, input),
      widened_or_undefined(running_mean, input).detach(),
      widened_or_undefined(running_var, input).detach(), /*training=*/false, /*momentum=*/0, eps,
      /*cudnn_enabled=*/false);
  return finish(z, input, residual, activation, slope);
}

inline Tensor forward(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                      const OptionalTensor& running_mean, const OptionalTensor& running_var,
                      bool training, double momentum, double eps, std::string_view activation,
                      Slope slope, GroupName group, const OptionalTensor& residual, bool unbiased) {
  return training ? train(input, weight, bias, {}, {}, momentum, eps, activation, slope, group, {},
                          residual, unbiased)
                  : eval(input, weight, bias, running_mean, running_var, eps, activation, slope,
                         residual);
}

// dy * f'(z), from the output if that was kept.
inline Tensor activation_backward(const Activation& activation, const Tensor& dy,
                                  const Tensor& z_or_output, bool is_output) {
  if (is_output && activation.kind == kernels::syncbn::ActivationKind::kElu) {
    return at::where(z_or_output > 0, dy, dy * (z_or_output + activation.slope));
  }
  // The other activations whose output is kept have the same slope there as at z.
  const auto function = [&](const Tensors& z) { return Tensors{activate(activation, z[0])}; };
  return pull_back(function, {z_or_output}, 1, {dy})[0];
}

// It is written out, since backward is given neither eps nor always the residual.
inline std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad_output, const Tensor& input, const OptionalTensor& weight,
    const OptionalTensor& bias, const Tensor& statistics, const OptionalTensor& output,
    const OptionalTensor& residual, bool training, std::string_view activation, Slope slope,
    GroupName group, const OptionalTensor& /*totals*/, bool in_place, std::array<bool, 4> wanted) {
  TORCH_CHECK_NOT_IMPLEMENTED(!in_place,
                              "syncbn_forward_ has no second derivative, since it has overwritten "
                              "its input. Use the form that is not in place.");
  const Tensor kept = statistics.detach().unsqueeze(2);
  Tensor centred = as_rows(input) - kept[kernels::syncbn::kMeanRow];
  Tensor inverse_std = kept[kernels::syncbn::kInverseStdRow];
  std::optional<BatchMean> mean;
  if (training) {
    // The kept statistics have no graph. These terms are 0, and bring it back.
    mean.emplace(centred, group);
    centred = centred - (*mean)(centred);
    const Tensor variance = (*mean)(centred * centred);
    inverse_std =
        inverse_std * ((variance - variance.detach()) * inverse_std * inverse_std + 1).rsqrt();
  }
  const Tensor normalized = centred * inverse_std;

  Tensor dz = as_rows(grad_output);
  if (activation != "none") {
    const bool has_output = output && output->defined();
    Tensor z = has_output ? as_rows(*output) : affine(normalized, weight, bias);
    if (residual && residual->defined()) z = z + as_rows(*residual);
    dz = activation_backward(parse_activation(kCheck, activation, slope), dz, z, has_output);
  }

  const auto like = [](const Tensor& gradient, const OptionalTensor& argument) {
    const Tensor given = argument.value_or(Tensor());
    return gradient.reshape_symint(given.sym_sizes()).to(given.scalar_type());
  };
  Tensor dx = dz;
  if (mean && wanted[0]) dx = dz - (*mean)(dz)-normalized * (*mean)(dz * normalized);
  return {wanted[0] ? like(affine(dx * inverse_std, weight, {}), input) : Tensor(),
          wanted[1] ? like(channel_sums(dz * normalized), weight) : Tensor(),
          wanted[2] ? like(channel_sums(dz), bias) : Tensor(),
          wanted[3] ? like(dz, input) : Tensor()};
}

}  // namespace composite
}  // namespace encoding_ops::ops::syncbn
