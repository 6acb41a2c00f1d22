// How GPU threads find their data. A *unit* is the channels that are totalled together; its data is
// a sequence of *slots*, each one 16-byte access. Host tests check that slots tile the tensor.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/core/integer.h"
#include "kernels/syncbn/sweep.h"

namespace encoding_ops::kernels::syncbn {

inline constexpr int kSlotBytes = 16;
inline constexpr int kSlotsPerCacheLine = 8;

// Lanes [begin, end) of the vector at element `offset` belong to the unit. There may be none.
struct Slot {
  int64_t offset;
  int begin;
  int end;
};

// NCHW: a unit is one channel. Slots are aligned even when rows are not, so those at the ends of a
// row overlap the neighbouring channels.
template <int kLanes>
class PlanarWalk {
 public:
  static constexpr int kChannelsPerThread = 1;
  static constexpr int kMaxUnitChannels = 1;

  explicit PlanarWalk(const Geometry& geometry)
      : geometry_(geometry),
        // In long rows a few idle slots buy whole cache lines for every warp.
        alignment_(geometry.length >= 256 * kLanes ? kSlotsPerCacheLine * kLanes : kLanes),
        row_slots_(slots_in_row(geometry.length, alignment_)),
        by_row_slots_(row_slots_ > 0 ? row_slots_ : 1) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t units() const { return geometry_.channels; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t slots() const { return geometry_.rows * row_slots_; }
  // Slots i and i + width() hold the same channels.
  [[nodiscard]] ENCODING_HOST_DEVICE int width() const { return 1; }
  // Whether every slot's offset is a multiple of kLanes.
  [[nodiscard]] bool aligned() const { return true; }

  [[nodiscard]] ENCODING_HOST_DEVICE Slot locate(int64_t unit, int64_t index) const {
    const int64_t row = index / by_row_slots_;
    const int64_t start = (row * geometry_.channels + unit) * geometry_.length;
    // Relative to the row; negative in the slots before its start.
    const int64_t column = (index - row * row_slots_) * kLanes - (start & (alignment_ - 1));
    return {start + column, column < 0 ? static_cast<int>(-column) : 0,
            static_cast<int>(clamp(geometry_.length - column, 0, kLanes))};
  }

 private:
  static int64_t slots_in_row(int64_t length, int alignment) {
    // Rows start at multiples of gcd(length, alignment) past an aligned address.
    const int latest_start = alignment - (1 << std::countr_zero(uint64_t(length | alignment)));
    return round_up(length + latest_start, alignment) / kLanes;
  }

  Geometry geometry_;
  int alignment_;  // in elements
  int64_t row_slots_;
  Divisor by_row_slots_;
};

// Channels-last and (N, C): a unit is `width` slots side by side, through all rows.
template <int kLanes>
class InterleavedWalk {
 public:
  static constexpr int kChannelsPerThread = kLanes;
  static constexpr int kMaxUnitChannels = kSlotsPerCacheLine * kLanes;

  // `width` is a power of two, at most kSlotsPerCacheLine.
  InterleavedWalk(const Geometry& geometry, int width)
      : geometry_(geometry), log2_width_(std::countr_zero(static_cast<unsigned>(width))) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t units() const {
    return (ceil_div(geometry_.channels, kLanes) + width() - 1) >> log2_width_;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t slots() const { return geometry_.rows << log2_width_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int width() const { return 1 << log2_width_; }
  [[nodiscard]] bool aligned() const { return geometry_.channels % kLanes == 0; }

  [[nodiscard]] ENCODING_HOST_DEVICE Slot locate(int64_t unit, int64_t index) const {
    const int64_t channel = ((unit << log2_width_) + (index & (width() - 1))) * kLanes;
    return {(index >> log2_width_) * geometry_.channels + channel, 0,
            static_cast<int>(clamp(geometry_.channels - channel, 0, kLanes))};
  }

 private:
  Geometry geometry_;
  int log2_width_;
};

}  // namespace encoding_ops::kernels::syncbn
