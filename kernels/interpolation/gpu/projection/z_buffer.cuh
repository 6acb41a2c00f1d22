// `min_depth_flow_projection`. Of the source pixels whose first corner is a target pixel, the one
// with the largest weight (inverse depth) wins, and the output is minus its flow.
//
// The depth test is one 64-bit atomicMax on a z-buffer of keys:
//
//   | 32 bits of the weight | ~(index of the source pixel) |
//
// Positive floats are ordered like their bits, and the complement makes the earlier pixel win a
// tie. Depth and winner thus change together, with no lock, and the order of the atomics does not
// matter. A second kernel resolves the keys into flows. In all kernels, a thread owns four pixels.
#pragma once

#include "kernels/interpolation/gpu/projection/fill.cuh"
#include "kernels/interpolation/gpu/projection/source_pixels.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

using DepthKey = unsigned long long;

// The z-buffer starts at zero, which no source's key is, and which source_of() reads as kNoWinner.
__device__ __forceinline__ DepthKey make_key(uint32_t weight_bits, int pixel) {
  return DepthKey{weight_bits} << 32 | ~static_cast<uint32_t>(pixel);
}
__device__ __forceinline__ int32_t source_of(DepthKey key) { return ~static_cast<int32_t>(key); }

// Calls visit(weight, source index, target index) for the sources that enter the depth test.
template <typename Real, typename Visit>
__device__ __forceinline__ void for_each_tested_source(const ProjectionThread& thread,
                                                       const SourceMaps<Real>& sources,
                                                       const Visit& visit) {
  for_each_source(thread, sources, [&](int n, const SourcePixel<Real>& source) {
    if (source.landing.is_active && source.weight > 0)
      visit(source.weight, thread.offset(thread.pixel(n)), thread.offset(source.landing.corner()));
  });
}

// A double leaves no room in a key for the pixel, so its depth test takes two passes. This one
// finds each target's largest high word. The next tests the low words of the sources that have it.
template <typename Real>
__global__ void __launch_bounds__(kProjectionThreads)
    high_word_kernel(const ProjectionTiles tiles, const SourceMaps<Real> sources,
                     const View<int32_t, 4> max_high_words) {
  const ProjectionThread thread(tiles);
  for_each_tested_source(thread, sources, [&](Real weight, int, int target) {
    atomicMax(thread.plane(max_high_words) + target, __double2hiint(weight));
  });
}

template <typename Real>
__global__ void __launch_bounds__(kProjectionThreads)
    depth_test_kernel(const ProjectionTiles tiles, const SourceMaps<Real> sources,
                      const View<int32_t, 4> max_high_words, const View<DepthKey, 4> z_buffer) {
  const ProjectionThread thread(tiles);
  for_each_tested_source(thread, sources, [&](Real weight, int source, int target) {
    DepthKey* const best = thread.plane(z_buffer) + target;
    if constexpr (std::is_same_v<Real, float>) {
      atomicMax(best, make_key(__float_as_uint(weight), source));
    } else if (__double2hiint(weight) == thread.plane(max_high_words)[target]) {
      atomicMax(best, make_key(__double2loint(weight), source));
    }
  });
}

template <typename Real>
__global__ void __launch_bounds__(kProjectionThreads)
    resolve_kernel(const ProjectionTiles tiles, const AnyMap<const Real> flow,
                   const IntDivisor width, const View<DepthKey, 4> z_buffer,
                   const AnyMap<Real> output, const View<int32_t, 4> winners,
                   const DonorSegments donors) {
  const ProjectionThread thread(tiles);
  int32_t winner[kRowsPerThread];
  for_each_row([&](int n) {
    winner[n] = source_of(thread.plane(z_buffer)[thread.offset(thread.pixel(n))]);
  });
  const auto winning_pixel = [&](int n) {
    const auto [y, x] = width.divide(max(winner[n], 0));
    return Point{y, x};
  };
  Real values[kRowsPerThread][2] = {};
  thread.load(flow, winning_pixel, values);
  bool is_donor[kRowsPerThread];
  for_each_row([&](int n) {
    is_donor[n] = thread.has_pixel(n) && !is_hole(winner[n]);
#pragma unroll
    for (Real& value : values[n]) value = is_donor[n] ? -value : 0;
    store_if(thread.has_pixel(n), thread.plane(winners) + thread.offset(thread.pixel(n)),
             winner[n]);
  });
  thread.store(output, values);
  if (donors) record_donors(thread, is_donor, donors);
}

// A gather: a source pixel gets minus its target's gradient if it won there, and zero otherwise.
template <typename Real>
__global__ void __launch_bounds__(kProjectionThreads)
    nearest_backward_kernel(const ProjectionTiles tiles, const FlowField<Real> flow,
                            const View<const int32_t, 4> winners,
                            const ProjectionGradients<Real> gradients) {
  const ProjectionThread thread(tiles);
  Point targets[kRowsPerThread];
  int32_t target_winners[kRowsPerThread];
  for_each_source(thread, SourceMaps<Real>{flow}, [&](int n, const SourcePixel<Real>& source) {
    targets[n] = source.landing.corner();
    const int32_t winner = thread.plane(winners)[thread.offset(targets[n])];
    target_winners[n] = source.landing.is_active ? winner : kNoWinner;
  });
  Real values[kRowsPerThread][2] = {};
  thread.load(gradients.of_output, [&](int n) { return targets[n]; }, values);
  for_each_row([&](int n) {
#pragma unroll
    for (Real& value : values[n])
      value = as_index(target_winners[n]) == thread.offset(thread.pixel(n)) ? -value : 0;
  });
  thread.store(gradients.of_flow, values);
}

template <typename Real>
void launch_projection(const CudaContext& context, const SourceMaps<Real>& sources,
                       const View<Real, 4>& output, const View<int32_t, 4>& winners,
                       const DonorSegments& donors) {
  const int64_t images = output.sizes[0];
  const Point frame = frame_of(output);
  const ProjectionTiles tiles(images, frame);
  const auto z_buffer = scratch_map<DepthKey>(context, images, 1, frame);
  const int64_t pixels = images * z_buffer.strides[0];
  zeroed(context, z_buffer.data, pixels);
  if constexpr (std::is_same_v<Real, double>) {
    // `winners` holds the high words until resolve_kernel overwrites it.
    zeroed(context, winners.data, pixels);
    launch(context, high_word_kernel<Real>, tiles.shape(), tiles, sources, winners);
  }
  launch(context, depth_test_kernel<Real>, tiles.shape(), tiles, sources, winners, z_buffer);
  launch(context, resolve_kernel<Real>, tiles.shape(), tiles, sources.flow.map, IntDivisor(frame.x),
         z_buffer, output, winners, donors);
}

template <typename Real>
void launch_projection_backward(const CudaContext& context, const SourceMaps<Real>& sources,
                                const View<const Real, 4>& /*output*/,
                                const View<const int32_t, 4>& winners,
                                const ProjectionGradients<Real>& gradients) {
  const ProjectionTiles tiles(winners.sizes[0], frame_of(winners));
  launch(context, nearest_backward_kernel<Real>, tiles.shape(), tiles, sources.flow, winners,
         gradients);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
