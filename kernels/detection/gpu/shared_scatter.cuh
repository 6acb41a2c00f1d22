// roi_pool's backward kernel for small NCHW maps, when the result need not be deterministic:
//
//   grad_map[image of roi, c, argmax[roi, c, bin]] += grad_output[roi, c, bin]
//
// A block owns one channel of one image, and keeps it in shared memory as float[pixels]. It goes
// through the rois 256 at a time and lists those of its image, also in shared memory. Each lane
// then takes one of their bins at a time and adds it atomically. The epilogue writes the channel
// to grad_map, which therefore needs no zeroing.
//
// A channel's bins are contiguous in NCHW, so the loads are coalesced as they are. The gather
// kernel would first have to transpose both grad_output and argmax, which costs more.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kSharedScatterThreads = 256;
inline constexpr int kMaxScatterPixels = 11 << 10;  // with the list of rois, under 48 KB

template <typename T>
struct SharedScatterJob {
  View<const float, 2> rois;
  View<const T, 4> grad_output;
  View<const int32_t, 4> argmax;
  View<T, 4> grad_map;
  unsigned bins = static_cast<unsigned>(argmax.sizes[2] * argmax.sizes[3]);
  unsigned pixels = static_cast<unsigned>(grad_map.sizes[2] * grad_map.sizes[3]);

  [[nodiscard]] bool is_supported() const {
    const auto has_dense_pixels = [](const auto& tensor) {
      return tensor.strides[3] == 1 && tensor.strides[2] == tensor.sizes[3];
    };
    return pixels <= kMaxScatterPixels && has_dense_pixels(grad_output) &&
           has_dense_pixels(argmax) && has_dense_pixels(grad_map);
  }

  // A few blocks must not be left with many bins each.
  [[nodiscard]] bool has_enough_blocks() const {
    constexpr int kBlocksToFillGpu = 128;
    constexpr int kFewBins = 1 << 14;
    const int64_t images = grad_map.sizes[0];
    return images * grad_map.sizes[1] >= kBlocksToFillGpu ||
           rois.sizes[0] * bins <= images * kFewBins;
  }
};

// Adds `value` to sums[pixel], unless `pixel` is out of range. Adjacent bins of a small roi often
// share their argmax, and their atomics would serialise. So a segmented reduction sums each run of
// lanes with the same pixel, and only the run's head adds. The whole warp calls this.
__device__ __forceinline__ void segmented_atomic_add(float* sums, unsigned pixels, unsigned pixel,
                                                     float value) {
  const bool is_head = __shfl_up_sync(kAllLanes, pixel, 1) != pixel || lane_index() == 0;
  const unsigned later_heads = (warp_ballot(is_head) >> 1 | 1U << 31) >> lane_index();
  const int lanes_to_end = __ffs(later_heads);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float later = __shfl_down_sync(kAllLanes, value, distance);
    if (distance < lanes_to_end) value += later;
  }
  if (!is_head || pixel >= pixels) return;
  const float before = atomicAdd(&sums[pixel], value);
  // A sum that dwarfs its terms would drift (drift.h).
  if (fabsf(before) > kPlainTerms * fabsf(value)) cancel_rounding(&sums[pixel], before, value);
}

template <typename T>
__global__ void __launch_bounds__(kSharedScatterThreads, resident_blocks(kSharedScatterThreads, 8))
    shared_scatter_kernel(const SharedScatterJob<T> job) {
  constexpr int kInFlight = 4;
  extern __shared__ float sums[];
  __shared__ int image_rois[kSharedScatterThreads];
  __shared__ unsigned roi_count;

  const auto channels = static_cast<unsigned>(job.grad_map.sizes[1]);
  const int image = blockIdx.x / channels;
  const int channel = blockIdx.x % channels;
  for (int pixel = threadIdx.x; pixel < job.pixels; pixel += kSharedScatterThreads) sums[pixel] = 0;

  for (int64_t first = 0; first < job.rois.sizes[0]; first += kSharedScatterThreads) {
    if (threadIdx.x == 0) roi_count = 0;
    __syncthreads();
    const int64_t candidate_roi = first + threadIdx.x;
    if (candidate_roi < job.rois.sizes[0] &&
        locate(job.rois(candidate_roi, 0), -1, image + 1).cell == image) {
      image_rois[atomicAdd(&roi_count, 1)] = static_cast<int>(candidate_roi);
    }
    __syncthreads();

    const unsigned items = roi_count * job.bins;
    for (unsigned start = warp_index() * kWarpSize * kInFlight; start < items;
         start += kInFlight * kSharedScatterThreads) {
      unsigned pixels[kInFlight];
      T values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned item = min(start + i * kWarpSize + lane_index(), items - 1);
        const int roi = image_rois[item / job.bins];
        pixels[i] = __ldg(&job.argmax(roi, channel, 0, 0) + item % job.bins);
        values[i] = (&job.grad_output(roi, channel, 0, 0))[item % job.bins];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned pixel = start + i * kWarpSize + lane_index() < items ? pixels[i] : ~0U;
        segmented_atomic_add(sums, job.pixels, pixel, widen(values[i]));
      }
    }
    __syncthreads();
  }

  T* const grad_channel = &job.grad_map(image, channel, 0, 0);
  for (int pixel = threadIdx.x; pixel < job.pixels; pixel += kSharedScatterThreads) {
    grad_channel[pixel] = narrow<T>(sums[pixel]);
  }
}

template <typename T>
void shared_scatter(const CudaContext& context, const SharedScatterJob<T>& job) {
  const LaunchShape shape{.blocks = job.grad_map.sizes[0] * job.grad_map.sizes[1],
                          .threads = kSharedScatterThreads,
                          .shared_bytes = job.pixels * sizeof(float)};
  launch(context, shared_scatter_kernel<T>, shape, job);
}

}  // namespace encoding_ops::kernels::detection
