// From the volume to a result with a kernel, stride or padding, and back.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/core/memory_access.cuh"
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/frame.h"

namespace encoding_ops::kernels::correlation {

// A convolution with ones, over a source that has `spacing - 1` zeros between its elements.
struct BoxAxis {
  struct Taps {
    int64_t first;
    int64_t end;
  };

  int64_t stride;
  int64_t padding;
  int64_t dilation;
  int64_t reach;
  int64_t spacing;
  int64_t length;  // of the spaced source
  Divisor by_dilation{dilation};
  Divisor by_spacing{spacing};

  static BoxAxis of(const Axis& axis) {
    return {axis.stride, axis.padding, axis.dilation, (axis.kernel - 1) * axis.dilation, 1,
            axis.size};
  }
  static BoxAxis transpose_of(const Axis& axis) {
    const int64_t reach = (axis.kernel - 1) * axis.dilation;
    return {1, reach - axis.padding, axis.dilation, reach, axis.stride,
            (axis.outputs - 1) * axis.stride + 1};
  }

  // They are `dilation` apart.
  [[nodiscard]] __device__ Taps taps_of(int64_t result) const {
    const int64_t start = result * stride - padding;
    const int64_t skipped = start < 0 ? (dilation - 1 - start) / by_dilation : 0;
    return {start + skipped * dilation, start + reach < length ? start + reach + 1 : length};
  }
  // Negative between elements.
  [[nodiscard]] __device__ int64_t element_at(int64_t tap) const {
    if (spacing == 1) return tap;
    const int64_t element = tap / by_spacing;
    return element * spacing == tap ? element : -1;
  }
};

// A thread takes the same place in several planes, which share all the indexing.
inline constexpr int kMostPlanes = 9;
inline constexpr int kTapsInFlight = 3;

template <typename From, typename To>
struct BoxSumJob {
  BoxAxis y;
  BoxAxis x;
  View<const From, 5> source;
  View<To, 5> result;
  Compute<To> scale;
  int planes = static_cast<int>(ceil_div(result.sizes[2], ceil_div(result.sizes[2], kMostPlanes)));
  TileGrid rows{result.sizes[1], ceil_div(result.sizes[2], planes)};
  int64_t width = result.sizes[4];
  int64_t area = result.sizes[3] * width;
  int64_t threads = result.sizes[0] * rows.per_image() * area;
  Divisor by_width{width};
  Divisor by_area{area};
};

template <typename From, typename To>
__global__ void __launch_bounds__(kThreads, sizeof(From) == 8 ? 2 : 4) box_sum_kernel(const BoxSumJob<From, To> job) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  admit_next_kernel();
  if (thread >= job.threads) return;
  const int64_t row = thread / job.by_area;
  const int64_t y = (thread - row * job.area) / job.by_width;
  const int64_t x = thread - row * job.area - y * job.width;
  const auto [image, tile] = job.rows.place_of(row);
  const int first = tile.x * job.planes;
  const int planes = min(job.planes, static_cast<int>(job.result.sizes[2]) - first);

  Compute<To> sums[kMostPlanes] = {};
  const BoxAxis::Taps down = job.y.taps_of(y);
  const BoxAxis::Taps across = job.x.taps_of(x);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int64_t i = down.first; i < down.end; i += job.y.dilation) {
    const int64_t source_y = job.y.element_at(i);
    if (source_y < 0) continue;
    const From* const line = &job.source(image, tile.y, first, source_y, 0);
#pragma unroll 1
    for (int64_t j = across.first; j < across.end;) {
      From values[kTapsInFlight][kMostPlanes];
#pragma unroll
      for (int tap = 0; tap < kTapsInFlight; ++tap, j += job.x.dilation) {
        const int64_t source_x = job.x.element_at(j);
        const int count = j < across.end && source_x >= 0 ? planes : 0;
        const From* from = line + source_x * job.source.strides[4];
#pragma unroll
        for (int k = 0; k < kMostPlanes; ++k, from += job.source.strides[2]) {
          values[tap][k] = load_or_zero(k < count, from);
        }
      }
#pragma unroll
      for (int n = 0; n < kTapsInFlight * kMostPlanes; ++n) {
        sums[n % kMostPlanes] += widen(values[n / kMostPlanes][n % kMostPlanes]);
      }
    }
  }
  To* to = &job.result(image, tile.y, first, y, x);
#pragma unroll
  for (int k = 0; k < kMostPlanes; ++k, to += job.result.strides[2]) {
    if (k < planes) *to = narrow<To>(sums[k] * job.scale);
  }
}

template <typename From, typename To>
void box_sum(const CudaContext& context, const BoxSumJob<From, To>& job, bool starts_early) {
  launch(context, box_sum_kernel<From, To>,
         LaunchShape{.blocks = ceil_div(job.threads, kThreads), .threads = kThreads, .starts_early = starts_early}, job);
}

}  // namespace encoding_ops::kernels::correlation
