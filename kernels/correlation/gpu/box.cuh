// Rectangles of pixels, and bounding boxes.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

// Bottom and right are exclusive.
struct alignas(16) Box {
  int top;
  int left;
  int bottom;
  int right;

  __device__ static Box at(Point corner, Point extent) {
    return {corner.y, corner.x, corner.y + extent.y, corner.x + extent.x};
  }
  __device__ static Box of(Point extent) { return at({0, 0}, extent); }
  // An empty box that is the identity of merged().
  __device__ static Box none() { return {1 << 30, 1 << 30, -(1 << 29), -(1 << 29)}; }

  [[nodiscard]] __device__ Point corner() const { return {top, left}; }
  [[nodiscard]] __device__ int height() const { return max(bottom - top, 0); }
  [[nodiscard]] __device__ int width() const { return max(right - left, 0); }
  // The box must lie within a frame, or this may overflow.
  [[nodiscard]] __device__ int area() const { return height() * width(); }
  [[nodiscard]] __device__ bool is_empty() const { return bottom <= top || right <= left; }

  [[nodiscard]] __device__ bool contains(Point point) const {
    return point.y >= top && point.y < bottom && point.x >= left && point.x < right;
  }
  [[nodiscard]] __device__ bool overlaps(const Box& other) const {
    return !clipped(other).is_empty();
  }
  [[nodiscard]] __device__ Box clipped(const Box& other) const {
    return {max(top, other.top), max(left, other.left), min(bottom, other.bottom),
            min(right, other.right)};
  }

  [[nodiscard]] __device__ Box merged(const Box& other) const {
    return {min(top, other.top), min(left, other.left), max(bottom, other.bottom),
            max(right, other.right)};
  }

  // The bounding box over the lanes that take part. The whole warp must call it.
  [[nodiscard]] __device__ Box merged_over_warp(bool takes_part) const {
    const Box own = takes_part ? *this : none();
    return {warp_min(own.top), warp_min(own.left), -warp_min(-own.bottom), -warp_min(-own.right)};
  }
};

// Turns a row-major index below 2^15 into a point, with a multiplication in place of a division.
class RowMajor {
 public:
  __device__ explicit RowMajor(int width)
      : width_(width), reciprocal_(0x80000000U / max(width, 1) + 1) {}

  [[nodiscard]] __device__ Point point(int number) const {
    const int row = __umulhi(2 * number, reciprocal_);
    return {row, number - row * width_};
  }

 private:
  int width_;
  unsigned reciprocal_;
};

}  // namespace encoding_ops::kernels::correlation
