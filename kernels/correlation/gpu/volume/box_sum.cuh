// Box sums, which turn the plain volume into a result with a kernel, stride or padding. Their
// transpose turns that result's gradient into the volume's.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/block_sizes.h"

namespace encoding_ops::kernels::correlation {

// One axis of a convolution with a kernel of ones. As in a transposed convolution, the source may
// have `spacing - 1` zeros inserted between its elements.
struct BoxAxis {
  struct Taps {
    int64_t first;
    int64_t end;
  };

  int64_t stride;
  int64_t padding;
  int64_t dilation;
  int64_t span;  // from the first tap to the last
  int64_t spacing;
  int64_t length;  // of the source, with the inserted zeros
  Divisor by_dilation{dilation};
  Divisor by_spacing{spacing};

  static BoxAxis of(const Axis& axis) {
    return {axis.stride, axis.padding, axis.dilation, (axis.kernel - 1) * axis.dilation,
            1,           axis.size};
  }
  static BoxAxis transpose_of(const Axis& axis) {
    const int64_t span = (axis.kernel - 1) * axis.dilation;
    return {1,    span - axis.padding, axis.dilation,
            span, axis.stride,         (axis.outputs - 1) * axis.stride + 1};
  }

  [[nodiscard]] bool is_plain() const { return dilation == 1 && spacing == 1; }

  // The taps of a result that lie within the source. They are `dilation` apart.
  template <bool kPlain>
  [[nodiscard]] __device__ Taps taps_of(int64_t result) const {
    const int64_t start = result * stride - padding;
    const int64_t end = start + span < length ? start + span + 1 : length;
    if (start >= 0) return {start, end};
    return {kPlain ? 0 : start + (dilation - 1 - start) / by_dilation * dilation, end};
  }
  // The source element under a tap, or -1 for an inserted zero.
  [[nodiscard]] __device__ int64_t element_at(int64_t tap) const {
    const int64_t element = tap / by_spacing;
    return element * spacing == tap ? element : -1;
  }
  // The next tap that may lie on an element. It skips the inserted zeros, of which a huge stride
  // makes up to 2^29.
  [[nodiscard]] __device__ int64_t tap_after(int64_t tap) const {
    const int64_t gap = (tap / by_spacing + 1) * spacing - tap;
    return tap + (gap + dilation - 1) / by_dilation * dilation;
  }
};

inline constexpr int kMaxPlanes = 9;
inline constexpr int kTapsInFlight = 3;

// The byte offsets of a thread's planes. Unused ones repeat the last plane, so that the unrolled
// loops need no predicates.
struct PlaneOffsets {
  int64_t bytes[kMaxPlanes];

  template <typename T>
  PlaneOffsets(const View<T, 5>& volume, int planes) {
    for (int k = 0; k < kMaxPlanes; ++k) {
      bytes[k] = std::min(k, planes - 1) * volume.strides[2] * int{sizeof(T)};
    }
  }

  template <typename T>
  [[nodiscard]] __device__ __forceinline__ T& at(T* first, int plane) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return *reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + bytes[plane]);
  }
};

template <typename From, typename To>
struct BoxSumJob {
  BoxAxis y;
  BoxAxis x;
  View<const From, 5> source;
  View<To, 5> result;
  Compute<To> scale;
  int planes = static_cast<int>(ceil_div(result.sizes[2], ceil_div(result.sizes[2], kMaxPlanes)));
  TileGrid rows{result.sizes[1], ceil_div(result.sizes[2], planes)};
  PlaneOffsets source_planes{source, planes};
  PlaneOffsets result_planes{result, planes};
  int64_t width = result.sizes[4];
  int64_t area = result.sizes[3] * width;
  int64_t threads = result.sizes[0] * rows.per_image() * area;
  Divisor by_width{width};
  Divisor by_area{area};
};

// A thread owns one pixel in up to nine planes of adjacent horizontal displacements, which share
// all the index arithmetic. Adjacent threads take adjacent pixels. If the planes do not divide
// evenly, the last thread's planes overlap those of the one before, and both store the same values.
//
// kPlain means no dilation, no inserted zeros, and a source whose rows are contiguous.
template <typename From, typename To, bool kPlain>
__global__ void __launch_bounds__(kThreads, sizeof(From) == 8 ? 2 : 4)
    box_sum_kernel(const BoxSumJob<From, To> job) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  admit_next_kernel();
  if (thread >= job.threads) return;
  const int64_t row = thread / job.by_area;
  const int64_t y = (thread - row * job.area) / job.by_width;
  const int64_t x = thread - row * job.area - y * job.width;
  const auto [image, tile] = job.rows.place_of(row);
  const int first = min(tile.x * job.planes, static_cast<int>(job.result.sizes[2]) - job.planes);

  Compute<To> sums[kMaxPlanes] = {};
  const auto down = job.y.template taps_of<kPlain>(y);
  const auto across = job.x.template taps_of<kPlain>(x);
  const From* const planes = &job.source(image, tile.y, first, 0, 0);
  wait_for_previous_kernel();
  if constexpr (kPlain) {
    const int rows = static_cast<int>(max(down.end - down.first, int64_t{0}));
    const int columns = static_cast<int>(max(across.end - across.first, int64_t{0}));
    const From* line = planes + down.first * job.source.strides[3] + across.first;
#pragma unroll 1
    for (int i = 0; i < rows; ++i, line += job.source.strides[3]) {
#pragma unroll 1
      for (int j = 0; j < columns; j += kTapsInFlight) {
        From values[kMaxPlanes][kTapsInFlight];
#pragma unroll
        for (int k = 0; k < kMaxPlanes; ++k) {
          const From* const from = &job.source_planes.at(line + j, k);
#pragma unroll
          for (int tap = 0; tap < kTapsInFlight; ++tap) {
            values[k][tap] = tap == 0 ? *from : load_or_zero(j + tap < columns, from + tap);
          }
        }
#pragma unroll
        for (int n = 0; n < kMaxPlanes * kTapsInFlight; ++n) {
          sums[n / kTapsInFlight] += widen(values[n / kTapsInFlight][n % kTapsInFlight]);
        }
      }
    }
  } else {
#pragma unroll 1
    for (int64_t i = down.first; i < down.end; i = job.y.tap_after(i)) {
      const int64_t source_y = job.y.element_at(i);
#pragma unroll 1
      for (int64_t j = across.first; j < across.end && source_y >= 0; j = job.x.tap_after(j)) {
        const int64_t source_x = job.x.element_at(j);
        if (source_x < 0) continue;
        const From* const from =
            planes + offset_of(job.source.strides, 0, 0, 0, source_y, source_x);
#pragma unroll
        for (int k = 0; k < kMaxPlanes; ++k) sums[k] += widen(job.source_planes.at(from, k));
      }
    }
  }
  To* const to = &job.result(image, tile.y, first, y, x);
#pragma unroll
  for (int k = 0; k < kMaxPlanes; ++k)
    job.result_planes.at(to, k) = narrow<To>(sums[k] * job.scale);
}

template <typename From, typename To>
void box_sum(const CudaContext& context, const BoxSumJob<From, To>& job, bool starts_early) {
  const bool is_plain = job.y.is_plain() && job.x.is_plain() && job.source.strides[4] == 1;
  launch(context, is_plain ? box_sum_kernel<From, To, true> : box_sum_kernel<From, To, false>,
         LaunchShape{.blocks = ceil_div(job.threads, kThreads),
                     .threads = kThreads,
                     .starts_early = starts_early},
         job);
}

}  // namespace encoding_ops::kernels::correlation
