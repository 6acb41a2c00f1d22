// Reads a map at the four corners of a landing. Neighbours share them through the L1 cache.
#pragma once

#include "kernels/interpolation/gpu/landing.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Visit>
__device__ __forceinline__ void for_each_corner(const Visit& visit) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) visit(corner / 2, corner % 2);
}

template <typename T>
class CornerReader {
 public:
  // Corners are clamped to the frame.
  __device__ __forceinline__ CornerReader(const PackMap<const T>& map, const TileThread& thread,
                                          Point first)
      : map_(map) {
    for_each_corner([&](int j, int i) {
      const Point at = nearest_in_frame(first + Point{j, i}, map.frame());
      next_[j][i] = map.address(thread.image, thread.first_channel, at);
    });
  }

  // Loads the next pack. channels_left(j, i) is 0 for a corner that should give zeros.
  template <typename ChannelsLeft>
  __device__ __forceinline__ void advance(const ChannelsLeft& channels_left) {
    for_each_corner([&](int j, int i) {
      packs_[j][i] = map_.load(next_[j][i], channels_left(j, i));
      next_[j][i] += map_.pack_stride();
    });
  }

  [[nodiscard]] __device__ __forceinline__ ChannelPack<Compute<T>> at(int j, int i) const {
    return packs_[j][i].widened();
  }

 private:
  const PackMap<const T>& map_;
  const T* next_[2][2];
  ChannelPack<T> packs_[2][2];
};

}  // namespace encoding_ops::kernels::interpolation::gpu
