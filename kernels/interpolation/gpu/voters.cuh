// A thread's pixels in a projection.
#pragma once

#include "kernels/interpolation/gpu/landing.cuh"
#include "kernels/interpolation/gpu/patches.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Real>
struct Electorate {
  Flow<Real> flow;
  AnyMap<const Real> weights;  // ones, if absent

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(Point pixel, Motion<Real> motion,
                                                              bool exists) const {
    return flow.land(pixel, motion, exists);
  }
};

template <typename Real>
struct Voter {
  Landing<Real> landing;
  Real weight;
};

// Calls visit(row of this thread, voter).
template <typename Real, typename Visit>
__device__ __forceinline__ void for_each_voter(const PatchThread& thread,
                                               const Electorate<Real>& voters, const Visit& visit) {
  Real flows[kPatchRows][2] = {};
  Real weights[kPatchRows][1];
  for_each_row([&](int n) { weights[n][0] = 1; });
  thread.load(voters.flow.map, flows);
  thread.load(voters.weights, weights);
  for_each_row([&](int n) {
    visit(n,
          Voter<Real>{voters.land(thread.pixel(n), {flows[n][0], flows[n][1]}, thread.has_pixel(n)),
                      weights[n][0]});
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
