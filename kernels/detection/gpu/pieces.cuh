// The pooling kernels give each thread a piece: 16 bytes' worth of one pixel's channels. All
// channels share a bin's geometry, so neighbouring threads take neighbouring pieces.
#pragma once

#include "kernels/core/gpu/lanes.cuh"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

template <typename T>
inline constexpr int kPieceChannels = sizeof(uint4) / sizeof(T);

template <typename T>
ENCODING_HOST_DEVICE int piece_count(const View<T, 4>& tensor) {
  return static_cast<int>(ceil_div(tensor.sizes[1], kPieceChannels<T>));
}

// Whether each piece is one aligned access.
template <typename T>
bool is_packed(const View<T, 4>& tensor) {
  const auto keeps_alignment = [&](int dim) {
    return tensor.sizes[dim] == 1 || tensor.strides[dim] % kPieceChannels<T> == 0;
  };
  return tensor.strides[1] == 1 && tensor.sizes[1] % kPieceChannels<T> == 0 &&
         is_aligned(tensor.data) && keeps_alignment(0) && keeps_alignment(2) && keeps_alignment(3);
}

// The argmax that goes with a piece of T.
template <typename T>
struct alignas(sizeof(T) == 8 ? 8 : 16) PieceOfIndices {
  int32_t at[kPieceChannels<T>];
};

// Channels that the tensor does not have read as zero.
template <typename T>
__device__ __forceinline__ uint4 read_strided_piece(const T* first, int64_t stride, int channels) {
  T values[kPieceChannels<T>];
#pragma unroll
  for (int i = 0; i < kPieceChannels<T>; ++i) {
    values[i] = load_or_zero(i < channels, first);
    first += stride;
    asm("" : "+l"(first));  // or each multiple of the stride gets registers of its own
  }
  uint4 bits;
  memcpy(&bits, values, sizeof(bits));
  return bits;
}

}  // namespace encoding_ops::kernels::detection
