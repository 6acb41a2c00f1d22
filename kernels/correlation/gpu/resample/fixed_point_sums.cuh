// The sums of resample2d's input gradient in deterministic mode, and the pass that prepares them.
#pragma once

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/pixel_order.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

// Integer atomics are associative. Each plane has its own scale, set by the max magnitude of its
// output gradient.
template <typename Scalar>
struct FixedPointSums : View<FixedPointSum<Scalar>, 4> {
  using Real = Scalar;
  using Format = FixedPointSum<Real>::Format;

  MaxMagnitude<Real>* max_magnitudes;
  int log2_terms;

  [[nodiscard]] __device__ Format format(int64_t image, int channel) const {
    return {max_magnitudes[image * this->sizes[1] + channel].exponent(), log2_terms};
  }
  __device__ static void add(FixedPointSum<Real>* sum, Real term, Format format) {
    sum->add(term, format);
  }
};

inline constexpr int kMagnitudesPerLane = 32;

// Zeroes the sums, and finds the max magnitude in each plane of `map`, which has any strides.
//
// A sub-warp owns a chunk of one plane's pixels. In `chunks`, a row is a chunk and a column is a
// channel. So consecutive sub-warps take consecutive channels, and in NHWC narrow ones make a
// warp's accesses coalesced.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_sums_kernel(const PixelOrder chunks, int log2_lanes, const IntDivisor width,
                        const View<const T, 4> map, const FixedPointSums<Compute<T>> sums) {
  constexpr int kLoadsInFlight = 8;
  const unsigned lanes = 1U << log2_lanes;
  const unsigned lane = threadIdx.x & (lanes - 1);
  const PixelPlace place =
      chunks.place_of((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> log2_lanes);
  const auto [chunk, channel] = place.pixel;
  const unsigned begin = chunk * kMagnitudesPerLane * lanes;
  const unsigned end = min(begin + kMagnitudesPerLane * lanes, unsigned(pixels_of(map)));
  const T* const plane = &map(place.image, channel, 0, 0);

  Compute<T> largest = 0;
#pragma unroll 1
  for (unsigned first = begin + lane; first < end; first += kLoadsInFlight * lanes) {
    T values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto [y, x] = width.divide(min(first + i * lanes, end - 1));
      values[i] = plane[y * map.strides[2] + x * map.strides[3]];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * lanes < end) sums(place.image, channel, 0, first + i * lanes) = {};
    }
#pragma unroll
    for (const T value : values) {
      if (isfinite(widen(value))) largest = fmax(largest, fabs(widen(value)));
    }
  }
  for (unsigned bit = 1; bit < lanes; bit *= 2)
    largest = fmax(largest, __shfl_xor_sync(kAllLanes, largest, static_cast<int>(bit)));
  if (lane != 0 || !place.has_pixel) return;
  auto& result = sums.max_magnitudes[place.image * map.sizes[1] + channel];
  if (end - begin == static_cast<unsigned>(pixels_of(map))) {
    result = MaxMagnitude<Compute<T>>::of(largest);
  } else {
    result.include(largest);
  }
}

template <typename T>
void prepare_sums(const CudaContext& context, const View<const T, 4>& map,
                  const FixedPointSums<Compute<T>>& sums) {
  const int64_t coalescing = map.strides[1] == 1 ? kWarpSize / map.sizes[1] : kWarpSize;
  const int lanes =
      subwarp_size_within(std::min<int64_t>(coalescing, pixels_of(map) / 4), kWarpSize);
  const auto per_plane = static_cast<int>(ceil_div(pixels_of(map), kMagnitudesPerLane * lanes));
  if (per_plane > 1) zeroed(context, sums.max_magnitudes, map.sizes[0] * map.sizes[1]);
  const PixelOrder chunks(map.sizes[0], {per_plane, static_cast<int>(map.sizes[1])});
  launch(context, prepare_sums_kernel<T>,
         LaunchShape{.blocks = ceil_div(chunks.count() * lanes, kThreads), .threads = kThreads},
         chunks, std::countr_zero(static_cast<unsigned>(lanes)), IntDivisor(map.sizes[3]), map,
         sums);
}

}  // namespace encoding_ops::kernels::correlation
