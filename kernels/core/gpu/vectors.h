// A *vector* is 16 bytes, the most that a GPU thread moves in one access. A map is *vectorized
// NHWC* if each pixel's channels are contiguous and make whole, aligned vectors. transpose.cuh
// copies any other map into that form.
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

// Whether dimension `along` can be accessed `vec_size` elements at a time, always aligned.
template <typename T, int kRank>
bool has_vectors(const View<T, kRank>& tensor, int along, int vec_size) {
  bool holds = tensor.strides[along] == 1 && tensor.sizes[along] % vec_size == 0 &&
               is_aligned(tensor.data, vec_size * sizeof(T));
  for (int dim = 0; dim < kRank; ++dim) {
    holds &= dim == along || tensor.sizes[dim] == 1 || tensor.strides[dim] % vec_size == 0;
  }
  return holds;
}

template <typename T>
bool is_vectorized_nhwc(const View<T, 4>& map) {
  return has_vectors(map, 1, kVectorChannels<T>);
}

}  // namespace encoding_ops::kernels
