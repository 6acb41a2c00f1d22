// The NHWC counterpart of SharedWindowReader, for whole 4 x 4 windows. It needs no shared memory: a
// sub-warp's load of one tap covers whole 32-byte sectors, and the L1 cache serves the overlap
// between adjacent windows.
#pragma once

#include "kernels/core/gpu/tile_scatter.cuh"
#include "kernels/interpolation/gpu/corners.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename T>
class SubwarpWindowReader {
  static constexpr int kSide = 4;

 public:
  __device__ __forceinline__ SubwarpWindowReader(const PackMap<const T, true>& map, int image,
                                                 const PixelTiles& tiles, Point origin,
                                                 bool is_active)
      : map_(map), image_(image), frame_(tiles.frame()), origin_(origin), is_active_(is_active) {}

  // Visits only this lane's packs, the first of which starts at channel `first`.
  template <typename Use>
  __device__ __forceinline__ void for_each_pack(Panel /*panel*/, int first, int end,
                                                const Use& use) const {
    const T* corner = map_.address(image_, first, nearest_in_frame(origin_, frame_));
#pragma unroll 1
    for (int channel = first; channel < end; channel += kSubwarpSize<true> * kPackSize<T>) {
      use(channel, [&](const auto& visit) {
        if (is_active_) visit_taps(corner, visit);
      });
      corner = map_.after_packs(corner, kSubwarpSize<true>);
    }
  }

 private:
  // Whether `position` and `position` - 1 still differ once both are clamped to [0, size).
  __device__ static bool is_distinct_from_previous(int position, int size) {
    return as_index(position - 1) < as_index(size - 1);
  }

  template <typename Visit>
  __device__ __forceinline__ void visit_taps(const T* row, const Visit& visit) const {
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      row = map_.below_if(j > 0 && is_distinct_from_previous(origin_.y + j, frame_.y), row);
      const T* tap = row;
      ChannelPack<T> packs[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        tap = map_.beside_if(i > 0 && is_distinct_from_previous(origin_.x + i, frame_.x), tap);
        packs[i] = map_.load(tap, kPackSize<T>);
      }
#pragma unroll
      for (int i = 0; i < kSide; ++i) visit(j, i, packs[i].widened());
    }
  }

  const PackMap<const T, true>& map_;
  int image_;
  Point frame_;
  Point origin_;
  bool is_active_;
};

}  // namespace encoding_ops::kernels::interpolation::gpu
