// What this family's operators share: the shapes of their maps, and how they reach a kernel.
#pragma once

#include <array>

#include "ops/core/gradients.h"
#include "ops/core/map_checks.h"
#include "ops/core/operator.h"
#include "ops/core/views.h"

namespace encoding_ops::kernels::interpolation {}

namespace encoding_ops::ops {

namespace interpolation = kernels::interpolation;

inline std::array<c10::SymInt, 4> with_channels(const Tensor& map, c10::SymInt channels) {
  return {map.sym_size(0), std::move(channels), map.sym_size(2), map.sym_size(3)};
}

// A filter's number of taps. A symbolic one passes as 1, and is checked when the kernel runs.
inline int64_t known_taps(const Tensor& filter) {
  return filter.sym_size(1).maybe_as_int().value_or(1);
}

inline at::TensorOptions compute_options(const Tensor& map) {
  return map.options().dtype(compute_dtype(map));
}

// Calls launch.operator()<Real>(context), with the device and the compute type of `first`.
template <typename Backend, typename Launch>
void launch_for(const Tensor& first, const Launch& launch) {
  const Backend backend(first);
  dispatch_real(first,
                [&]<typename Real>() { launch.template operator()<Real>(backend.context()); });
}

}  // namespace encoding_ops::ops
