// The form in which roi_pool's kernels move argmax.
#pragma once

#include <cstdint>

#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels::detection {

// The argmax that goes with a piece of T.
template <typename T>
struct alignas(sizeof(T) == 8 ? 8 : 16) PieceOfIndices {
  int32_t at[kVectorChannels<T>];
};

}  // namespace encoding_ops::kernels::detection
