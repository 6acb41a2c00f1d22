// Where a GPU thread's data is. A *slice* is the channels that are reduced together. An indexer
// numbers a slice's data as a sequence of 16-byte vectors, so that adjacent threads, which take
// consecutive vectors, make coalesced accesses. Host tests check that the vectors tile the tensor.
//
// A thread moves a cursor by a fixed stride, which takes only additions. Computing each offset from
// scratch would cost enough instructions to limit these kernels before memory does.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <type_traits>

#include "kernels/core/gpu/vectors.h"
#include "kernels/core/integer.h"
#include "kernels/syncbn/sweep.h"

namespace encoding_ops::kernels::syncbn {

inline constexpr int kVectorsPerCacheLine = 8;

// The elements of a vector that belong to the slice. There may be none.
struct ElementMask {
  uint32_t bits;

  [[nodiscard]] ENCODING_HOST_DEVICE bool contains(int element) const {
    return (bits & (1U << element)) != 0;
  }
};

// All kVecSize elements but the first `front` and the last `back`. Negative counts drop none.
template <int kVecSize, typename Count>
ENCODING_HOST_DEVICE ElementMask mask_without(Count front, Count back) {
  constexpr uint32_t kAll = (1U << kVecSize) - 1;
  const uint32_t bits =
      (kAll << clamp<Count>(front, 0, kVecSize)) & (kAll >> clamp<Count>(back, 0, kVecSize));
  return {bits};
}

// NCHW: a slice is one channel, and a *row* is that channel's part of one image. Vectors are
// aligned even when rows are not, so those at the ends of a row overlap the neighbouring channels:
//
//   vectors   |. . x x|x x x x|x x x x|x . . .|      x: in the row    .: masked out
//
// Index is uint32_t where fits() allows, which halves the index arithmetic, else uint64_t.
// It is unsigned so that a cursor may wrap around beyond the tensor and come back.
template <int kVecSize, typename Index>
class NchwIndexer {
  using Signed = std::make_signed_t<Index>;

 public:
  using Offset = Signed;
  static constexpr int kChannelsPerThread = 1;
  static constexpr int kMaxSliceChannels = 1;

  // Both in elements. A stride has the same form.
  struct Cursor {
    Index row_start;
    Index position;  // from the aligned address at or before row_start
  };

  static bool fits(const Geometry& geometry) {
    return geometry.elements() <= std::numeric_limits<Signed>::max() - 2 * kCacheLine;
  }

  explicit NchwIndexer(const Geometry& geometry)
      : rows_(geometry.rows),
        channels_(geometry.channels),
        length_(geometry.length),
        // Long rows are aligned to cache lines: that wastes a few vectors, and every warp then
        // accesses whole lines.
        alignment_(geometry.length >= int64_t{32} * kCacheLine ? kCacheLine : kVecSize),
        row_span_(aligned_span(geometry.length, alignment_)),
        row_pitch_(geometry.channels * geometry.length),
        full_vector_starts_(std::max<int64_t>(geometry.length - kVecSize + 1, 0)),
        by_row_span_(std::max<int64_t>(row_span_, 1)) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t num_slices() const { return channels_; }
  [[nodiscard]] int64_t num_vectors() const { return rows_ * (row_span_ / kVecSize); }
  // Vectors i and i + width() hold the same channels.
  [[nodiscard]] ENCODING_HOST_DEVICE int width() const { return 1; }
  // Whether every vector's offset is a multiple of kVecSize.
  [[nodiscard]] bool aligned() const { return true; }
  // A *column* has one total in each block. Here it is a channel, but see NhwcIndexer.
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t num_columns() const { return channels_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t channel_of(int64_t column) const { return column; }
  [[nodiscard]] int fold() const { return 1; }

  [[nodiscard]] ENCODING_HOST_DEVICE Cursor at(int64_t slice, int64_t vector) const {
    const auto row = static_cast<Index>(vector * kVecSize / by_row_span_);
    return {row * row_pitch_ + static_cast<Index>(slice) * length_,
            static_cast<Index>(vector) * kVecSize - row * row_span_};
  }

  // `distance` is in vectors. It is a multiple of width(), and may be negative.
  [[nodiscard]] Cursor stride(int64_t distance) const {
    if (distance >= 0) return at(0, distance);
    const Cursor ahead = at(0, -distance);
    return {-ahead.row_start - row_pitch_, row_span_ - ahead.position};
  }

  ENCODING_HOST_DEVICE void advance(Cursor& cursor, const Cursor& stride) const {
    cursor.row_start += stride.row_start;
    cursor.position += stride.position;
    if (cursor.position >= row_span_) {
      cursor.row_start += row_pitch_;
      cursor.position -= row_span_;
    }
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Offset offset(const Cursor& cursor) const {
    return static_cast<Offset>(cursor.row_start + position_in_row(cursor));
  }

  // Whether mask() has every element. This test is cheaper than making the mask.
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_full(const Cursor& cursor) const {
    return position_in_row(cursor) < full_vector_starts_;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE ElementMask mask(const Cursor& cursor) const {
    const auto position = static_cast<Signed>(position_in_row(cursor));
    return mask_without<kVecSize, Signed>(-position,
                                          position + kVecSize - static_cast<Signed>(length_));
  }

  // The offset of an element of the row that is in the vector or near it.
  [[nodiscard]] ENCODING_HOST_DEVICE Offset nearest_element(const Cursor& cursor) const {
    return static_cast<Offset>(cursor.row_start +
                               (cursor.position < length_ ? cursor.position : length_ - 1));
  }

 private:
  static constexpr int kCacheLine = kVectorsPerCacheLine * kVecSize;

  static int64_t aligned_span(int64_t length, int64_t alignment) {
    // Rows start at multiples of gcd(length, alignment) past an aligned address.
    return round_up(length + alignment - std::gcd(length, alignment), alignment);
  }

  // Wraps around to a huge value before the row's start, so is_full() needs one comparison.
  [[nodiscard]] ENCODING_HOST_DEVICE Index position_in_row(const Cursor& cursor) const {
    return cursor.position - (cursor.row_start & (alignment_ - 1));
  }

  int64_t rows_;
  int64_t channels_;
  Index length_;  // this and the rest in elements
  Index alignment_;
  Index row_span_;            // a row with its padding at both ends
  Index row_pitch_;           // from one image to the next
  Index full_vector_starts_;  // a vector is full if its position in the row is below this
  Divisor by_row_span_;
};

// Some consecutive rows of an NHWC tensor.
struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
};

// NHWC and (N, C): a slice is `width` adjacent vectors of every row, numbered row by row. A
// thread's stride is a whole number of rows, so it keeps the same columns throughout.
//
//              slice 0   slice 1
//   pixel 0   | 0 | 1 | | 0 | 1 | ...      width = 2
//   pixel 1   | 2 | 3 | | 2 | 3 | ...
//
// If the channels do not fill whole vectors or slices, `fold` rows are *folded* into one. Its
// columns repeat the channels, and each channel's total is merged from `fold` columns.
template <int kVecSize>
class NhwcIndexer {
 public:
  using Offset = int64_t;
  static constexpr int kChannelsPerThread = kVecSize;
  static constexpr int kMaxSliceChannels = kVectorsPerCacheLine * kVecSize;

  struct Cursor {
    int64_t offset;
    ElementMask mask;
  };

  // `width` is a power of two, at most kVectorsPerCacheLine. `fold` divides the number of rows.
  NhwcIndexer(int64_t channels, RowRange rows, int fold, int width)
      : channels_(channels),
        num_columns_(channels * fold),
        num_rows_(rows.count / fold),
        first_offset_(rows.first * channels),
        num_slices_(ceil_div(num_columns_, int64_t{kVecSize} * width)),
        log2_width_(std::countr_zero(static_cast<unsigned>(width))) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t num_slices() const { return num_slices_; }
  [[nodiscard]] int64_t num_vectors() const { return num_rows_ << log2_width_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int width() const { return 1 << log2_width_; }
  [[nodiscard]] bool aligned() const {
    return num_columns_ % kVecSize == 0 && first_offset_ % kVecSize == 0;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t num_columns() const { return num_columns_; }
  [[nodiscard]] int fold() const { return static_cast<int>(num_columns_ / channels_); }

  // The columns that pad the last slice get some channel too.
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t channel_of(int64_t column) const {
    // The loop is cheaper than a 64-bit division, since it takes few turns.
    while (column >= channels_) column -= channels_;
    return column;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Cursor at(int64_t slice, int64_t vector) const {
    const int64_t column = ((slice << log2_width_) + (vector & (width() - 1))) * kVecSize;
    return {first_offset_ + (vector >> log2_width_) * num_columns_ + column,
            mask_without<kVecSize, int64_t>(0, column + kVecSize - num_columns_)};
  }

  [[nodiscard]] Cursor stride(int64_t distance) const {
    return {(distance >> log2_width_) * num_columns_, {}};
  }

  ENCODING_HOST_DEVICE void advance(Cursor& cursor, const Cursor& stride) const {
    cursor.offset += stride.offset;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t offset(const Cursor& cursor) const {
    return cursor.offset;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_full(const Cursor& cursor) const {
    return cursor.mask.contains(kVecSize - 1);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE ElementMask mask(const Cursor& cursor) const {
    return cursor.mask;
  }

 private:
  int64_t channels_;
  int64_t num_columns_;
  int64_t num_rows_;  // folded
  int64_t first_offset_;
  int64_t num_slices_;
  int log2_width_;
};

}  // namespace encoding_ops::kernels::syncbn
