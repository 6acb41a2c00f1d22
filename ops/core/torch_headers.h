// The torch headers that every operator needs. The build precompiles this file.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace encoding_ops::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

// torch passes an absent tensor either as nullopt or as an undefined tensor.
inline bool present(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

}  // namespace encoding_ops::ops
