// How the projections divide a frame. A block owns a tile of 32 x 32 pixels, so that each of its
// rows and columns fits a 32-bit mask. A warp owns four rows, and a lane one column of them.
#pragma once

#include "kernels/core/gpu/maps.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/tiles.cuh"
#include "kernels/core/unrolled.h"

namespace encoding_ops::kernels::interpolation::gpu {

inline constexpr int kTileSide = kWarpSize;
inline constexpr int kRowsPerThread = 4;
inline constexpr int kProjectionThreads = kTileSide * kTileSide / kRowsPerThread;

struct ProjectionTiles : BlockTiles {
  ProjectionTiles(int64_t images, Point frame)
      : BlockTiles(images, frame, {kTileSide, kTileSide}) {}

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = blocks(), .threads = kProjectionThreads};
  }
};

struct ProjectionThread {
  int image;
  Point corner;
  Point frame;

  __device__ __forceinline__ explicit ProjectionThread(const ProjectionTiles& tiles)
      : frame(tiles.frame()) {
    const BlockTile tile = tiles.own();
    image = tile.image;
    corner = tile.corner;
  }

  // In these, `n` is one of this thread's rows.
  [[nodiscard]] __device__ Point in_tile(int n) const {
    return {warp_index() * kRowsPerThread + n, lane_index()};
  }
  [[nodiscard]] __device__ bool has_pixel(int n) const {
    const Point at = corner + in_tile(n);
    return at.y < frame.y && at.x < frame.x;
  }
  // Clamped to the frame, so it is safe to load from even without has_pixel(n).
  [[nodiscard]] __device__ Point pixel(int n) const {
    const Point at = corner + in_tile(n);
    return {min(at.y, frame.y - 1), min(at.x, frame.x - 1)};
  }

  [[nodiscard]] __device__ unsigned offset(Point at) const { return at.y * frame.x + at.x; }

  // `map` is contiguous.
  template <typename T>
  [[nodiscard]] __device__ T* plane(const View<T, 4>& map, int channel = 0) const {
    return plane_of(map, image, channel);
  }

  // Loads the first channels at where(n) for each row. An absent map leaves `values` as they are.
  template <typename Real, int kCount, typename Where>
  __device__ __forceinline__ void load(const AnyMap<const Real>& map, const Where& where,
                                       Real (&values)[kRowsPerThread][kCount]) const {
    const auto from_image = [&](const auto* first) {
#pragma unroll
      for (int n = 0; n < kRowsPerThread; ++n) {
        const auto* const from = first + offset_in_plane(map, where(n));
#pragma unroll
        for (int c = 0; c < kCount; ++c) values[n][c] = widen(from[c * map.stride(1)]);
      }
    };
    with_element(map, image, 0, {0, 0}, from_image);
  }

  template <typename Real, int kCount>
  __device__ __forceinline__ void load(const AnyMap<const Real>& map,
                                       Real (&values)[kRowsPerThread][kCount]) const {
    load(map, [this](int n) { return pixel(n); }, values);
  }

  template <typename Real, int kCount>
  __device__ __forceinline__ void store(const AnyMap<Real>& map,
                                        const Real (&values)[kRowsPerThread][kCount]) const {
    const auto to_image = [&]<typename T>(T* first) {
#pragma unroll
      for (int n = 0; n < kRowsPerThread; ++n) {
        T* const to = first + offset_in_plane(map, pixel(n));
#pragma unroll
        for (int c = 0; c < kCount; ++c)
          store_if(has_pixel(n), to + c * map.stride(1), narrow<T>(values[n][c]));
      }
    };
    with_element(map, image, 0, {0, 0}, to_image);
  }
};

template <typename Visit>
__device__ __forceinline__ void for_each_row(const Visit& visit) {
  unrolled<kRowsPerThread>(visit);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
