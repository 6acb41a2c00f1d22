// Channels-last feature maps, whose channels load as whole 16-byte vectors.
#pragma once

#include "kernels/core/gpu/transpose.cuh"
#include "kernels/correlation/gpu/image.cuh"

namespace encoding_ops::kernels::correlation {

// *Compact* NHWC is vectorized, with a pixel stride that the kernels can keep in 32 bits.
template <typename T>
bool is_compact_nhwc(const FeatureMap<T>& map) {
  return is_vectorized_nhwc(map) && map.strides[3] <= kMaxSide;
}

// Transposes each map that is not compact NHWC into scratch memory, and points it to the copy.
// Either map may be null.
template <typename T>
void ensure_compact_nhwc(const CudaContext& context, FeatureMap<T>* first,
                         FeatureMap<T>* second = nullptr) {
  const auto replace = [&](FeatureMap<T>* map) {
    if (map == nullptr || is_compact_nhwc(*map)) return TransposeJob<T>{};
    return redirect_to_nhwc(context, *map, vectors_per_pixel(*map));
  };
  transpose_to_nhwc(context, replace(first), replace(second));
}

// One image of a compact NHWC map.
template <typename T>
class NhwcImage {
 public:
  __device__ NhwcImage(const FeatureMap<T>& map, int64_t image)
      : data_(&map(image, 0, 0, 0)), pitch_(static_cast<unsigned>(map.strides[3] * sizeof(T))) {}

  // Bits is uint4 or uint2, and the channel's address must be aligned to its size.
  template <typename Bits = uint4>
  [[nodiscard]] __device__ __forceinline__ Bits read(unsigned pixel, int channel) const {
    const Bits* address;
    // Written in C++, each pixel's 64-bit offset would be hoisted out of the loop over the channels
    // and take two registers.
    asm("mad.wide.u32 %0, %1, %2, %3;"
        : "=l"(address)
        : "r"(pixel), "r"(pitch_), "l"(data_ + channel));
    return __ldg(address);
  }

 private:
  const T* data_;
  unsigned pitch_;
};

}  // namespace encoding_ops::kernels::correlation
