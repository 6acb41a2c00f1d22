// How the blocks of the volume's kernels are organised.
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

#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kGroupPixels = 16;
inline constexpr int kBundle = 48;
inline constexpr int kBundlesPerWarp = 3;  // their products fill a lane's registers
inline constexpr int kListPerWarp = kBundle * kBundlesPerWarp;
inline constexpr int kMostStepsPerRound = 16;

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
  [[nodiscard]] int longest_list() const { return kListPerWarp << log2_splits(); }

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

// An odd number of pieces apart, neighbouring slots fall into different banks.
ENCODING_HOST_DEVICE constexpr int slot_pitch(int steps) {
  return steps * kStepBytes + kVectorBytes;
}

// The *table* has a row for each pixel of the tile, with an element for each of its group's list.
// The gaps spread both the lanes of a product and adjacent pixels over the banks.
struct TableShape {
  int list_width;
  int list_length;
  int pitch;

  ENCODING_HOST_DEVICE TableShape(const Tiling& tiling, Point window)
      : list_width(tiling.group_extent().x + window.x - 1),
        list_length((tiling.group_extent().y + window.y - 1) * list_width),
        pitch((list_length + kBundle - 1) / kBundle * kBundle + 8) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int row_start(int group, int member) const {
    return (group * kGroupPixels + member) * pitch + 2 * group;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int elements(int groups) const { return row_start(groups, 0); }
};

// Each warp's sums over its split, for one step.
template <typename T>
inline constexpr int kPartialPitch = kStepChannels<T> * (sizeof(T) == 8 ? 8 : 4) + kVectorBytes;
template <typename T>
inline constexpr int kPartialBytes = kWarps * kGroupPixels * kPartialPitch<T>;

struct SharedNeeds {
  int64_t slots;  // besides the one that holds zeros
  int64_t steps;  // of all channels
  int64_t partial_bytes = 0;
  int64_t table_bytes = 0;
};

// Offsets into shared memory. The warps' lists come first. The table is never in use together with
// the partial sums or the slots, and overlays them.
struct SharedLayout {
  static constexpr int kSources = sizeof(int) * kWarps * kListPerWarp;  // each slot's pixel

  int partials;
  int slots;
  int bytes;

  // Takes what holds all steps at once, but no more than `budget`.
  static std::optional<SharedLayout> of(const SharedNeeds& needs, int budget) {
    const int64_t partials = kSources + round_up(needs.slots * int{sizeof(int)}, kVectorBytes);
    const int64_t slots = partials + needs.partial_bytes;
    const auto bytes_with = [&](int pitch) {
      return std::max(slots + (needs.slots + 1) * pitch, partials + needs.table_bytes);
    };
    if (bytes_with(slot_pitch(1)) > budget) return {};
    const int64_t wanted =
        needs.steps > kMostStepsPerRound
            ? budget
            : bytes_with(
                  slot_pitch(static_cast<int>(std::bit_ceil(static_cast<uint64_t>(needs.steps)))));
    return SharedLayout{static_cast<int>(partials), static_cast<int>(slots),
                        static_cast<int>(std::min<int64_t>(wanted, budget))};
  }
};

struct BlockPlan {
  Tiling tiling;
  SharedLayout shared;
};

}  // namespace encoding_ops::kernels::correlation
