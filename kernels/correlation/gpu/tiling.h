// How a block is organised. All correlation kernels share it.
//
// A block computes a *tile* of pixels. Each pixel meets a window of the other map, and the windows
// of neighbours overlap, so 16 neighbours (a *group*) are multiplied with the *list* of all pixels
// in their windows as one dense matrix product. Warps that share a group each take a *split* of its
// list, in *bundles* of 48. A listed pixel's channels pass through its *slot* in shared memory, and
// are used in *steps* of 64 bytes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/core/gpu_limits.h"
#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kGroupPixels = 16;
inline constexpr int kBundle = 48;
inline constexpr int kBundlesPerWarp = 3;  // their products fill a lane's registers
inline constexpr int kListPerWarp = kBundle * kBundlesPerWarp;
inline constexpr int kPieceBytes = 16;
inline constexpr int kStepBytes = 64;
inline constexpr int kMostStepsPerRound = 16;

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

// Pixels are numbered row by row within the tile, and members within their group.
struct Tiling {
  int log2_height;
  int log2_width;
  int log2_group_width;

  [[nodiscard]] ENCODING_HOST_DEVICE Point extent() const {
    return {1 << log2_height, 1 << log2_width};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Point group_extent() const {
    return {kGroupPixels >> log2_group_width, 1 << log2_group_width};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int log2_pixels() const { return log2_height + log2_width; }
  [[nodiscard]] ENCODING_HOST_DEVICE int log2_groups() const { return log2_pixels() - 4; }
  [[nodiscard]] ENCODING_HOST_DEVICE int pixels() const { return 1 << log2_pixels(); }
  [[nodiscard]] ENCODING_HOST_DEVICE int groups() const { return 1 << log2_groups(); }
  [[nodiscard]] ENCODING_HOST_DEVICE int log2_splits() const { return 3 - log2_groups(); }
  [[nodiscard]] ENCODING_HOST_DEVICE int longest_list() const { return kListPerWarp << log2_splits(); }

  [[nodiscard]] ENCODING_HOST_DEVICE Point place_of(int pixel) const {
    return {pixel >> log2_width, pixel & (extent().x - 1)};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Point place_of(int group, int member) const {
    const int column = group << log2_group_width;
    return {(column >> log2_width) * group_extent().y + (member >> log2_group_width),
            (column & (extent().x - 1)) + (member & (group_extent().x - 1))};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int group_at(Point place) const {
    const int row = place.y >> (4 - log2_group_width);
    return pixel_at({row, place.x}) >> log2_group_width;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int member_at(Point place) const {
    return ((place.y << log2_group_width) + (place.x & (group_extent().x - 1))) % kGroupPixels;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int pixel_at(Point place) const {
    return (place.y << log2_width) + place.x;
  }
};

// The tiles of all images, numbered row by row.
class TileGrid {
 public:
  struct Place {
    int64_t image;
    Point tile;
  };

  TileGrid(int64_t down, int64_t across)
      : down_(down), across_(across), by_down_(down), by_across_(across) {}

  [[nodiscard]] int64_t per_image() const { return down_ * across_; }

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

// An odd number of pieces apart, neighbouring slots fall into different banks.
ENCODING_HOST_DEVICE constexpr int slot_pitch(int steps) {
  return steps * kStepBytes + kPieceBytes;
}

// The *table* has a value for each window entry and pixel. The same padding serves it.
ENCODING_HOST_DEVICE constexpr int table_pitch(int pixels) { return pixels + 4; }

// Each warp's sums over its split, for one step.
template <typename T>
inline constexpr int kPartialPitch = kStepChannels<T> * (sizeof(T) == 8 ? 8 : 4) + kPieceBytes;
template <typename T>
inline constexpr int kPartialBytes = kWarps * kGroupPixels * kPartialPitch<T>;

struct SharedNeeds {
  int64_t slots;          // besides the one that holds zeros
  int64_t steps;          // of all channels
  int64_t note_bytes = 0;  // for the kernel's own use
  int64_t partial_bytes = 0;
  int64_t table_bytes = 0;
};

// Offsets into shared memory. The warps' lists come first. The table is never in use together with
// the partial sums or the slots, and overlays them.
struct SharedLayout {
  static constexpr int kSources = kWarps * kListPerWarp * sizeof(int);  // each slot's pixel

  int notes;
  int partials;
  int slots;
  int bytes;

  // Takes what holds all steps at once, but no more than `budget`.
  static std::optional<SharedLayout> of(const SharedNeeds& needs, int budget) {
    const int64_t notes = kSources + round_up(needs.slots * int{sizeof(int)}, kPieceBytes);
    const int64_t partials = notes + round_up(needs.note_bytes, kPieceBytes);
    const int64_t slots = partials + needs.partial_bytes;
    const auto bytes_with = [&](int pitch) {
      return std::max(slots + (needs.slots + 1) * pitch, partials + needs.table_bytes);
    };
    if (bytes_with(slot_pitch(1)) > budget) return {};
    const int64_t wanted = needs.steps > kMostStepsPerRound
                               ? budget
                               : bytes_with(slot_pitch(static_cast<int>(
                                     std::bit_ceil(static_cast<uint64_t>(needs.steps)))));
    return SharedLayout{static_cast<int>(notes), static_cast<int>(partials),
                        static_cast<int>(slots),
                        static_cast<int>(std::min<int64_t>(wanted, budget))};
  }
};

struct BlockPlan {
  Tiling tiling;
  SharedLayout shared;
  int listed_slots;
};

// What a block may take so that two fit on a multiprocessor, if there are that many.
inline int shared_budget(const GpuLimits& gpu, int64_t blocks) {
  constexpr int kLeastWorthHalving = 96 << 10;
  constexpr int kReservedPerBlock = 1 << 10;
  const int all = gpu.shared_bytes_per_block;
  if (blocks <= gpu.multiprocessors || all < kLeastWorthHalving) return all;
  return all / 2 - kReservedPerBlock;
}

}  // namespace encoding_ops::kernels::correlation
