// Pixel coordinates, and a frame's division into tiles. A *frame* is an image's height and width.
#pragma once

#include <cstdint>

#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels {

struct Point {
  int y;
  int x;

  ENCODING_HOST_DEVICE friend Point operator+(Point a, Point b) { return {a.y + b.y, a.x + b.x}; }
  ENCODING_HOST_DEVICE friend Point operator-(Point a, Point b) { return {a.y - b.y, a.x - b.x}; }
};

ENCODING_HOST_DEVICE bool is_in_frame(Point at, Point frame) {
  // A negative index becomes a huge unsigned one, so one comparison tests both bounds.
  const auto is_below = [](unsigned index, unsigned size) { return index < size; };
  return is_below(at.y, frame.y) && is_below(at.x, frame.x);
}

ENCODING_HOST_DEVICE Point nearest_in_frame(Point at, Point frame) {
  return {clamp(at.y, 0, frame.y - 1), clamp(at.x, 0, frame.x - 1)};
}

template <typename T>
ENCODING_HOST_DEVICE Point frame_of(const View<T, 4>& map) {
  return {static_cast<int>(map.sizes[2]), static_cast<int>(map.sizes[3])};
}

template <typename T>
ENCODING_HOST_DEVICE int pixels_of(const View<T, 4>& map) {
  return static_cast<int>(map.sizes[2] * map.sizes[3]);
}

// Numbers the tiles of a batch, image by image and then row by row.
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

}  // namespace encoding_ops::kernels
