// A loop that the compiler must unroll, on the CPU or the GPU.
#pragma once

#include <utility>

#include "kernels/core/portability.h"

namespace encoding_ops::kernels {

// Calls body(0) to body(kCount - 1) without a loop, so that arrays stay in registers.
template <int kCount, typename Body>
ENCODING_HOST_DEVICE void unrolled(const Body& body) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
#else
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(kIndex), ...);
  }(std::make_integer_sequence<int, kCount>{});
#endif
}

}  // namespace encoding_ops::kernels
