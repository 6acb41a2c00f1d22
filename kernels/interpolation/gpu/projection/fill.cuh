// The forward pass of hole filling (see segments.cuh), in three steps:
//
//   record_donors        stores each segment's mask, as the epilogue of the projection
//   scan_donors_kernel   finds the nearest donor before and after each segment
//   fill_kernel          gives each hole the mean of its donors
#pragma once

#include "kernels/interpolation/gpu/projection/segments.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

struct DonorSegment {
  uint32_t donors;
  int beyond[2];  // by direction: the position of the nearest donor outside it, or kNoDonor
};
using DonorSegments = Segments<DonorSegment>;

// All threads call this together. Warp 0 stores the rows' masks, and warp 1 the columns'.
__device__ __forceinline__ void record_donors(const ProjectionThread& thread,
                                              const bool (&is_donor)[kRowsPerThread],
                                              const DonorSegments& donors) {
  __shared__ DonorMasks bits;
  bits.build(thread, is_donor);
  if (warp_index() > kColumn) return;
  const auto axis = static_cast<Axis>(warp_index());
  if (DonorSegment* const segment = donors.in_tile(thread, axis, lane_index()))
    segment->donors = bits.masks[axis][lane_index()];
}

// An exclusive scan for the last donor seen. A warp owns one line in one direction, and takes 32
// segments at a time, one in each lane.
static __global__ void __launch_bounds__(kProjectionThreads)
    scan_donors_kernel(const DonorSegments donors, int64_t warps, const Divisor lines_per_image) {
  const int64_t warp = int64_t{blockIdx.x} * (kProjectionThreads / kWarpSize) + warp_index();
  if (warp >= warps) return;
  const auto direction = static_cast<Direction>(warp % 2);
  const Point frame = donors.frame();
  const int image = warp / 2 / lines_per_image;
  const auto number = static_cast<int>(warp / 2 - image * (frame.y + frame.x));
  const Axis axis = number < frame.y ? kRow : kColumn;
  DonorSegment* const line = donors.line(image, axis, axis == kRow ? number : number - frame.y);
  const int count = donors.per_line(axis);

  int carry = kNoDonor;
  for (int step = lane_index(); step - lane_index() < count; step += kWarpSize) {
    const int index = direction == kBefore ? step : count - 1 - step;
    const uint32_t bits = step < count ? line[index].donors : 0;
    const int last_donor =
        index * kTileSide + nearest_bit(bits, direction == kBefore ? kTileSide : -1, direction);
    const unsigned has_donors = warp_ballot(bits != 0);
    const auto latest_before = [&](int lane) {
      const int source_lane = nearest_bit(has_donors, lane, kBefore);
      const int position = __shfl_sync(kAllLanes, last_donor, max(source_lane, 0));
      return source_lane < 0 ? carry : position;
    };
    const int nearest = latest_before(lane_index());
    if (step < count) line[index].beyond[direction] = nearest;
    carry = latest_before(kWarpSize);
  }
}

// A block loads its tile's 64 segments into shared memory, and a thread fills the holes among its
// four pixels. This is safe in place, because only holes are written and only donors are read.
template <typename Real, typename Support>
__global__ void __launch_bounds__(kProjectionThreads)
    fill_kernel(const ProjectionTiles tiles, const DonorSegments donors, const View<Real, 4> flow,
                const View<Support, 4> support) {
  __shared__ DonorSegment segments[2][kTileSide];
  const ProjectionThread thread(tiles);
  if (warp_index() <= kColumn) {
    const auto axis = static_cast<Axis>(warp_index());
    if (const DonorSegment* const segment = donors.in_tile(thread, axis, lane_index()))
      segments[axis][lane_index()] = *segment;
  }
  __syncthreads();

  const Real* const image = thread.plane(flow);
  Real sums[kRowsPerThread][2] = {};
  int counts[kRowsPerThread] = {};
  for_each_row([&](int n) {
    const Point local = thread.in_tile(n);
    if (!thread.has_pixel(n) || (segments[kRow][local.y].donors >> local.x & 1) != 0) return;
    for_each_direction([&](Axis axis, Direction direction) {
      const DonorSegment& segment = segments[axis][across(axis, local)];
      const int bit = nearest_bit(segment.donors, along(axis, local), direction);
      const int position =
          is_in_tile(bit) ? along(axis, thread.corner) + bit : segment.beyond[direction];
      const Point at = point_on(axis, across(axis, thread.pixel(n)), position);
      const Real* const donor = image + at.y * flow.strides[2] + at.x * flow.strides[3];
      counts[n] += position != kNoDonor;
#pragma unroll
      for (int c = 0; c < 2; ++c)
        sums[n][c] += load_or_zero(position != kNoDonor, donor + c * flow.strides[1]);
    });
  });
  for_each_row([&](int n) {
    if (counts[n] == 0) return;
    const Point at = thread.pixel(n);
#pragma unroll
    for (int c = 0; c < 2; ++c)
      flow(thread.image, c, at.y, at.x) = sums[n][c] / static_cast<Real>(counts[n]);
    thread.plane(support)[thread.offset(at)] = encode_donor_count<Support>(counts[n]);
  });
}

template <typename Real, typename Support>
void fill(const CudaContext& context, const DonorSegments& donors, const View<Real, 4>& flow,
          const View<Support, 4>& support) {
  const Point frame = frame_of(flow);
  const int64_t warps = 2 * flow.sizes[0] * (frame.y + frame.x);
  launch(context, scan_donors_kernel,
         LaunchShape{.blocks = ceil_div(warps, kProjectionThreads / kWarpSize),
                     .threads = kProjectionThreads},
         donors, warps, Divisor(frame.y + frame.x));
  const ProjectionTiles tiles(flow.sizes[0], frame);
  launch(context, fill_kernel<Real, Support>, tiles.shape(), tiles, donors, flow, support);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
