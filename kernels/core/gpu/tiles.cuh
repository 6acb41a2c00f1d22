// How blocks divide a batch of images: each takes one tile, and one *part* of the work there.
#pragma once

#include <algorithm>

#include "kernels/core/frame.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

struct BlockTile {
  int image;
  Point corner;
  int part;
};

// The parts of a tile are consecutive blocks, so that what they all read comes from the cache.
class BlockTiles {
 public:
  BlockTiles(int64_t images, Point frame, Point tile, int64_t parts = 1)
      : frame_(frame),
        tile_(tile),
        parts_(parts),
        across_(ceil_div(frame.x, tile.x)),
        down_(ceil_div(frame.y, tile.y)),
        blocks_(images * down_.divisor() * across_.divisor() * parts) {}

  [[nodiscard]] int64_t blocks() const { return blocks_; }
  [[nodiscard]] ENCODING_HOST_DEVICE Point frame() const { return frame_; }

  [[nodiscard]] __device__ __forceinline__ BlockTile own() const {
    const auto [tile, part] = parts_.divide(blockIdx.x);
    const auto [row, x] = across_.divide(tile);
    const auto [image, y] = down_.divide(row);
    return {image, {y * tile_.y, x * tile_.x}, part};
  }

 private:
  Point frame_;
  Point tile_;
  IntDivisor parts_;
  IntDivisor across_;
  IntDivisor down_;
  int64_t blocks_;
};

// A thread for each pixel, or a *team* of adjacent lanes, in which case the tile is less high.
inline constexpr int kTileWidth = kWarpSize;
inline constexpr int kTileThreads = 256;
inline constexpr int kTileWarps = kTileThreads / kWarpSize;

// For __launch_bounds__. Doubles take twice the registers.
template <typename T, int kWanted>
inline constexpr int kTileBlocks =
    resident_blocks(kTileThreads, sizeof(T) == 8 ? (kWanted + 1) / 2 : kWanted);

struct TileThread {
  int image;
  Point pixel;  // the nearest in the frame, if the thread has none
  bool has_pixel;
  bool leads_subwarp;  // and has a pixel
  int first_channel;
  int end_channel;
};

class PixelTiles {
 public:
  PixelTiles(int64_t images, Point frame, int64_t channels, int64_t channels_per_block,
             int team = 1)
      : tiles_(images, frame, {kTileThreads / kTileWidth / team, kTileWidth},
               ceil_div(channels, channels_per_block)),
        channels_(static_cast<int>(channels)),
        per_block_(static_cast<int>(channels_per_block)) {}

  template <typename T>
  static PixelTiles with_all_channels(const View<T, 4>& map, int team = 1) {
    return {map.sizes[0], frame_of(map), map.sizes[1], map.sizes[1], team};
  }

  // Divides the channels too, if the tiles alone would not keep the GPU busy to the end.
  template <typename T>
  static PixelTiles for_occupancy(const CudaContext& context, const View<T, 4>& map, int team = 1) {
    constexpr int kBlocksPerMultiprocessor = 32;
    constexpr int kLeastChannels = 32;
    const int64_t channels = map.sizes[1];
    if (channels <= kLeastChannels) return with_all_channels(map, team);
    const int64_t parts = ceil_div(kBlocksPerMultiprocessor * gpu_limits(context).multiprocessors,
                                   with_all_channels(map, team).tiles_.blocks());
    const int64_t per_block = std::max<int64_t>(ceil_div(channels, parts), kLeastChannels);
    return {map.sizes[0], frame_of(map), channels, round_up(per_block, 8 * team), team};
  }

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = tiles_.blocks(), .threads = kTileThreads};
  }
  [[nodiscard]] __device__ Point frame() const { return tiles_.frame(); }

  // Each member of a team starts kLanes channels after the one before.
  template <int kTeam = 1, int kLanes = 0>
  [[nodiscard]] __device__ __forceinline__ TileThread own() const {
    const BlockTile tile = tiles_.own();
    const unsigned within = threadIdx.x / kTeam;
    const int member = threadIdx.x % kTeam;
    const Point at = tile.corner + Point{static_cast<int>(within / kTileWidth),
                                         static_cast<int>(within % kTileWidth)};
    const bool has_pixel = at.y < frame().y && at.x < frame().x;
    const int first = tile.part * per_block_;
    return {tile.image,
            {min(at.y, frame().y - 1), min(at.x, frame().x - 1)},
            has_pixel,
            has_pixel && member == 0,
            first + member * kLanes,
            min(first + per_block_, channels_)};
  }

 private:
  BlockTiles tiles_;
  int channels_;
  int per_block_;
};

}  // namespace encoding_ops::kernels
