// Reads the channels of a feature map's pixels.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

#if __CUDA_ARCH__ >= 800
template <typename T>
inline constexpr bool kUsesTensorCores = sizeof(T) <= 4;
#else
template <typename T>
inline constexpr bool kUsesTensorCores = false;
#endif

// The occupancy that __launch_bounds__ asks for.
template <typename T>
inline constexpr int kBlocksPerMultiprocessor = kUsesTensorCores<T> ? 2 : 1;

// One image, with any strides.
template <typename T>
struct Image {
  const T* data;
  int64_t channel_stride;
  int64_t pixel_stride;

  __device__ static Image of(const FeatureMap<T>& map, int64_t image, int first_channel = 0) {
    return {&map(image, first_channel, 0, 0), map.strides[1], map.strides[3]};
  }
  [[nodiscard]] __device__ const T* address(int pixel, int channel) const {
    return data + pixel * pixel_stride + channel * channel_stride;
  }
  [[nodiscard]] __device__ Compute<T> at(int pixel, int channel) const {
    return widen(*address(pixel, channel));
  }

  // Reads vectors of consecutive channels, starting at `first`. Channels from `end` on read as
  // zero.
  template <int kVectors>
  __device__ __forceinline__ void read(uint4 (&vectors)[kVectors], int pixel, int first,
                                       int end) const {
    load_strided_vectors(vectors, address(pixel, first), channel_stride, end - first);
  }
};

}  // namespace encoding_ops::kernels::correlation
