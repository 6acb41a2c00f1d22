// roi_pool's backward for NCHW tensors, when the order of its sums is free. A block adds up one
// channel of one image in shared memory, so nothing has to be packed.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kScatterThreads = 256;
inline constexpr int kMostScatteredPixels = 11 << 10;  // with the list of rois, under 48 KB

template <typename T>
struct ScatterJob {
  View<const float, 2> rois;
  View<const T, 4> grad_output;
  View<const int32_t, 4> argmax;
  View<T, 4> grad_map;
  unsigned bins = static_cast<unsigned>(argmax.sizes[2] * argmax.sizes[3]);
  unsigned pixels = static_cast<unsigned>(grad_map.sizes[2] * grad_map.sizes[3]);

  [[nodiscard]] bool is_possible() const {
    const auto has_dense_planes = [](const auto& tensor) {
      return tensor.strides[3] == 1 && tensor.strides[2] == tensor.sizes[3];
    };
    return pixels <= kMostScatteredPixels && has_dense_planes(grad_output) &&
           has_dense_planes(argmax) && has_dense_planes(grad_map);
  }
};

// The neighbouring bins of a small roi share their maximum, and their additions would collide. So
// the first lane of each run takes the run's sum. The whole warp calls this.
__device__ __forceinline__ void add_runs(float* sums, unsigned pixels, unsigned pixel,
                                         float value) {
  const bool starts_run = __shfl_up_sync(kAllLanes, pixel, 1) != pixel || lane_index() == 0;
  const unsigned later_runs = (warp_ballot(starts_run) >> 1 | 1U << 31) >> lane_index();
  const int rest_of_run = __ffs(later_runs);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float later = __shfl_down_sync(kAllLanes, value, distance);
    if (distance < rest_of_run) value += later;
  }
  if (!starts_run || pixel >= pixels) return;
  const float before = atomicAdd(&sums[pixel], value);
  if (fabsf(before) > kPlainTerms * fabsf(value)) cancel_rounding(&sums[pixel], before, value);
}

template <typename T>
__global__ void __launch_bounds__(kScatterThreads, resident_blocks(kScatterThreads, 8))
    scatter_kernel(const ScatterJob<T> job) {
  constexpr int kInFlight = 4;
  extern __shared__ float sums[];
  __shared__ int found[kScatterThreads];
  __shared__ unsigned found_count;

  const auto channels = static_cast<unsigned>(job.grad_map.sizes[1]);
  const int image = blockIdx.x / channels;
  const int channel = blockIdx.x % channels;
  for (int pixel = threadIdx.x; pixel < job.pixels; pixel += kScatterThreads) sums[pixel] = 0;

  for (int64_t first = 0; first < job.rois.sizes[0]; first += kScatterThreads) {
    if (threadIdx.x == 0) found_count = 0;
    __syncthreads();
    const int64_t mine = first + threadIdx.x;
    if (mine < job.rois.sizes[0] && locate(job.rois(mine, 0), -1, image + 1).cell == image) {
      found[atomicAdd(&found_count, 1)] = static_cast<int>(mine);
    }
    __syncthreads();

    const unsigned items = found_count * job.bins;
    for (unsigned start = warp_index() * kWarpSize * kInFlight; start < items;
         start += kInFlight * kScatterThreads) {
      unsigned pixels[kInFlight];
      T values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned item = min(start + i * kWarpSize + lane_index(), items - 1);
        const int roi = found[item / job.bins];
        pixels[i] = __ldg(&job.argmax(roi, channel, 0, 0) + item % job.bins);
        values[i] = (&job.grad_output(roi, channel, 0, 0))[item % job.bins];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned pixel = start + i * kWarpSize + lane_index() < items ? pixels[i] : ~0U;
        add_runs(sums, job.pixels, pixel, widen(values[i]));
      }
    }
    __syncthreads();
  }

  T* const plane = &job.grad_map(image, channel, 0, 0);
  for (int pixel = threadIdx.x; pixel < job.pixels; pixel += kScatterThreads) {
    plane[pixel] = narrow<T>(sums[pixel]);
  }
}

template <typename T>
void scatter(const CudaContext& context, const ScatterJob<T>& job) {
  const LaunchShape shape{.blocks = job.grad_map.sizes[0] * job.grad_map.sizes[1],
                          .threads = kScatterThreads,
                          .shared_bytes = job.pixels * sizeof(float)};
  launch(context, scatter_kernel<T>, shape, job);
}

}  // namespace encoding_ops::kernels::detection
