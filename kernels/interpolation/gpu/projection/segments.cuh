// What both passes of hole filling share. Searching outwards from each hole costs O(H + W) a pixel
// at worst. These kernels take linear time however many holes there are, and use no atomics.
//
// A *line* is a row or a column. A *segment* is its 32 pixels in one tile, with a bitmask of the
// donors, which here are all pixels that are not holes. A *gap* is a run of holes in a line.
//
//   | . . D . . . | . . . . . . | . D D . . D |     three segments (shortened); D is a donor
//           <------ one gap ------>
//
// Within a segment, the nearest donor is a count of leading zeros. Across segments, both passes
// work on one small record for each segment instead of on the pixels.
#pragma once

#include "kernels/interpolation/gpu/projection/tiles.cuh"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation::gpu {

enum Axis : uint8_t { kRow, kColumn };
enum Direction : uint8_t { kBefore, kAfter };
inline constexpr int kNoDonor = -1;

// Calls visit(axis, direction) for left, right, above and below, in that order.
template <typename Visit>
__device__ __forceinline__ void for_each_direction(const Visit& visit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) visit(static_cast<Axis>(i / 2), static_cast<Direction>(i % 2));
}

ENCODING_HOST_DEVICE int along(Axis axis, Point at) { return axis == kRow ? at.x : at.y; }
ENCODING_HOST_DEVICE int across(Axis axis, Point at) { return axis == kRow ? at.y : at.x; }
ENCODING_HOST_DEVICE Point point_on(Axis axis, int line, int position) {
  return axis == kRow ? Point{line, position} : Point{position, line};
}

// The nearest set bit before or after `position`, which is in [-1, 32]. If there is none, the
// result is -1 before and 32 after.
__device__ __forceinline__ int nearest_bit(uint32_t bits, int position, Direction direction) {
  if (direction == kBefore)
    return kTileSide - 1 - __clz(static_cast<int>(bits & lowest_bits(position)));
  return __clz(static_cast<int>(__brev(bits & ~lowest_bits(position + 1))));
}

__device__ __forceinline__ bool is_in_tile(int position) {
  return static_cast<unsigned>(position) < kTileSide;
}

// One record for each segment of all images, in scratch memory. An image's rows come before its
// columns. A default-constructed one is absent.
template <typename Segment>
class Segments {
 public:
  Segments() = default;
  Segments(const CudaContext& context, int64_t images, Point frame) : frame_(frame) {
    data_ = context.scratch<Segment>(images * (per_image(kRow) + per_image(kColumn)));
  }

  ENCODING_HOST_DEVICE explicit operator bool() const { return data_ != nullptr; }
  [[nodiscard]] ENCODING_HOST_DEVICE Point frame() const { return frame_; }
  [[nodiscard]] ENCODING_HOST_DEVICE int per_line(Axis axis) const {
    return (along(axis, frame_) + kTileSide - 1) / kTileSide;
  }

  [[nodiscard]] __device__ __forceinline__ Segment* line(int image, Axis axis, int number) const {
    return data_ + image * (per_image(kRow) + per_image(kColumn)) +
           (axis == kRow ? 0 : per_image(kRow)) + int64_t{number} * per_line(axis);
  }

  // Null if that line of the tile is outside the frame.
  [[nodiscard]] __device__ __forceinline__ Segment* in_tile(const ProjectionThread& thread,
                                                            Axis axis, int line_in_tile) const {
    const int number = across(axis, thread.corner) + line_in_tile;
    if (number >= across(axis, frame_)) return nullptr;
    return line(thread.image, axis, number) + along(axis, thread.corner) / kTileSide;
  }

 private:
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t per_image(Axis axis) const {
    return int64_t{across(axis, frame_)} * per_line(axis);
  }

  Segment* data_ = nullptr;
  Point frame_{};
};

// The donor masks of a tile's rows and columns, in shared memory. Pixels outside the frame are not
// donors.
struct DonorMasks {
  uint32_t masks[2][kTileSide];  // by axis

  // All threads call this together, and may read the masks afterwards. Ballots give the rows'
  // masks, and a second round of ballots transposes them into the columns'.
  __device__ __forceinline__ void build(const ProjectionThread& thread,
                                        const bool (&is_donor)[kRowsPerThread]) {
    for_each_row([&](int n) {
      const uint32_t row = warp_ballot(is_donor[n]);
      if (lane_index() == 0) masks[kRow][thread.in_tile(n).y] = row;
    });
    __syncthreads();
    const uint32_t row = masks[kRow][lane_index()];
    for_each_row([&](int n) {
      const int x = thread.in_tile(n).y;
      const uint32_t column = warp_ballot((row >> x & 1) != 0);
      if (lane_index() == 0) masks[kColumn][x] = column;
    });
    __syncthreads();
  }
};

}  // namespace encoding_ops::kernels::interpolation::gpu
