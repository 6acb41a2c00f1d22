// Assembles 16-byte vectors from scalar loads, for maps that are not vectorized NHWC. `channels` is
// how many remain from `first` on; elements past them are zero.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels {

// One vector, by predicated loads: no branch, and few registers.
template <typename T>
__device__ __forceinline__ uint4 load_strided_vector(const T* first, int64_t stride, int channels) {
  T values[kVectorChannels<T>];
#pragma unroll
  for (int i = 0; i < kVectorChannels<T>; ++i) {
    values[i] = load_or_zero(i < channels, first);
    first += stride;
    // Hides the pointer, or the compiler would keep each multiple of the stride in registers.
    asm("" : "+l"(first));
  }
  uint4 bits;
  memcpy(&bits, values, sizeof(bits));
  return bits;
}

// Several consecutive vectors, with all their loads in flight together.
template <typename T, int kVectors>
__device__ __forceinline__ void load_strided_vectors(uint4 (&vectors)[kVectors], const T* first,
                                                     int64_t stride, int channels) {
  constexpr int kCount = kVectors * kVectorChannels<T>;
  T values[kCount];
  if (channels >= kCount) {
#pragma unroll
    for (int i = 0; i < kCount; ++i, first += stride) values[i] = *first;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i, first += stride) values[i] = i < channels ? *first : T{};
  }
  memcpy(vectors, values, sizeof(values));
}

}  // namespace encoding_ops::kernels
