// How roi_pool's kernels hold argmax in registers.
#pragma once

#include <cstdint>

#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels::detection {

// One index for each element of a vector of T: 8, 16 or 32 bytes.
template <typename T>
struct alignas(sizeof(T) == 8 ? 8 : 16) ArgmaxVector {
  int32_t at[kVectorChannels<T>];
};

}  // namespace encoding_ops::kernels::detection
