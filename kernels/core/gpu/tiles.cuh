// Maps a 1-D grid onto a batch of images. Each block owns one tile, or one split of a tile's work,
// such as a chunk of its channels.
#pragma once

#include <algorithm>

#include "kernels/core/frame.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

struct BlockTile {
  int image;
  Point corner;
  int part;  // which split of the tile
};

// The splits of a tile are consecutive blocks, so that the data they all read is still in L2.
class BlockTiles {
 public:
  BlockTiles(int64_t images, Point frame, Point tile, int64_t splits = 1)
      : frame_(frame),
        tile_(tile),
        splits_(splits),
        across_(ceil_div(frame.x, tile.x)),
        down_(ceil_div(frame.y, tile.y)),
        blocks_(images * down_.divisor() * across_.divisor() * splits) {}

  [[nodiscard]] int64_t blocks() const { return blocks_; }
  [[nodiscard]] ENCODING_HOST_DEVICE Point frame() const { return frame_; }

  [[nodiscard]] __device__ __forceinline__ BlockTile own() const {
    const auto [tile, split] = splits_.divide(blockIdx.x);
    const auto [row, x] = across_.divide(tile);
    const auto [image, y] = down_.divide(row);
    return {image, {y * tile_.y, x * tile_.x}, split};
  }

 private:
  Point frame_;
  Point tile_;
  IntDivisor splits_;
  IntDivisor across_;
  IntDivisor down_;
  int64_t blocks_;
};

// PixelTiles gives each pixel a thread, in tiles of 8 rows by 32 columns. If a sub-warp shares each
// pixel instead, the tile has proportionally fewer rows.
inline constexpr int kTileWidth = kWarpSize;
inline constexpr int kTileThreads = 256;
inline constexpr int kTileWarps = kTileThreads / kWarpSize;

// The minimum-blocks argument of __launch_bounds__, halved for doubles, which take twice the
// registers.
template <typename T, int kBlocks>
inline constexpr int kTileBlocks =
    resident_blocks(kTileThreads, sizeof(T) == 8 ? (kBlocks + 1) / 2 : kBlocks);

struct TileThread {
  int image;
  Point pixel;         // clamped to the frame, so that it is safe to read
  bool has_pixel;      // false where the tile overhangs the frame
  bool leads_subwarp;  // has a pixel, and is the first lane of its sub-warp
  int first_channel;
  int end_channel;
};

class PixelTiles {
 public:
  PixelTiles(int64_t images, Point frame, int64_t channels, int64_t channels_per_block,
             int subwarp_size = 1)
      : tiles_(images, frame, {kTileThreads / kTileWidth / subwarp_size, kTileWidth},
               ceil_div(channels, channels_per_block)),
        channels_(static_cast<int>(channels)),
        channels_per_block_(static_cast<int>(channels_per_block)) {}

  template <typename T>
  static PixelTiles with_all_channels(const View<T, 4>& map, int subwarp_size = 1) {
    return {map.sizes[0], frame_of(map), map.sizes[1], map.sizes[1], subwarp_size};
  }

  // Splits the channels across blocks too, if the tiles alone are too few to keep the GPU full.
  template <typename T>
  static PixelTiles for_occupancy(const CudaContext& context, const View<T, 4>& map,
                                  int subwarp_size = 1) {
    constexpr int kBlocksPerMultiprocessor = 32;
    constexpr int kMinChannels = 32;
    const int64_t channels = map.sizes[1];
    if (channels <= kMinChannels) return with_all_channels(map, subwarp_size);
    const int64_t splits = ceil_div(kBlocksPerMultiprocessor * gpu_limits(context).multiprocessors,
                                    with_all_channels(map, subwarp_size).tiles_.blocks());
    const int64_t per_block = std::max<int64_t>(ceil_div(channels, splits), kMinChannels);
    return {map.sizes[0], frame_of(map), channels, round_up(per_block, 8 * subwarp_size),
            subwarp_size};
  }

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = tiles_.blocks(), .threads = kTileThreads};
  }
  [[nodiscard]] __device__ Point frame() const { return tiles_.frame(); }

  // This thread's pixel and channels. Each lane of a sub-warp starts kVecSize channels after the
  // previous one.
  template <int kSubwarpSize = 1, int kVecSize = 0>
  [[nodiscard]] __device__ __forceinline__ TileThread own() const {
    const BlockTile tile = tiles_.own();
    const unsigned pixel_in_tile = threadIdx.x / kSubwarpSize;
    const int subwarp_lane = threadIdx.x % kSubwarpSize;
    const Point at = tile.corner + Point{static_cast<int>(pixel_in_tile / kTileWidth),
                                         static_cast<int>(pixel_in_tile % kTileWidth)};
    const bool has_pixel = at.y < frame().y && at.x < frame().x;
    const int first = tile.part * channels_per_block_;
    return {tile.image,
            {min(at.y, frame().y - 1), min(at.x, frame().x - 1)},
            has_pixel,
            has_pixel && subwarp_lane == 0,
            first + subwarp_lane * kVecSize,
            min(first + channels_per_block_, channels_)};
  }

 private:
  BlockTiles tiles_;
  int channels_;
  int channels_per_block_;
};

}  // namespace encoding_ops::kernels
