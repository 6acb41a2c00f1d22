// The largest finite magnitude in each plane of a map with any strides, which sets the scale of the
// plane's fixed-point sums.
//
// A sub-warp owns a chunk of one plane's pixels, and ends with one atomic. Consecutive sub-warps
// take consecutive channels, so in NHWC narrow ones make a warp's loads coalesced.
#pragma once

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/pixel_order.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kMagnitudesPerLane = 32;

// In `chunks`, a row is a chunk and a column is a channel.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    max_magnitudes_kernel(const PixelOrder chunks, int log2_lanes, const IntDivisor width,
                          const View<const T, 4> map, MaxMagnitude<Compute<T>>* results) {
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
    for (const T value : values) {
      if (isfinite(widen(value))) largest = fmax(largest, fabs(widen(value)));
    }
  }
  for (unsigned bit = 1; bit < lanes; bit *= 2)
    largest = fmax(largest, __shfl_xor_sync(kAllLanes, largest, static_cast<int>(bit)));
  if (lane == 0) results[place.image * map.sizes[1] + channel].include(largest);
}

// `results` has an element for each plane, and starts at zero.
template <typename T>
void find_max_magnitudes(const CudaContext& context, const View<const T, 4>& map,
                         MaxMagnitude<Compute<T>>* results) {
  const int64_t coalescing = map.strides[1] == 1 ? kWarpSize / map.sizes[1] : kWarpSize;
  const int lanes =
      subwarp_size_within(std::min<int64_t>(coalescing, pixels_of(map) / 4), kWarpSize);
  const auto per_plane = static_cast<int>(ceil_div(pixels_of(map), kMagnitudesPerLane * lanes));
  const PixelOrder chunks(map.sizes[0], {per_plane, static_cast<int>(map.sizes[1])});
  launch(context, max_magnitudes_kernel<T>,
         LaunchShape{.blocks = ceil_div(chunks.count() * lanes, kThreads), .threads = kThreads},
         chunks, std::countr_zero(static_cast<unsigned>(lanes)), IntDivisor(map.sizes[3]), map,
         results);
}

}  // namespace encoding_ops::kernels::correlation
