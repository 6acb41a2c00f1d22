// Copies between an image, (B, C, H, W) of any strides, and a map. Into a map with long rows these
// stores would be scattered, so that is left to transpose.cuh.
//
// A thread moves eight channels of one pixel. A warp has adjacent pixels, which is coalesced on
// the side of an NCHW image, and adjacent warps complete each other's cache lines in the map.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/deformable/gpu/corners.cuh"
#include "kernels/deformable/sampling.h"

namespace encoding_ops::kernels::deformable {

inline constexpr int kLayoutThreads = 256;

template <typename InImage, typename InMap>
struct LayoutJob {
  View<InImage, 4> image;
  View<InMap, 4> map;
  int head_channels = static_cast<int>(image.sizes[1] / map.sizes[2]);  // without the padding
  int64_t pieces = map.sizes[2] * map.sizes[3] / kRowMultiple;          // of a pixel
  Divisor by_pieces{pieces};
  Divisor by_pixels{map.sizes[1]};
  IntDivisor width{image.sizes[3]};
  IntDivisor row_length{map.sizes[3]};

  [[nodiscard]] LaunchShape shape() const {
    const int64_t warps = ceil_div(map.sizes[0] * map.sizes[1], kWarpSize) * pieces;
    return {.blocks = ceil_div(warps * kWarpSize, kLayoutThreads), .threads = kLayoutThreads};
  }

  // Calls copy(in the image, in the map, the channels that exist from there on).
  template <typename Copy>
  __device__ __forceinline__ void for_own_piece(const Copy& copy) const {
    const int64_t warp = (int64_t{blockIdx.x} * kLayoutThreads + threadIdx.x) / kWarpSize;
    const int64_t place = warp / by_pieces * kWarpSize + lane_index();
    const int64_t number = place / by_pixels;
    if (number >= map.sizes[0]) return;
    const auto pixel = static_cast<unsigned>(place - number * map.sizes[1]);
    const auto [y, x] = width.divide(pixel);
    const auto [head, channel] =
        row_length.divide(static_cast<unsigned>(warp - warp / by_pieces * pieces) * kRowMultiple);
    copy(&image(number, as_index(head * head_channels + channel), as_index(y), as_index(x)),
         &map(number, pixel, as_index(head), 0) + channel, head_channels - channel);
  }
};

template <typename T>
__global__ void __launch_bounds__(kLayoutThreads) to_map_kernel(const LayoutJob<const T, T> job) {
  job.for_own_piece([&](const T* from, T* to, int channels) {
    uint4 vectors[kRowMultiple / kVectorChannels<T>];
    load_strided_vectors(vectors, from, job.image.strides[1], channels);
#pragma unroll
    for (int i = 0; i < kRowMultiple / kVectorChannels<T>; ++i) {
      __stwb(reinterpret_cast<uint4*>(to) + i, vectors[i]);  // an assignment would be split
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kLayoutThreads)
    to_image_kernel(const LayoutJob<T, const float> job) {
  job.for_own_piece([&](T* to, const float* from, int channels) {
    const auto sums = *reinterpret_cast<const ChannelPack<float, kRowMultiple>*>(from);
#pragma unroll
    for (int i = 0; i < kRowMultiple; ++i) {
      store_if(i < channels, to + i * job.image.strides[1], narrow<T>(sums.at[i]));
    }
  });
}

}  // namespace encoding_ops::kernels::deformable
