// The forward pass of hole filling.
#pragma once

#include "kernels/interpolation/gpu/holes.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

struct DonorSegment {
  uint32_t donors;
  int beyond[2];  // by end: the position in the line of the nearest donor outside the segment
};
using Donors = Segments<DonorSegment>;

// The kernel that finds the holes ends with this.
__device__ __forceinline__ void record_donors(const PatchThread& thread,
                                              const bool (&is_donor)[kPatchRows],
                                              const Donors& donors) {
  __shared__ DonorBits bits;
  bits.collect(thread, is_donor);
  if (warp_index() > kColumn) return;
  const auto axis = static_cast<Axis>(warp_index());
  if (DonorSegment* const segment = donors.in_patch(thread, axis, lane_index()))
    segment->donors = bits.of_lines[axis][lane_index()];
}

// A warp takes one line in one direction.
static __global__ void __launch_bounds__(kPatchThreads)
    find_far_donors_kernel(const Donors donors, int64_t warps, const Divisor lines_per_image) {
  const int64_t warp = int64_t{blockIdx.x} * (kPatchThreads / kWarpSize) + warp_index();
  if (warp >= warps) return;
  const auto end = static_cast<End>(warp % 2);
  const Point frame = donors.frame();
  const int image = warp / 2 / lines_per_image;
  const auto number = static_cast<int>(warp / 2 - image * (frame.y + frame.x));
  const Axis axis = number < frame.y ? kRow : kColumn;
  DonorSegment* const line = donors.line(image, axis, axis == kRow ? number : number - frame.y);
  const int count = donors.per_line(axis);

  int carried = kNoDonor;
  for (int step = lane_index(); step - lane_index() < count; step += kWarpSize) {
    const int index = end == kBefore ? step : count - 1 - step;
    const uint32_t bits = step < count ? line[index].donors : 0;
    const int offered =
        index * kPatchSide + nearest_bit(bits, end == kBefore ? kPatchSide : -1, end);
    const unsigned offers = warp_ballot(bits != 0);
    const auto latest_before = [&](int lane) {
      const int giver = nearest_bit(offers, lane, kBefore);
      const int position = __shfl_sync(kAllLanes, offered, max(giver, 0));
      return giver < 0 ? carried : position;
    };
    const int nearest = latest_before(lane_index());
    if (step < count) line[index].beyond[end] = nearest;
    carried = latest_before(kWarpSize);
  }
}

// Only holes are written, and only donors read.
template <typename Real, typename Support>
__global__ void __launch_bounds__(kPatchThreads)
    fill_kernel(const Patches patches, const Donors donors, const View<Real, 4> flow,
                const View<Support, 4> support) {
  __shared__ DonorSegment segments[2][kPatchSide];
  const PatchThread thread(patches);
  if (warp_index() <= kColumn) {
    const auto axis = static_cast<Axis>(warp_index());
    if (const DonorSegment* const segment = donors.in_patch(thread, axis, lane_index()))
      segments[axis][lane_index()] = *segment;
  }
  __syncthreads();

  const Real* const image = thread.plane(flow);
  Real sums[kPatchRows][2] = {};
  int counts[kPatchRows] = {};
  for_each_row([&](int n) {
    const Point own = thread.in_patch(n);
    if (!thread.has_pixel(n) || (segments[kRow][own.y].donors >> own.x & 1) != 0) return;
    for_each_direction([&](Axis axis, End end) {
      const DonorSegment& segment = segments[axis][across(axis, own)];
      const int bit = nearest_bit(segment.donors, along(axis, own), end);
      const int position =
          is_in_patch(bit) ? along(axis, thread.corner) + bit : segment.beyond[end];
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
    thread.plane(support)[thread.place(at)] = filled_from<Support>(counts[n]);
  });
}

template <typename Real, typename Support>
void fill(const CudaContext& context, const Donors& donors, const View<Real, 4>& flow,
          const View<Support, 4>& support) {
  const Point frame = frame_of(flow);
  const int64_t warps = 2 * flow.sizes[0] * (frame.y + frame.x);
  launch(
      context, find_far_donors_kernel,
      LaunchShape{.blocks = ceil_div(warps, kPatchThreads / kWarpSize), .threads = kPatchThreads},
      donors, warps, Divisor(frame.y + frame.x));
  const Patches patches(flow.sizes[0], frame);
  launch(context, fill_kernel<Real, Support>, patches.shape(), patches, donors, flow, support);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
