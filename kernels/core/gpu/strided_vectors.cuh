// Reads pieces of a map that is not packed. `channels` is how many are left from `first` on, and
// the rest read as zero.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels {

// Without a branch, and in few registers.
template <typename T>
__device__ __forceinline__ uint4 load_strided_vector(const T* first, int64_t stride, int channels) {
  T values[kVectorChannels<T>];
#pragma unroll
  for (int i = 0; i < kVectorChannels<T>; ++i) {
    values[i] = load_or_zero(i < channels, first);
    first += stride;
    asm("" : "+l"(first));  // or each multiple of the stride gets registers of its own
  }
  uint4 bits;
  memcpy(&bits, values, sizeof(bits));
  return bits;
}

// With all the loads in flight together.
template <typename T, int kPieces>
__device__ __forceinline__ void load_strided_vectors(uint4 (&pieces)[kPieces], const T* first,
                                                     int64_t stride, int channels) {
  constexpr int kCount = kPieces * kVectorChannels<T>;
  T values[kCount];
  if (channels >= kCount) {
#pragma unroll
    for (int i = 0; i < kCount; ++i, first += stride) values[i] = *first;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i, first += stride) values[i] = i < channels ? *first : T{};
  }
  memcpy(pieces, values, sizeof(values));
}

}  // namespace encoding_ops::kernels
