// Where a pixel *lands*: its own position plus its flow. The four pixels around that position are
// its *corners*, of which the top left one is the first.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/tiles.cuh"
#include "kernels/interpolation/domain.h"

namespace encoding_ops::kernels::interpolation::gpu {

template <int kSide, typename Visit>
__device__ __forceinline__ void for_each_in_panel(const Visit& visit) {
#pragma unroll
  for (int tap = 0; tap < kSide * kSide; ++tap) visit(tap / kSide, tap % kSide);
}

template <typename Visit>
__device__ __forceinline__ void for_each_corner(const Visit& visit) {
  for_each_in_panel<2>(visit);
}

// Accurate to 2 ulp over the whole range, and without the branches of IEEE division.
__device__ __forceinline__ float fast_divide(float dividend, float divisor) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(dividend), "f"(divisor));
  return result;
}
__device__ __forceinline__ double fast_divide(double dividend, double divisor) {
  return dividend / divisor;
}

// A pixel's flow. It is loaded apart from land(), so that a kernel can issue other loads before it
// waits for this one.
template <typename Real>
struct Motion {
  Real uv[2];
};

// An inactive pixel lands on (0, 0), so that its addresses are safe to use.
template <typename Real>
struct Landing {
  Motion<Real> motion;
  LinearTaps<Real> x;
  LinearTaps<Real> y;
  bool is_active;

  [[nodiscard]] __device__ Point corner() const { return {y.cell, x.cell}; }
  [[nodiscard]] __device__ Real weight(int down, int across) const {
    return y.weight(down) * x.weight(across);
  }

  // The derivatives by x and by y of the bilinear interpolation of the corner values `at`.
  __device__ __forceinline__ void compute_flow_gradient(const Real (&at)[2][2],
                                                        Real (&grad_flow)[2]) const {
    const Real across = y.weight(0) * (at[0][1] - at[0][0]) + y.weight(1) * (at[1][1] - at[1][0]);
    const Real down = x.weight(0) * (at[1][0] - at[0][0]) + x.weight(1) * (at[1][1] - at[0][1]);
    grad_flow[0] = is_active ? across : 0;
    grad_flow[1] = is_active ? down : 0;
  }
};

// The first tap of a stencil's window (stencils.cuh).
template <typename Stencil, typename Real>
__device__ __forceinline__ Point window_origin(const Stencil& stencil,
                                               const Landing<Real>& landing) {
  return landing.corner() - Point{stencil.halo_before(), stencil.halo_before()};
}

// A flow map, and the domain in which a pixel must land to be active.
template <typename Real>
struct FlowField {
  AnyMap<const Real> map;
  Domain<Real> domain;

  static FlowField inside(const AnyMap<const Real>& map) {
    const Point frame = frame_of(map);
    return {map, Domain<Real>::inside(frame.y, frame.x)};
  }
  static FlowField starting_at(Real first, const AnyMap<const Real>& map) {
    const Point frame = frame_of(map);
    return {map, Domain<Real>::starting_at(first, frame.y, frame.x)};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Point frame() const { return frame_of(map); }

  [[nodiscard]] __device__ __forceinline__ Motion<Real> load(int image, Point pixel) const {
    Motion<Real> motion{};
    load_pixel(map, image, pixel, motion.uv);
    return motion;
  }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(Point pixel, Motion<Real> motion,
                                                              bool has_pixel) const {
    const Real x = static_cast<Real>(pixel.x) + motion.uv[0];
    const Real y = static_cast<Real>(pixel.y) + motion.uv[1];
    const bool is_active = has_pixel & domain.contains(x, y);
    return {motion, LinearTaps<Real>::at(is_active ? x : 0),
            LinearTaps<Real>::at(is_active ? y : 0), is_active};
  }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(int image, Point pixel,
                                                              bool has_pixel) const {
    return land(pixel, load(image, pixel), has_pixel);
  }
};

}  // namespace encoding_ops::kernels::interpolation::gpu
