// What the GPU kernels of this family share: the size of a block, and places in a frame.
#pragma once

#include <cstdint>

#include "kernels/core/gpu_limits.h"
#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;

// A pixel's channels are moved in *pieces*, and multiplied in *steps*.
inline constexpr int kPieceBytes = 16;
inline constexpr int kStepPieces = 4;
inline constexpr int kStepBytes = kStepPieces * kPieceBytes;
template <typename T>
inline constexpr int kPieceChannels = kPieceBytes / sizeof(T);
template <typename T>
inline constexpr int kStepChannels = kStepBytes / sizeof(T);

struct Point {
  int y;
  int x;

  ENCODING_HOST_DEVICE friend Point operator+(Point a, Point b) { return {a.y + b.y, a.x + b.x}; }
  ENCODING_HOST_DEVICE friend Point operator-(Point a, Point b) { return {a.y - b.y, a.x - b.x}; }
};

template <typename T>
ENCODING_HOST_DEVICE Point frame_of(const View<T, 4>& map) {
  return {static_cast<int>(map.sizes[2]), static_cast<int>(map.sizes[3])};
}

template <typename T>
ENCODING_HOST_DEVICE int pixels_of(const View<T, 4>& map) {
  return static_cast<int>(map.sizes[2] * map.sizes[3]);
}

// The tiles of all images, numbered row by row.
class TileGrid {
 public:
  struct Place {
    int64_t image;
    Point tile;
  };

  TileGrid(int64_t down, int64_t across)
      : down_(down), across_(across), by_down_(down), by_across_(across) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t per_image() const { return down_ * across_; }

  [[nodiscard]] ENCODING_HOST_DEVICE Place place_of(int64_t index) const {
    const int64_t row = index / by_across_;
    const int64_t image = row / by_down_;
    return {image,
            {static_cast<int>(row - image * down_), static_cast<int>(index - row * across_)}};
  }

 private:
  int64_t down_;
  int64_t across_;
  Divisor by_down_;
  Divisor by_across_;
};

// What a block may take so that two fit on a multiprocessor.
inline int half_shared_budget(const GpuLimits& gpu) {
  constexpr int kLeastWorthHalving = 96 << 10;
  constexpr int kReservedPerBlock = 1 << 10;
  const int all = gpu.shared_bytes_per_block;
  return all < kLeastWorthHalving ? all : all / 2 - kReservedPerBlock;
}

inline int shared_budget(const GpuLimits& gpu, int64_t blocks) {
  return blocks <= gpu.multiprocessors ? gpu.shared_bytes_per_block : half_shared_budget(gpu);
}

}  // namespace encoding_ops::kernels::correlation
