// How local_correlation's kernels are organised, and how large their launches are.
//
// A block computes a *tile* of 4 x 8 pixels, its *members*. With a smooth flow their windows
// overlap, so the tile is multiplied with a *list* of all the pixels that any member meets, as one
// dense matrix product. A product takes a *strip* of eight listed pixels. Each listed pixel is
// needed by one warp only, and goes from the cache straight to its registers.
#pragma once

#include <algorithm>

#include "kernels/core/dtypes.h"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kTileHeight = 4;
inline constexpr int kTileWidth = 8;
inline constexpr int kStrip = 8;

inline TileGrid tiles_of(Point frame) {
  return {ceil_div(frame.y, kTileHeight), ceil_div(frame.x, kTileWidth)};
}

// For the dot products. Shared memory holds some steps of the members, then a *table* with each
// member's products for a square part of its window.
template <typename T>
struct DotsPlan {
  static constexpr int kMemberBytes = kWarpSize * kStepBytes;
  // A float also keeps the rest of its split.
  static constexpr int kBytesPerStep = (sizeof(T) == 4 ? 2 : 1) * kMemberBytes;
  static constexpr int kTablePitch = kWarpSize + 1;

  TileGrid tiles;
  int steps;
  int part;  // the side of that square

  [[nodiscard]] int shared_bytes() const {
    return steps * kBytesPerStep + part * part * kTablePitch * int{sizeof(Compute<T>)};
  }

  static DotsPlan of(const GpuLimits& gpu, int64_t images, Point frame, int64_t channels,
                     int window) {
    constexpr int kMostSteps = 16;
    constexpr int kLargestPart = 24;
    const TileGrid tiles = tiles_of(frame);
    const int budget = shared_budget(gpu, images * tiles.per_image());
    const int most_steps = std::min(kMostSteps, budget / 3 * 2 / kBytesPerStep);
    const int64_t steps = clamp(ceil_div(channels, kStepChannels<T>), 1, most_steps);
    DotsPlan plan{tiles, static_cast<int>(steps), std::min(window, kLargestPart)};
    while (plan.shared_bytes() > budget) --plan.part;
    return plan;
  }
};

// For the gradients of the maps. Shared memory holds each listed pixel's number, and its weight for
// each member. The warps divide a *range* of the channels.
template <typename T>
struct SumsPlan {
  static constexpr int kWarpChannels = 32;
  static constexpr int kRangeChannels = kWarps * kWarpChannels;
  static constexpr int kBatch = 2 * kStrip;  // a list is padded to a multiple of it
  static constexpr int kWeightsPitch = kWarpSize + kVectorChannels<Compute<T>>;
  static constexpr int kBytesPerListed = sizeof(int) + kWeightsPitch * sizeof(Compute<T>);
  static constexpr int kMostStaticBytes = 6 << 10;

  TileGrid tiles;
  int ranges;
  int longest_list;
  int shares = 1;  // blocks that each sum a share of the same tile's list

  [[nodiscard]] int shared_bytes() const { return longest_list * kBytesPerListed; }
  [[nodiscard]] int64_t blocks(int64_t images) const {
    return images * tiles.per_image() * ranges * shares;
  }

  static SumsPlan of(const GpuLimits& gpu, Point frame, int64_t channels) {
    constexpr int kLongestList = 512;
    const int room = (half_shared_budget(gpu) - kMostStaticBytes) / kBytesPerListed;
    return {tiles_of(frame), static_cast<int>(ceil_div(channels, kRangeChannels)),
            std::min(room / kBatch * kBatch, kLongestList)};
  }

  // A coarse level of a pyramid has few tiles, each with many visitors. Every share of them needs
  // a gradient's worth of memory, of which `most_shares` may be had.
  static SumsPlan of_visited(const GpuLimits& gpu, int64_t images, Point frame, int64_t channels,
                             int64_t visiting_tiles, int64_t most_shares) {
    SumsPlan plan = of(gpu, frame, channels);
    const int64_t filling = ceil_div(int64_t{4} * gpu.multiprocessors, plan.blocks(images));
    const int64_t crowding = visiting_tiles / plan.tiles.per_image();
    plan.shares =
        static_cast<int>(std::max<int64_t>(std::min({filling, crowding, most_shares}), 1));
    return plan;
  }
};

}  // namespace encoding_ops::kernels::correlation
