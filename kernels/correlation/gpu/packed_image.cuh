// Packed feature maps, which load fastest.
#pragma once

#include "kernels/core/gpu/transpose.cuh"
#include "kernels/correlation/gpu/image.cuh"

namespace encoding_ops::kernels::correlation {

// The kernels keep the distance between pixels in 32 bits.
template <typename T>
bool is_closely_packed(const FeatureMap<T>& map) {
  return is_vectorized_nhwc(map) && map.strides[3] <= kMaxSide;
}

// Points the maps that are not closely packed to copies that are. Either map may be null.
template <typename T>
void pack(const CudaContext& context, FeatureMap<T>* first, FeatureMap<T>* second = nullptr) {
  const auto replace = [&](FeatureMap<T>* map) {
    if (map == nullptr || is_closely_packed(*map)) return TransposeJob<T>{};
    return redirect_to_nhwc(context, *map, vectors_per_pixel(*map));
  };
  transpose_to_nhwc(context, replace(first), replace(second));
}

// One image of a closely packed map.
template <typename T>
class PackedImage {
 public:
  __device__ PackedImage(const FeatureMap<T>& map, int64_t image)
      : data_(&map(image, 0, 0, 0)), pitch_(static_cast<unsigned>(map.strides[3] * sizeof(T))) {}

  // Bits is a vector type, to whose size the channel is aligned.
  template <typename Bits = uint4>
  [[nodiscard]] __device__ __forceinline__ Bits read(unsigned pixel, int channel) const {
    const Bits* address;
    // Or a loop over the channels would keep each pixel's offset in two registers.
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
