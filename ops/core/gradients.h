// The results of backward operators. A gradient that is not wanted is undefined.
#pragma once

#include "ops/core/allocation.h"

namespace encoding_ops::ops {

inline Tensor empty_gradient(const Tensor& of, bool wanted,
                             at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return wanted ? empty_output(of.sym_sizes(), of.options(), format) : Tensor();
}

// In the argument's memory format, which is what the layer that made it will want.
inline Tensor gradient_like(const OptionalTensor& argument, bool wanted) {
  if (!argument || !argument->defined()) return {};
  return empty_gradient(*argument, wanted, argument->suggest_memory_format());
}

// Whether a kernel has to fill these gradients. If they are empty sums, they become zeros instead.
template <typename... Tensors>
bool need_kernel(bool sums_are_empty, const Tensors&... gradients) {
  if (!sums_are_empty) return (gradients.defined() || ...);
  for (const Tensor* gradient : {&gradients...}) {
    if (gradient->defined()) gradient->zero_();
  }
  return false;
}

}  // namespace encoding_ops::ops
