// Maps a 1-D grid onto a batch of images. Each block owns one tile, or one split of a tile's work,
// such as a chunk of its channels.
#pragma once

#include <algorithm>
#include <bit>
#include <climits>

#include "kernels/core/frame.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/pixel_order.cuh"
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
// pixel instead, the tile has proportionally fewer rows. A frame that fills too little of its tiles
// gets the linear mapping of pixel_order.cuh, in which a block may span several images.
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
             int subwarp_size = 1, double min_fill = kMinFillWhenSharing)
      : frame_(frame),
        order_(images, frame),
        is_linear_(takes_linear(images, frame, subwarp_size, min_fill)),
        tiles_(is_linear_ ? BlockTiles(ceil_div(order_.count() * subwarp_size, kTileThreads),
                                       {1, 1}, {1, 1}, ceil_div(channels, channels_per_block))
                          : BlockTiles(images, frame, tile_of(subwarp_size),
                                       ceil_div(channels, channels_per_block))),
        log2_subwarp_size_(std::countr_zero(static_cast<unsigned>(subwarp_size))),
        channels_(static_cast<int>(channels)),
        channels_per_block_(static_cast<int>(channels_per_block)) {}

  template <typename T>
  static PixelTiles with_all_channels(const View<T, 4>& map, int subwarp_size = 1,
                                      double min_fill = kMinFillWhenSharing) {
    return {map.sizes[0], frame_of(map), map.sizes[1], map.sizes[1], subwarp_size, min_fill};
  }

  // Splits the channels across blocks too, if the tiles alone are too few to keep the GPU full.
  template <typename T>
  static PixelTiles for_occupancy(const CudaContext& context, const View<T, 4>& map,
                                  int subwarp_size = 1, double min_fill = kMinFillWhenSharing) {
    constexpr int kBlocksPerMultiprocessor = 32;
    constexpr int kMinChannels = 32;
    const int64_t channels = map.sizes[1];
    const PixelTiles whole = with_all_channels(map, subwarp_size, min_fill);
    if (channels <= kMinChannels) return whole;
    const int64_t splits = ceil_div(kBlocksPerMultiprocessor * gpu_limits(context).multiprocessors,
                                    whole.tiles_.blocks());
    const int64_t per_block = std::max<int64_t>(ceil_div(channels, splits), kMinChannels);
    return {map.sizes[0], frame_of(map), channels, round_up(per_block, 8 * subwarp_size),
            subwarp_size, min_fill};
  }

  [[nodiscard]] LaunchShape shape() const {
    return {.blocks = tiles_.blocks(), .threads = kTileThreads};
  }
  [[nodiscard]] __device__ Point frame() const { return frame_; }
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_linear() const { return is_linear_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int subwarp_size() const { return 1 << log2_subwarp_size_; }

  // This thread's pixel and channels. Each lane of a sub-warp starts kVecSize channels after the
  // previous one.
  template <int kSubwarpSize = 1, int kVecSize = 0>
  [[nodiscard]] __device__ __forceinline__ TileThread own() const {
    TileThread thread = subwarp(kLog2<kSubwarpSize>, is_linear_);
    thread.first_channel += static_cast<int>(threadIdx.x % kSubwarpSize) * kVecSize;
    return thread;
  }

  // For a kernel that is never launched with sub-warps or with the linear mapping.
  [[nodiscard]] __device__ __forceinline__ TileThread own_in_tile() const {
    return subwarp(0, false);
  }

  // For sub-warps of a size chosen at run time, whose lanes take the channels round-robin. The
  // thread has end_channel - first_channel of them, which are subwarp_size() apart.
  [[nodiscard]] __device__ __forceinline__ TileThread own_interleaved() const {
    TileThread thread = subwarp(log2_subwarp_size_, is_linear_);
    thread.first_channel += static_cast<int>(threadIdx.x) & (subwarp_size() - 1);
    const int span = thread.end_channel - thread.first_channel;
    thread.end_channel = thread.first_channel + ((span + subwarp_size() - 1) >> log2_subwarp_size_);
    return thread;
  }

 private:
  template <unsigned kValue>
  static constexpr int kLog2 = std::countr_zero(kValue);

  static Point tile_of(int subwarp_size) {
    return {std::max(kTileWarps / subwarp_size, 1), kTileWidth};
  }

  // More images than an int can number are left to the tiles, whose launch then fails.
  static bool takes_linear(int64_t images, Point frame, int subwarp_size, double min_fill) {
    return images <= INT_MAX &&
           (subwarp_size > kTileWarps || tile_fill(frame, tile_of(subwarp_size)) < min_fill);
  }

  // The pixel and the channels of this thread's whole sub-warp.
  [[nodiscard]] __device__ __forceinline__ TileThread subwarp(int log2_size, bool linear) const {
    const BlockTile tile = tiles_.own();
    const unsigned in_block = threadIdx.x >> log2_size;
    PixelPlace place;
    if (linear) {
      place = order_.place_of(int64_t{tile.image} * (kTileThreads >> log2_size) + in_block);
    } else {
      const Point at = tile.corner + Point{static_cast<int>(in_block / kTileWidth),
                                           static_cast<int>(in_block % kTileWidth)};
      place = {tile.image,
               {min(at.y, frame_.y - 1), min(at.x, frame_.x - 1)},
               at.y < frame_.y && at.x < frame_.x};
    }
    const int first = tile.part * channels_per_block_;
    return {static_cast<int>(place.image),
            place.pixel,
            place.has_pixel,
            place.has_pixel && in_block << log2_size == threadIdx.x,
            first,
            min(first + channels_per_block_, channels_)};
  }

  Point frame_;
  PixelOrder order_;
  bool is_linear_;
  BlockTiles tiles_;  // if linear, each "image" is one block's run of pixels
  int log2_subwarp_size_;
  int channels_;
  int channels_per_block_;
};

}  // namespace encoding_ops::kernels
