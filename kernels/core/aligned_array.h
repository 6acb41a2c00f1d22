// A few adjacent elements, which move between memory and registers in one access.
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"

namespace encoding_ops::kernels {

template <typename T, int kSize>
struct alignas(sizeof(T) * kSize) AlignedArray {
  T at[kSize];

  ENCODING_HOST_DEVICE static AlignedArray load(const T* from) {
    return *reinterpret_cast<const AlignedArray*>(from);
  }
  ENCODING_HOST_DEVICE void store(T* to) const { *reinterpret_cast<AlignedArray*>(to) = *this; }

  // These two take one access for each element.
  ENCODING_HOST_DEVICE static AlignedArray gather(const T* from, int64_t stride) {
    AlignedArray result;
    ENCODING_UNROLL
    for (int i = 0; i < kSize; ++i) result.at[i] = from[i * stride];
    return result;
  }
  ENCODING_HOST_DEVICE void scatter(T* to, int64_t stride) const {
    ENCODING_UNROLL
    for (int i = 0; i < kSize; ++i) to[i * stride] = at[i];
  }
};

}  // namespace encoding_ops::kernels
