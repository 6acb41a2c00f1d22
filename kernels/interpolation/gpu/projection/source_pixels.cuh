// Loads a thread's source pixels in a projection.
#pragma once

#include "kernels/interpolation/gpu/landing.cuh"
#include "kernels/interpolation/gpu/projection/tiles.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// To ordered_gather.cuh, this is a stencil whose one tap is the landing's first corner.
template <typename Real>
struct SourceMaps {
  static constexpr bool kClampsToFrame = false;

  FlowField<Real> flow;
  AnyMap<const Real> weights;  // ones, if absent

  [[nodiscard]] ENCODING_HOST_DEVICE static constexpr int side() { return 1; }
  [[nodiscard]] __device__ static constexpr int halo_before() { return 0; }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(Point pixel, Motion<Real> motion,
                                                              bool has_pixel) const {
    return flow.land(pixel, motion, has_pixel);
  }
};

template <typename Real>
struct SourcePixel {
  Landing<Real> landing;
  Real weight;
};

// Calls visit(row of this thread, source pixel). All loads are issued before the first visit.
template <typename Real, typename Visit>
__device__ __forceinline__ void for_each_source(const ProjectionThread& thread,
                                                const SourceMaps<Real>& sources,
                                                const Visit& visit) {
  Real flows[kRowsPerThread][2] = {};
  Real weights[kRowsPerThread][1];
  for_each_row([&](int n) { weights[n][0] = 1; });
  thread.load(sources.flow.map, flows);
  thread.load(sources.weights, weights);
  for_each_row([&](int n) {
    visit(n, SourcePixel<Real>{
                 sources.land(thread.pixel(n), {flows[n][0], flows[n][1]}, thread.has_pixel(n)),
                 weights[n][0]});
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
