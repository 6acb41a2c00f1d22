// Synchronized batch normalization. docs/syncbn.md defines the arithmetic.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <tuple>

#include "encoding_ops/export.h"

namespace encoding_ops {

struct SyncBatchNormOptions {
  bool training = true;
  double momentum = 0.1;
  double eps = 1e-5;
  // Or "relu", "leaky_relu", "elu", "silu", "relu6", "hardswish", "gelu".
  std::string activation = "none";
  std::optional<double> slope = std::nullopt;
  std::optional<std::string> group = std::nullopt;  // a process group's name, or "default"
  bool unbiased = true;
};

// activation(batch_norm(input) + residual). In training it updates the running tensors.
ENCODING_OPS_API at::Tensor syncbn_forward(const at::Tensor& input,
                                           const std::optional<at::Tensor>& weight,
                                           const std::optional<at::Tensor>& bias,
                                           const std::optional<at::Tensor>& running_mean,
                                           const std::optional<at::Tensor>& running_var,
                                           const SyncBatchNormOptions& options = {},
                                           const std::optional<at::Tensor>& residual = {});

// The same in place, keeping only the output for backward. The activation must be invertible.
ENCODING_OPS_API at::Tensor& syncbn_forward_(at::Tensor& input,
                                             const std::optional<at::Tensor>& weight,
                                             const std::optional<at::Tensor>& bias,
                                             const std::optional<at::Tensor>& running_mean,
                                             const std::optional<at::Tensor>& running_var,
                                             const SyncBatchNormOptions& options = {});

// Per-channel E[x] and E[x²] of an (N, C, *) tensor.
ENCODING_OPS_API std::tuple<at::Tensor, at::Tensor> moments(const at::Tensor& input);

}  // namespace encoding_ops
