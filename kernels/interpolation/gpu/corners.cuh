// Direct access to a map at the four corners of a landing. Adjacent pixels mostly share corners,
// and the L1 cache serves that reuse.
#pragma once

#include "kernels/interpolation/gpu/landing.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The lanes that share one pixel. In a vectorized (NHWC) kernel they take consecutive packs of it,
// so that their accesses are coalesced.
template <bool kVectorized>
inline constexpr int kSubwarpSize = kVectorized ? 4 : 1;

// Steps through this lane's packs at the four corners, which are clamped to the frame.
template <typename T, bool kVectorized>
class CornerIterator {
  using Map = PackMap<T, kVectorized>;

 public:
  struct Packs {
    typename Map::Stored stored[2][2];

    [[nodiscard]] __device__ ChannelPack<Compute<T>> at(int j, int i) const {
      return stored[j][i].widened();
    }
  };

  // The first corner is in the frame, or in row or column -1.
  __device__ __forceinline__ CornerIterator(const Map& map, const TileThread& thread, Point first,
                                            Point frame)
      : map_(map),
        first_(map.address(thread.image, thread.first_channel, {max(first.y, 0), max(first.x, 0)})),
        has_second_row_(as_index(first.y) < as_index(frame.y - 1)),
        has_second_column_(as_index(first.x) < as_index(frame.x - 1)) {}

  [[nodiscard]] __device__ __forceinline__ T* address(int j, int i) const {
    return map_.beside_if(i == 1 && has_second_column_,
                          map_.below_if(j == 1 && has_second_row_, first_));
  }

  // A corner that is not wanted(j, i) gives zeros.
  template <typename Wanted>
  [[nodiscard]] __device__ __forceinline__ Packs load(int remaining, const Wanted& wanted) const {
    Packs packs;
    for_each_corner([&](int j, int i) {
      packs.stored[j][i] = map_.load(address(j, i), remaining, wanted(j, i));
    });
    return packs;
  }

  __device__ __forceinline__ void advance() {
    first_ = map_.after_packs(first_, kSubwarpSize<kVectorized>);
  }

 private:
  const Map& map_;
  T* first_;
  bool has_second_row_;
  bool has_second_column_;
};

}  // namespace encoding_ops::kernels::interpolation::gpu
