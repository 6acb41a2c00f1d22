// The tiles and the shared memory of local_correlation's kernels.
//
// A block owns a *tile* of 4 x 8 pixels of one map. With a smooth flow their windows overlap, so
// the tile is multiplied with a *list* of all the other map's pixels that any of them needs, as one
// dense GEMM. Each vector of a listed pixel is used by one warp only, so it goes from global memory
// straight into that warp's registers.
#pragma once

#include <algorithm>

#include "kernels/core/dtypes.h"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kTileHeight = 4;
inline constexpr int kTileWidth = 8;

inline TileGrid tiles_of(Point frame) {
  return {ceil_div(frame.y, kTileHeight), ceil_div(frame.x, kTileWidth)};
}

// For the dot products. Shared memory holds:
//
//   queries   [steps][kBytesPerStep]                   as MMA fragments
//   dots      [chunk_side * chunk_side][kDotsPitch]    a column for each query
//
// More channels than `steps` hold, or a window larger than `chunk_side`, are taken in chunks.
template <typename T>
struct DotsPlan {
  static constexpr int kQueryBytes = kWarpSize * kStepBytes;
  // For 3xTF32, the low parts are stored too.
  static constexpr int kBytesPerStep = (sizeof(T) == 4 ? 2 : 1) * kQueryBytes;
  static constexpr int kDotsPitch = kWarpSize + 1;  // padded against bank conflicts

  TileGrid tiles;
  int steps;
  int chunk_side;

  [[nodiscard]] int shared_bytes() const {
    return steps * kBytesPerStep + chunk_side * chunk_side * kDotsPitch * int{sizeof(Compute<T>)};
  }

  static DotsPlan of(const GpuLimits& gpu, int64_t images, Point frame, int64_t channels,
                     int window) {
    constexpr int kMaxSteps = 16;
    constexpr int kMaxChunkSide = 24;
    const TileGrid tiles = tiles_of(frame);
    const int budget = shared_budget(gpu, images * tiles.per_image());
    const int max_steps = std::min(kMaxSteps, budget / 3 * 2 / kBytesPerStep);
    const int64_t steps = clamp(ceil_div(channels, kStepChannels<T>), 1, max_steps);
    DotsPlan plan{tiles, static_cast<int>(steps), std::min(window, kMaxChunkSide)};
    while (plan.shared_bytes() > budget) --plan.chunk_side;
    return plan;
  }
};

// For the gradients of the maps. A block takes a chunk of 256 channels, and each warp 32 of them.
// Dynamic shared memory holds the list:
//
//   pixels    [max_list_length]                   y * width + x
//   weights   [max_list_length][kWeightsPitch]    a column for each pixel of the tile
template <typename T>
struct GradientPlan {
  static constexpr int kWarpChannels = 32;
  static constexpr int kBlockChannels = kWarps * kWarpChannels;
  static constexpr int kStagePixels = 2 * kFragmentPixels;  // lists are padded to whole stages
  static constexpr int kWeightsPitch = kWarpSize + kVectorChannels<Compute<T>>;
  static constexpr int kBytesPerPixel = sizeof(int) + kWeightsPitch * sizeof(Compute<T>);
  static constexpr int kMaxStaticBytes = 6 << 10;  // reserved for QuerySearch

  TileGrid tiles;
  int channel_chunks;
  int max_list_length;
  int splits = 1;  // split-K: how many blocks divide one tile's list

  [[nodiscard]] int shared_bytes() const { return max_list_length * kBytesPerPixel; }
  [[nodiscard]] int64_t blocks(int64_t images) const {
    return images * tiles.per_image() * channel_chunks * splits;
  }

  static GradientPlan of(const GpuLimits& gpu, Point frame, int64_t channels) {
    constexpr int kMaxListLength = 512;
    const int capacity = (half_shared_budget(gpu) - kMaxStaticBytes) / kBytesPerPixel;
    return {tiles_of(frame), static_cast<int>(ceil_div(channels, kBlockChannels)),
            std::min(capacity / kStagePixels * kStagePixels, kMaxListLength)};
  }

  // For the second map's gradient. A coarse level of a pyramid has too few tiles to fill the GPU,
  // and each has a long list of queries, so the list is split. Every split needs partial sums the
  // size of the gradient, so the caller sets `max_splits`.
  static GradientPlan with_split_k(const GpuLimits& gpu, int64_t images, Point frame,
                                   int64_t channels, int64_t query_tiles, int64_t max_splits) {
    GradientPlan plan = of(gpu, frame, channels);
    const int64_t to_fill_gpu = ceil_div(int64_t{4} * gpu.multiprocessors, plan.blocks(images));
    const int64_t query_tiles_per_tile = query_tiles / plan.tiles.per_image();
    plan.splits = static_cast<int>(
        std::max<int64_t>(std::min({to_fill_gpu, query_tiles_per_tile, max_splits}), 1));
    return plan;
  }
};

}  // namespace encoding_ops::kernels::correlation
