// The backward pass of hole filling.
#pragma once

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/interpolation/gpu/holes.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Real>
using Vector = ChannelPack<Real, 2>;

template <typename Real>
struct GapSegment {
  Vector<Real> ends[2];  // the shares of the holes between each end and the donor nearest to it
  uint32_t donors;
};
template <typename Real>
using Gaps = Segments<GapSegment<Real>>;

// In shared memory: what each hole of a patch gives to each of its donors.
template <typename Real>
struct Shares {
  DonorBits donors;
  Vector<Real> of_holes[kPatchSide][kPatchSide + 1];  // padded against bank conflicts

  // All threads call this together, and get the gradients of their own pixels.
  template <typename Support>
  __device__ __forceinline__ void load(const PatchThread& thread,
                                       const AnyMap<const Real>& gradient,
                                       const View<const Support, 4>& support,
                                       Real (&own)[kPatchRows][2]) {
    Support supports[kPatchRows];
    for_each_row(
        [&](int n) { supports[n] = thread.plane(support)[thread.place(thread.pixel(n))]; });
    thread.load(gradient, own);
    bool is_donor[kPatchRows];
    for_each_row([&](int n) {
      is_donor[n] = thread.has_pixel(n) && !is_hole(supports[n]);
      if (is_donor[n]) return;
      const Real share = 1 / donors_of<Real>(supports[n]);
      of_holes[thread.in_patch(n).y][thread.in_patch(n).x] =
          thread.has_pixel(n) ? Vector<Real>{own[n][0] * share, own[n][1] * share} : Vector<Real>{};
    });
    donors.collect(thread, is_donor);
  }

  // Adds the holes on one side of `position`, up to the next donor. Returns whether there is one.
  __device__ __forceinline__ bool add_gap(Axis axis, int line, int position, End end,
                                          Vector<Real>& sum) const {
    const int donor = nearest_bit(donors.of_lines[axis][line], position, end);
#pragma unroll 4
    for (int i = min(position, donor) + 1; i < max(position, donor); ++i) {
      const Point at = point_on(axis, line, i);
      sum.add(1, of_holes[at.y][at.x]);
    }
    return is_in_patch(donor);
  }
};

// The first four warps have a thread for each end of each of a patch's segments.
struct SegmentEnd {
  Axis axis = static_cast<Axis>(warp_index() / 2);
  End end = static_cast<End>(warp_index() % 2);
  int line = lane_index();

  [[nodiscard]] __device__ static bool exists() { return warp_index() < 4; }
  [[nodiscard]] __device__ End opposite() const { return end == kBefore ? kAfter : kBefore; }
};

template <typename Real, typename Support>
__global__ void __launch_bounds__(kPatchThreads)
    sum_ends_kernel(const Patches patches, const AnyMap<const Real> gradient,
                    const View<const Support, 4> support, const Gaps<Real> gaps) {
  __shared__ Shares<Real> shares;
  const PatchThread thread(patches);
  Real gradients[kPatchRows][2] = {};
  shares.load(thread, gradient, support, gradients);
  if (!SegmentEnd::exists()) return;
  const SegmentEnd own{};
  GapSegment<Real>* const segment = gaps.in_patch(thread, own.axis, own.line);
  if (segment == nullptr) return;
  Vector<Real> sum{};
  shares.add_gap(own.axis, own.line, own.end == kBefore ? -1 : kPatchSide, own.opposite(), sum);
  segment->ends[own.end] = sum;
  if (own.end == kBefore) segment->donors = shares.donors.of_lines[own.axis][own.line];
}

// The shares of the holes from one end of a segment to the next donor. Only the two segments at a
// gap's ends go along it.
template <typename Real>
__device__ __forceinline__ Vector<Real> sum_beyond(const PatchThread& thread,
                                                   const Gaps<Real>& gaps, const SegmentEnd& own) {
  constexpr int kAhead = 4;  // loads in flight
  const GapSegment<Real>* const segment = gaps.in_patch(thread, own.axis, own.line);
  Vector<Real> sum{};
  if (segment == nullptr) return sum;
  const int index = along(own.axis, thread.corner) / kPatchSide;
  const int count = own.end == kBefore ? index : gaps.per_line(own.axis) - 1 - index;
  const int step = own.end == kBefore ? -1 : 1;
  bool goes_on = segment->donors != 0;
  for (int first = 1; goes_on && first <= count; first += kAhead) {
    Vector<Real> shares[kAhead];
    uint32_t donors[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const GapSegment<Real>& next = segment[step * min(first + i, count)];
      shares[i] = next.ends[own.opposite()];
      donors[i] = next.donors;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (goes_on && first + i <= count) sum.add(1, shares[i]);
      goes_on = goes_on && donors[i] == 0;
    }
  }
  return sum;
}

// What it leaves in the holes has no use.
template <typename Real, typename Support>
__global__ void __launch_bounds__(kPatchThreads)
    give_to_donors_kernel(const Patches patches, const AnyMap<const Real> gradient,
                          const View<const Support, 4> support, const Gaps<Real> gaps,
                          const View<Real, 4> result) {
  __shared__ Shares<Real> shares;
  __shared__ Vector<Real> beyond[2][2][kPatchSide];
  const PatchThread thread(patches);
  if (SegmentEnd::exists()) {
    const SegmentEnd own{};
    beyond[own.axis][own.end][own.line] = sum_beyond(thread, gaps, own);
  }
  Real gradients[kPatchRows][2] = {};
  shares.load(thread, gradient, support, gradients);

  for_each_row([&](int n) {
    if (!thread.has_pixel(n)) return;
    const Point own = thread.in_patch(n);
    Vector<Real> sum{gradients[n][0], gradients[n][1]};
    if ((shares.donors.of_lines[kRow][own.y] >> own.x & 1) != 0) {
      for_each_direction([&](Axis axis, End end) {
        const int line = across(axis, own);
        const uint32_t holes = ~shares.donors.of_lines[axis][line];
        // Most donors have no gap beside them, and the patch's edges count as one.
        const uint32_t beside_gap = end == kBefore ? holes << 1 | 1 : holes >> 1 | 1U << 31;
        if ((beside_gap >> along(axis, own) & 1) != 0 &&
            !shares.add_gap(axis, line, along(axis, own), end, sum))
          sum.add(1, beyond[axis][end][line]);
      });
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) thread.plane(result, c)[thread.place(thread.pixel(n))] = sum.at[c];
  });
}

// The gradient of the result before it was filled.
template <typename Real, typename Support>
AnyMap<const Real> fill_backward(const CudaContext& context, const AnyMap<const Real>& gradient,
                                 const View<const Support, 4>& support) {
  const int64_t images = gradient.size(0);
  const Point frame = frame_of(gradient);
  const Patches patches(images, frame);
  const Gaps<Real> gaps(context, images, frame);
  const auto result = scratch_map<Real>(context, images, 2, frame);
  launch(context, sum_ends_kernel<Real, Support>, patches.shape(), patches, gradient, support,
         gaps);
  launch(context, give_to_donors_kernel<Real, Support>, patches.shape(), patches, gradient, support,
         gaps, result);
  return result.as_const();
}

}  // namespace encoding_ops::kernels::interpolation::gpu
