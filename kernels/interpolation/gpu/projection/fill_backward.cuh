// The backward pass of hole filling (see segments.cuh). A hole's gradient is divided equally among
// its donors. As a gather, each donor sums the gaps on its four sides, in two kernels:
//
//   sum_ends_kernel      sums the holes at each end of each segment
//   gather_gaps_kernel   sums a gap from the holes in the donor's tile, then from those end sums
#pragma once

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/interpolation/gpu/projection/segments.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The two channels of a flow.
template <typename Real>
using Pair = ChannelPack<Real, 2>;

template <typename Real>
struct GapSegment {
  Pair<Real> end_sums[2];  // of the holes between each end and the donor nearest to it
  uint32_t donors;
};
template <typename Real>
using GapSegments = Segments<GapSegment<Real>>;

// In shared memory: the gradient that each hole of a tile passes to each of its donors.
template <typename Real>
struct HoleGradients {
  DonorMasks donors;
  Pair<Real> per_donor[kTileSide][kTileSide + 1];  // padded against bank conflicts

  // All threads call this together. `values` receives the undivided gradients of their own pixels.
  template <typename Support>
  __device__ __forceinline__ void load(const ProjectionThread& thread,
                                       const AnyMap<const Real>& gradient,
                                       const View<const Support, 4>& support,
                                       Real (&values)[kRowsPerThread][2]) {
    Support supports[kRowsPerThread];
    for_each_row(
        [&](int n) { supports[n] = thread.plane(support)[thread.offset(thread.pixel(n))]; });
    thread.load(gradient, values);
    bool is_donor[kRowsPerThread];
    for_each_row([&](int n) {
      is_donor[n] = thread.has_pixel(n) && !is_hole(supports[n]);
      if (is_donor[n]) return;
      const Real scale = 1 / decode_donor_count<Real>(supports[n]);
      per_donor[thread.in_tile(n).y][thread.in_tile(n).x] =
          thread.has_pixel(n) ? Pair<Real>{values[n][0] * scale, values[n][1] * scale}
                              : Pair<Real>{};
    });
    donors.build(thread, is_donor);
  }

  // Adds the holes on one side of `position`, up to the next donor. Returns whether there is one.
  __device__ __forceinline__ bool add_gap(Axis axis, int line, int position, Direction direction,
                                          Pair<Real>& sum) const {
    const int donor = nearest_bit(donors.masks[axis][line], position, direction);
#pragma unroll 4
    for (int i = min(position, donor) + 1; i < max(position, donor); ++i) {
      const Point at = point_on(axis, line, i);
      sum.add(1, per_donor[at.y][at.x]);
    }
    return is_in_tile(donor);
  }
};

// In the first four warps, each thread owns one end of one of the tile's 64 segments.
struct SegmentEnd {
  Axis axis = static_cast<Axis>(warp_index() / 2);
  Direction direction = static_cast<Direction>(warp_index() % 2);
  int line = lane_index();

  [[nodiscard]] __device__ static bool exists() { return warp_index() < 4; }
  [[nodiscard]] __device__ Direction opposite() const {
    return direction == kBefore ? kAfter : kBefore;
  }
};

template <typename Real, typename Support>
__global__ void __launch_bounds__(kProjectionThreads)
    sum_ends_kernel(const ProjectionTiles tiles, const AnyMap<const Real> gradient,
                    const View<const Support, 4> support, const GapSegments<Real> gaps) {
  __shared__ HoleGradients<Real> hole_grads;
  const ProjectionThread thread(tiles);
  Real gradients[kRowsPerThread][2] = {};
  hole_grads.load(thread, gradient, support, gradients);
  if (!SegmentEnd::exists()) return;
  const SegmentEnd end{};
  GapSegment<Real>* const segment = gaps.in_tile(thread, end.axis, end.line);
  if (segment == nullptr) return;
  Pair<Real> sum{};
  hole_grads.add_gap(end.axis, end.line, end.direction == kBefore ? -1 : kTileSide, end.opposite(),
                     sum);
  segment->end_sums[end.direction] = sum;
  if (end.direction == kBefore) segment->donors = hole_grads.donors.masks[end.axis][end.line];
}

// Sums the holes beyond one end of a segment, up to the next donor. A segment without a donor skips
// this, so each gap is walked at most twice and the total time stays linear.
template <typename Real>
__device__ __forceinline__ Pair<Real> sum_beyond(const ProjectionThread& thread,
                                                 const GapSegments<Real>& gaps,
                                                 const SegmentEnd& end) {
  constexpr int kLoadsInFlight = 4;
  const GapSegment<Real>* const segment = gaps.in_tile(thread, end.axis, end.line);
  Pair<Real> sum{};
  if (segment == nullptr) return sum;
  const int index = along(end.axis, thread.corner) / kTileSide;
  const int count = end.direction == kBefore ? index : gaps.per_line(end.axis) - 1 - index;
  const int step = end.direction == kBefore ? -1 : 1;
  bool in_gap = segment->donors != 0;
  for (int first = 1; in_gap && first <= count; first += kLoadsInFlight) {
    Pair<Real> end_sums[kLoadsInFlight];
    uint32_t donors[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const GapSegment<Real>& next = segment[step * min(first + i, count)];
      end_sums[i] = next.end_sums[end.opposite()];
      donors[i] = next.donors;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (in_gap && first + i <= count) sum.add(1, end_sums[i]);
      in_gap = in_gap && donors[i] == 0;
    }
  }
  return sum;
}

// result = a donor's own gradient plus that of the gaps beside it. It is not read at holes.
template <typename Real, typename Support>
__global__ void __launch_bounds__(kProjectionThreads)
    gather_gaps_kernel(const ProjectionTiles tiles, const AnyMap<const Real> gradient,
                       const View<const Support, 4> support, const GapSegments<Real> gaps,
                       const View<Real, 4> result) {
  __shared__ HoleGradients<Real> hole_grads;
  __shared__ Pair<Real> beyond[2][2][kTileSide];
  const ProjectionThread thread(tiles);
  if (SegmentEnd::exists()) {
    const SegmentEnd end{};
    beyond[end.axis][end.direction][end.line] = sum_beyond(thread, gaps, end);
  }
  Real gradients[kRowsPerThread][2] = {};
  hole_grads.load(thread, gradient, support, gradients);

  for_each_row([&](int n) {
    if (!thread.has_pixel(n)) return;
    const Point local = thread.in_tile(n);
    Pair<Real> sum{gradients[n][0], gradients[n][1]};
    if ((hole_grads.donors.masks[kRow][local.y] >> local.x & 1) != 0) {
      for_each_direction([&](Axis axis, Direction direction) {
        const int line = across(axis, local);
        const uint32_t holes = ~hole_grads.donors.masks[axis][line];
        // Skip the donors with no hole beside them, which are most. The tile's edge counts as a
        // hole, since a gap may start beyond it.
        const uint32_t beside_gap = direction == kBefore ? holes << 1 | 1 : holes >> 1 | 1U << 31;
        if ((beside_gap >> along(axis, local) & 1) != 0 &&
            !hole_grads.add_gap(axis, line, along(axis, local), direction, sum))
          sum.add(1, beyond[axis][direction][line]);
      });
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) thread.plane(result, c)[thread.offset(thread.pixel(n))] = sum.at[c];
  });
}

// Returns the gradient of the projection's output before it was filled.
template <typename Real, typename Support>
AnyMap<const Real> fill_backward(const CudaContext& context, const AnyMap<const Real>& gradient,
                                 const View<const Support, 4>& support) {
  const int64_t images = gradient.size(0);
  const Point frame = frame_of(gradient);
  const ProjectionTiles tiles(images, frame);
  const GapSegments<Real> gaps(context, images, frame);
  const auto result = scratch_map<Real>(context, images, 2, frame);
  launch(context, sum_ends_kernel<Real, Support>, tiles.shape(), tiles, gradient, support, gaps);
  launch(context, gather_gaps_kernel<Real, Support>, tiles.shape(), tiles, gradient, support, gaps,
         result);
  return result.as_const();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
