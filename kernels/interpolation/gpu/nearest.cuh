// The vote with the largest weight. Each candidate makes a *bid*, and a place keeps the highest,
// which does not depend on their order. Positive numbers are ordered like their bits.
#pragma once

#include "kernels/interpolation/gpu/fill.cuh"
#include "kernels/interpolation/gpu/voters.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

using Bid = unsigned long long;

// The earlier pixel wins a tie. No bid is zero, which would read as kNoWinner.
__device__ __forceinline__ Bid bid_of(uint32_t weight_bits, int pixel) {
  return Bid{weight_bits} << 32 | ~static_cast<uint32_t>(pixel);
}
__device__ __forceinline__ int32_t bidder(Bid bid) { return ~static_cast<int32_t>(bid); }

// Calls visit(weight, own place, contested place).
template <typename Real, typename Visit>
__device__ __forceinline__ void for_each_candidate(const PatchThread& thread,
                                                   const Electorate<Real>& voters,
                                                   const Visit& visit) {
  for_each_voter(thread, voters, [&](int n, const Voter<Real>& voter) {
    if (voter.landing.takes_part && voter.weight > 0)
      visit(voter.weight, thread.place(thread.pixel(n)), thread.place(voter.landing.corner()));
  });
}

// A double leaves no room for the pixel. So its high half is contested first, alone, and only those
// that have the highest bid with their low half.
template <typename Real>
__global__ void __launch_bounds__(kPatchThreads)
    high_half_kernel(const Patches patches, const Electorate<Real> voters,
                     const View<int32_t, 4> highest) {
  const PatchThread thread(patches);
  for_each_candidate(thread, voters, [&](Real weight, int, int target) {
    atomicMax(thread.plane(highest) + target, __double2hiint(weight));
  });
}

template <typename Real>
__global__ void __launch_bounds__(kPatchThreads)
    bid_kernel(const Patches patches, const Electorate<Real> voters, const View<int32_t, 4> highest,
               const View<Bid, 4> bids) {
  const PatchThread thread(patches);
  for_each_candidate(thread, voters, [&](Real weight, int own, int target) {
    Bid* const best = thread.plane(bids) + target;
    if constexpr (std::is_same_v<Real, float>) {
      atomicMax(best, bid_of(__float_as_uint(weight), own));
    } else if (__double2hiint(weight) == thread.plane(highest)[target]) {
      atomicMax(best, bid_of(__double2loint(weight), own));
    }
  });
}

template <typename Real>
__global__ void __launch_bounds__(kPatchThreads)
    winners_kernel(const Patches patches, const AnyMap<const Real> flow, const IntDivisor width,
                   const View<Bid, 4> bids, const AnyMap<Real> output,
                   const View<int32_t, 4> winners, const Donors donors) {
  const PatchThread thread(patches);
  int32_t own[kPatchRows];
  for_each_row([&](int n) { own[n] = bidder(thread.plane(bids)[thread.place(thread.pixel(n))]); });
  const auto winning_pixel = [&](int n) {
    const auto [y, x] = width.divide(max(own[n], 0));
    return Point{y, x};
  };
  Real values[kPatchRows][2] = {};
  thread.load(flow, winning_pixel, values);
  bool is_donor[kPatchRows];
  for_each_row([&](int n) {
    is_donor[n] = thread.has_pixel(n) && !is_hole(own[n]);
#pragma unroll
    for (Real& value : values[n]) value = is_donor[n] ? -value : 0;
    store_if(thread.has_pixel(n), thread.plane(winners) + thread.place(thread.pixel(n)), own[n]);
  });
  thread.store(output, values);
  if (donors) record_donors(thread, is_donor, donors);
}

template <typename Real>
__global__ void __launch_bounds__(kPatchThreads)
    nearest_backward_kernel(const Patches patches, const Flow<Real> flow,
                            const View<const int32_t, 4> winners,
                            const ProjectionGradients<Real> gradients) {
  const PatchThread thread(patches);
  Point targets[kPatchRows];
  int32_t rivals[kPatchRows];
  for_each_voter(thread, Electorate<Real>{flow}, [&](int n, const Voter<Real>& voter) {
    targets[n] = voter.landing.corner();
    const int32_t winner = thread.plane(winners)[thread.place(targets[n])];
    rivals[n] = voter.landing.takes_part ? winner : kNoWinner;
  });
  Real values[kPatchRows][2] = {};
  thread.load(gradients.of_output, [&](int n) { return targets[n]; }, values);
  for_each_row([&](int n) {
#pragma unroll
    for (Real& value : values[n])
      value = as_index(rivals[n]) == thread.place(thread.pixel(n)) ? -value : 0;
  });
  thread.store(gradients.of_flow, values);
}

template <typename Real>
void elect(const CudaContext& context, const Electorate<Real>& voters, const View<Real, 4>& output,
           const View<int32_t, 4>& winners, const Donors& donors) {
  const int64_t images = output.sizes[0];
  const Point frame = frame_of(output);
  const Patches patches(images, frame);
  const auto bids = scratch_map<Bid>(context, images, 1, frame);
  const int64_t pixels = images * bids.strides[0];
  zeroed(context, bids.data, pixels);
  if constexpr (std::is_same_v<Real, double>) {
    zeroed(context, winners.data, pixels);
    launch(context, high_half_kernel<Real>, patches.shape(), patches, voters, winners);
  }
  launch(context, bid_kernel<Real>, patches.shape(), patches, voters, winners, bids);
  launch(context, winners_kernel<Real>, patches.shape(), patches, voters.flow.map,
         IntDivisor(frame.x), bids, output, winners, donors);
}

template <typename Real>
void elect_backward(const CudaContext& context, const Electorate<Real>& voters,
                    const View<const Real, 4>& /*output*/, const View<const int32_t, 4>& winners,
                    const ProjectionGradients<Real>& gradients) {
  const Patches patches(winners.sizes[0], frame_of(winners));
  launch(context, nearest_backward_kernel<Real>, patches.shape(), patches, voters.flow, winners,
         gradients);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
