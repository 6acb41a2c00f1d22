// Ranges of pixels and bins, and the *footprint* of some bins: the bounding box of the pixels that
// they may touch.
#pragma once

#include <climits>

#include "kernels/core/bilinear.h"

namespace encoding_ops::kernels::detection {

// A scaled coordinate beyond this is invalid. Up to here, float32 still resolves a quarter pixel.
inline constexpr float kMaxCoordinate = 0x1p20F;

// A half-open range.
struct Span {
  int begin = 0;
  int end = 0;

  [[nodiscard]] ENCODING_HOST_DEVICE int size() const { return end > begin ? end - begin : 0; }
  [[nodiscard]] ENCODING_HOST_DEVICE bool contains(int index) const {
    return begin <= index && index < end;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE bool intersects(Span other) const {
    return begin < other.end && other.begin < end;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Span intersection(Span other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Span hull(Span other) const {
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }
};

// The cells of width `step`, numbered from 0 to count - 1, that positions from `low` to `high` fall
// into. A negative step runs backwards.
template <typename Real>
ENCODING_HOST_DEVICE Span cells_between(Real low, Real high, Real step, int count) {
  if (std::fabs(step) < Real{0x1p-20}) return {0, count};
  const Real first = (step > 0 ? low : high) / step;
  const Real last = (step > 0 ? high : low) / step;
  return {locate(first, 0, count).cell, locate(last, -1, count - 1).cell + 1};
}

// A *plane* is one level of one image, numbered image * level_count + level. The default footprint
// is empty, and is the identity of hull().
struct alignas(8) Footprint {
  Span planes{INT_MAX, 0};
  Span rows{INT_MAX, 0};
  Span columns{INT_MAX, 0};

  ENCODING_HOST_DEVICE static Footprint of(int plane, Span rows, Span columns) {
    if (rows.size() == 0 || columns.size() == 0) return {};
    return {{plane, plane + 1}, rows, columns};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool intersects(const Footprint& other) const {
    return planes.intersects(other.planes) && rows.intersects(other.rows) &&
           columns.intersects(other.columns);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Footprint hull(const Footprint& other) const {
    return {planes.hull(other.planes), rows.hull(other.rows), columns.hull(other.columns)};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t pixels() const {
    return int64_t{rows.size()} * columns.size();
  }
};

// The two pixels that a position reads along one axis. Both are in the map, and may be the same.
template <typename Real>
struct Taps {
  int pixel[2];
  Real weight[2];

  // weights[i] belongs to pixel first + i.
  template <int kCount>
  ENCODING_HOST_DEVICE void add_to(Real (&weights)[kCount], int first) const {
    ENCODING_UNROLL
    for (int i = 0; i < kCount; ++i) {
      weights[i] +=
          (pixel[0] == first + i ? weight[0] : 0) + (pixel[1] == first + i ? weight[1] : 0);
    }
  }
};

}  // namespace encoding_ops::kernels::detection
