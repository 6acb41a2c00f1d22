// Where a pixel lands, and whether it takes part.
#pragma once

#include "kernels/core/bilinear.h"
#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/tiles.cuh"
#include "kernels/interpolation/domain.h"

namespace encoding_ops::kernels::interpolation::gpu {

template <int kSide, typename Visit>
__device__ __forceinline__ void for_each_in_square(const Visit& visit) {
#pragma unroll
  for (int tap = 0; tap < kSide * kSide; ++tap) visit(tap / kSide, tap % kSide);
}

template <typename Visit>
__device__ __forceinline__ void for_each_corner(const Visit& visit) {
  for_each_in_square<2>(visit);
}

// To two units in the last place over the whole range, without the branches of exact division.
__device__ __forceinline__ float quotient(float dividend, float divisor) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(dividend), "f"(divisor));
  return result;
}
__device__ __forceinline__ double quotient(double dividend, double divisor) {
  return dividend / divisor;
}

// A pixel's flow. Loading it apart from its use lets other loads start in between.
template <typename Real>
struct Motion {
  Real along[2];
};

// A pixel that does not take part lands on the origin.
template <typename Real>
struct Landing {
  Motion<Real> motion;
  LinearTaps<Real> x;
  LinearTaps<Real> y;
  bool takes_part;

  [[nodiscard]] __device__ Point corner() const { return {y.cell, x.cell}; }
  [[nodiscard]] __device__ Real weight(int down, int across) const {
    return y.weight(down) * x.weight(across);
  }

  // Of the bilinear mix of some values at the corners, along x and then y.
  __device__ __forceinline__ void find_slopes(const Real (&at)[2][2], Real (&slopes)[2]) const {
    const Real across = y.weight(0) * (at[0][1] - at[0][0]) + y.weight(1) * (at[1][1] - at[1][0]);
    const Real down = x.weight(0) * (at[1][0] - at[0][0]) + x.weight(1) * (at[1][1] - at[0][1]);
    slopes[0] = takes_part ? across : 0;
    slopes[1] = takes_part ? down : 0;
  }
};

template <typename Real>
struct Flow {
  AnyMap<const Real> map;
  Domain<Real> domain;

  static Flow inside(const AnyMap<const Real>& map) {
    const Point frame = frame_of(map);
    return {map, Domain<Real>::inside(frame.y, frame.x)};
  }
  static Flow from(Real first, const AnyMap<const Real>& map) {
    const Point frame = frame_of(map);
    return {map, Domain<Real>::from(first, frame.y, frame.x)};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Point frame() const { return frame_of(map); }

  [[nodiscard]] __device__ __forceinline__ Motion<Real> load(int image, Point pixel) const {
    Motion<Real> motion{};
    load_pixel(map, image, pixel, motion.along);
    return motion;
  }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(Point pixel, Motion<Real> motion,
                                                              bool exists) const {
    const Real x = static_cast<Real>(pixel.x) + motion.along[0];
    const Real y = static_cast<Real>(pixel.y) + motion.along[1];
    const bool takes_part = exists & domain.contains(x, y);
    return {motion, LinearTaps<Real>::at(takes_part ? x : 0),
            LinearTaps<Real>::at(takes_part ? y : 0), takes_part};
  }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(int image, Point pixel,
                                                              bool exists) const {
    return land(pixel, load(image, pixel), exists);
  }
};

}  // namespace encoding_ops::kernels::interpolation::gpu
