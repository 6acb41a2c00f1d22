// A *piece* is 16 bytes' worth of one pixel's channels, which is what one GPU thread can move at
// once. A map is *packed* if it consists of whole aligned pieces. transpose.cuh makes it so.
#pragma once

#include <cstdint>

#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels {

inline constexpr int kVectorBytes = 16;
template <typename T>
inline constexpr int kVectorChannels = kVectorBytes / sizeof(T);

template <typename T>
ENCODING_HOST_DEVICE int vectors_per_pixel(const View<T, 4>& map) {
  return static_cast<int>(ceil_div(map.sizes[1], kVectorChannels<T>));
}

// Whether the tensor divides, along one dimension, into aligned vectors of `lanes` elements.
template <typename T, int kRank>
bool has_vectors(const View<T, kRank>& tensor, int along, int lanes) {
  bool holds = tensor.strides[along] == 1 && tensor.sizes[along] % lanes == 0 &&
               is_aligned(tensor.data, lanes * sizeof(T));
  for (int dim = 0; dim < kRank; ++dim) {
    holds &= dim == along || tensor.sizes[dim] == 1 || tensor.strides[dim] % lanes == 0;
  }
  return holds;
}

template <typename T>
bool is_vectorized_nhwc(const View<T, 4>& map) {
  return has_vectors(map, 1, kVectorChannels<T>);
}

}  // namespace encoding_ops::kernels
