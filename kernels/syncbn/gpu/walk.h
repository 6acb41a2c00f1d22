// How GPU threads find their data. A *unit* is the channels that are totalled together; its data is
// a sequence of *slots*, each one 16-byte access. Host tests check that slots tile the tensor.
//
// A thread moves a cursor by a fixed stride, which takes additions only: at these speeds, index
// arithmetic is what competes with memory for being the limit.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <type_traits>

#include "kernels/core/integer.h"
#include "kernels/syncbn/sweep.h"

namespace encoding_ops::kernels::syncbn {

inline constexpr int kSlotBytes = 16;
inline constexpr int kSlotsPerCacheLine = 8;

// The lanes of a slot that belong to the unit. There may be none.
struct LaneSet {
  uint32_t bits;

  [[nodiscard]] ENCODING_HOST_DEVICE bool contains(int lane) const {
    return (bits & (1U << lane)) != 0;
  }
};

// All of kLanes lanes but the first `front` and the last `back`. Negative counts drop none.
template <int kLanes, typename Count>
ENCODING_HOST_DEVICE LaneSet lanes_without(Count front, Count back) {
  constexpr uint32_t kAll = (1U << kLanes) - 1;
  const uint32_t bits =
      (kAll << clamp<Count>(front, 0, kLanes)) & (kAll >> clamp<Count>(back, 0, kLanes));
  return {bits};
}

// NCHW: a unit is one channel. Slots are aligned even when rows are not, so those at the ends of a
// row overlap the neighbouring channels.
//
// Index is uint32_t where fits() allows, which halves the index arithmetic, else uint64_t.
// It is unsigned so that a cursor may wrap around beyond the tensor and come back.
template <int kLanes, typename Index>
class PlanarWalk {
  using Signed = std::make_signed_t<Index>;

 public:
  using Offset = Signed;
  static constexpr int kChannelsPerThread = 1;
  static constexpr int kMaxUnitChannels = 1;

  // Both in elements. A stride has the same form.
  struct Cursor {
    Index row_start;
    Index column;  // from the aligned address at or before row_start
  };

  static bool fits(const Geometry& geometry) {
    return geometry.elements() <= std::numeric_limits<Signed>::max() - 2 * kCacheLine;
  }

  explicit PlanarWalk(const Geometry& geometry)
      : rows_(geometry.rows),
        channels_(geometry.channels),
        length_(geometry.length),
        // In long rows a few idle slots buy whole cache lines for every warp.
        alignment_(geometry.length >= int64_t{32} * kCacheLine ? kCacheLine : kLanes),
        row_span_(aligned_span(geometry.length, alignment_)),
        row_pitch_(geometry.channels * geometry.length),
        whole_columns_(std::max<int64_t>(geometry.length - kLanes + 1, 0)),
        by_row_span_(std::max<int64_t>(row_span_, 1)) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t units() const { return channels_; }
  [[nodiscard]] int64_t slots() const { return rows_ * (row_span_ / kLanes); }
  // Slots i and i + width() hold the same channels.
  [[nodiscard]] ENCODING_HOST_DEVICE int width() const { return 1; }
  // Whether every slot's offset is a multiple of kLanes.
  [[nodiscard]] bool aligned() const { return true; }

  [[nodiscard]] ENCODING_HOST_DEVICE Cursor at(int64_t unit, int64_t slot) const {
    const auto row = static_cast<Index>(slot * kLanes / by_row_span_);
    return {row * row_pitch_ + static_cast<Index>(unit) * length_,
            static_cast<Index>(slot) * kLanes - row * row_span_};
  }

  // `slots` is a multiple of width(), and may be negative.
  [[nodiscard]] Cursor stride(int64_t slots) const {
    if (slots >= 0) return at(0, slots);
    const Cursor ahead = at(0, -slots);
    return {-ahead.row_start - row_pitch_, row_span_ - ahead.column};
  }

  ENCODING_HOST_DEVICE void advance(Cursor& cursor, const Cursor& stride) const {
    cursor.row_start += stride.row_start;
    cursor.column += stride.column;
    if (cursor.column >= row_span_) {
      cursor.row_start += row_pitch_;
      cursor.column -= row_span_;
    }
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Offset offset(const Cursor& cursor) const {
    return static_cast<Offset>(cursor.row_start + position_in_row(cursor));
  }

  // Whether lanes() is all of them, which is quicker to tell.
  [[nodiscard]] ENCODING_HOST_DEVICE bool whole(const Cursor& cursor) const {
    return position_in_row(cursor) < whole_columns_;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE LaneSet lanes(const Cursor& cursor) const {
    const auto position = static_cast<Signed>(position_in_row(cursor));
    return lanes_without<kLanes, Signed>(-position,
                                         position + kLanes - static_cast<Signed>(length_));
  }

  // An element of the unit that is in the slot or near it.
  [[nodiscard]] ENCODING_HOST_DEVICE Offset nearest_element(const Cursor& cursor) const {
    return static_cast<Offset>(cursor.row_start +
                               (cursor.column < length_ ? cursor.column : length_ - 1));
  }

 private:
  static constexpr int kCacheLine = kSlotsPerCacheLine * kLanes;

  static int64_t aligned_span(int64_t length, int64_t alignment) {
    // Rows start at multiples of gcd(length, alignment) past an aligned address.
    return round_up(length + alignment - std::gcd(length, alignment), alignment);
  }

  // Wraps around in the slots before the row's start.
  [[nodiscard]] ENCODING_HOST_DEVICE Index position_in_row(const Cursor& cursor) const {
    return cursor.column - (cursor.row_start & (alignment_ - 1));
  }

  int64_t rows_;
  int64_t channels_;
  Index length_;  // this and the rest in elements
  Index alignment_;
  Index row_span_;
  Index row_pitch_;
  Index whole_columns_;
  Divisor by_row_span_;
};

// Channels-last and (N, C): a unit is `width` slots side by side, through all rows.
template <int kLanes>
class InterleavedWalk {
 public:
  using Offset = int64_t;
  static constexpr int kChannelsPerThread = kLanes;
  static constexpr int kMaxUnitChannels = kSlotsPerCacheLine * kLanes;

  struct Cursor {
    int64_t offset;
    LaneSet lanes;
  };

  // `width` is a power of two, at most kSlotsPerCacheLine.
  InterleavedWalk(const Geometry& geometry, int width)
      : geometry_(geometry),
        units_(ceil_div(geometry.channels, int64_t{kLanes} * width)),
        log2_width_(std::countr_zero(static_cast<unsigned>(width))) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t units() const { return units_; }
  [[nodiscard]] int64_t slots() const { return geometry_.rows << log2_width_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int width() const { return 1 << log2_width_; }
  [[nodiscard]] bool aligned() const { return geometry_.channels % kLanes == 0; }

  [[nodiscard]] ENCODING_HOST_DEVICE Cursor at(int64_t unit, int64_t slot) const {
    const int64_t channel = ((unit << log2_width_) + (slot & (width() - 1))) * kLanes;
    return {(slot >> log2_width_) * geometry_.channels + channel,
            lanes_without<kLanes, int64_t>(0, channel + kLanes - geometry_.channels)};
  }

  [[nodiscard]] Cursor stride(int64_t slots) const { return at(0, slots); }

  ENCODING_HOST_DEVICE void advance(Cursor& cursor, const Cursor& stride) const {
    cursor.offset += stride.offset;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t offset(const Cursor& cursor) const {
    return cursor.offset;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE bool whole(const Cursor& cursor) const {
    return cursor.lanes.contains(kLanes - 1);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE LaneSet lanes(const Cursor& cursor) const {
    return cursor.lanes;
  }

 private:
  Geometry geometry_;
  int64_t units_;
  int log2_width_;
};

}  // namespace encoding_ops::kernels::syncbn
