// The *linear* mapping of threads to pixels, for frames that would leave most of a tile idle: a
// block takes consecutive pixels of the batch, across the ends of rows and of images. Also how many
// lanes should share a pixel.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/core/drift.h"
#include "kernels/core/frame.h"
#include "kernels/core/gpu/limits.h"

namespace encoding_ops::kernels {

// The share of the threads that have a pixel, when tiles cover a frame.
inline double tile_fill(Point frame, Point tile) {
  return static_cast<double>(frame.y) * frame.x /
         static_cast<double>(round_up(frame.y, tile.y) * round_up(frame.x, tile.x));
}

// The least tile_fill() for which tiles beat the linear mapping. A kernel that shares work through
// shared memory can do so only in a tile, so it tolerates more idle threads.
inline constexpr double kMinFillWhenSharing = 0.3;
inline constexpr double kMinFillOtherwise = 0.8;
inline constexpr double kAlwaysLinear = 2;

// The largest power of two that is at most `wanted` and `most`, and at least 1.
inline int subwarp_size_within(int64_t wanted, int most) {
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(clamp(wanted, 1, most))));
}

// In NHWC, lanes that take a pixel's channels round-robin make coalesced accesses. But each of them
// repeats the pixel's other work, so it should get about `channels_per_lane`, and at most 16.
template <typename T>
int interleaved_lanes(const View<T, 4>& map, int channels_per_lane = 4) {
  constexpr int64_t kLanesPerSector = 8;
  const int64_t channels = map.sizes[1];
  if (map.strides[1] != 1) return 1;
  const int64_t wanted = std::min((channels + 1) / channels_per_lane, kLanesPerSector);
  return subwarp_size_within(std::max(wanted, channels / 16), kWarpSize);
}

// For a scatter in NHWC. Atomics cost by the 32-byte sector, so a sub-warp must cover whole ones to
// beat a single lane for each pixel, whose terms are summed in shared memory first.
template <typename T>
int scattering_lanes(const View<T, 4>& map) {
  constexpr int kMinChannels = 32;
  const int64_t channels = map.sizes[1];
  if (map.strides[1] != 1 || channels < kMinChannels) return 1;
  return channels < 4 * kWarpSize ? kWarpSize / 2 : kWarpSize;
}

// For a kernel that reduces over a pixel's channels, and so cannot split them across blocks. In
// NCHW, more lanes for a pixel make shorter coalesced runs, so they only pay if pixels are few.
template <typename T>
int subwarp_size_for_occupancy(const View<T, 4>& map) {
  constexpr int64_t kThreadsToFillGpu = 1 << 16;
  constexpr int kMinChannelsPerLane = 8;
  return subwarp_size_within(std::min(kThreadsToFillGpu / (map.sizes[0] * pixels_of(map)),
                                      map.sizes[1] / kMinChannelsPerLane),
                             8);
}

// A small frame has too few pixels to make a sum drift (drift.h), however far they move.
__device__ __forceinline__ bool can_drift(Point frame) {
  return frame.y * frame.x > kPlainTerms / 2;
}

struct PixelPlace {
  int64_t image;
  Point pixel;     // clamped to the frame, so that it is safe to read
  bool has_pixel;  // false for a thread beyond the frame or the batch
};

class PixelOrder {
 public:
  PixelOrder(int64_t images, Point frame)
      : grid_(frame.y, frame.x), count_(images * grid_.per_image()) {}

  [[nodiscard]] int64_t count() const { return count_; }

  [[nodiscard]] __device__ __forceinline__ PixelPlace place_of(int64_t number) const {
    const auto [image, pixel] = grid_.place_of(min(number, count_ - 1));
    return {image, pixel, number < count_};
  }

 private:
  TileGrid grid_;
  int64_t count_;
};

}  // namespace encoding_ops::kernels
