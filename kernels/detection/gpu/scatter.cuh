// The backward kernel of all poolers for few channels, written as a scatter:
//
//   grad_map[c, pixel] += weight(bin, pixel) * grad_output[bin, c]
//
// A thread owns one channel of a run of up to 8 bins down one column of a roi. Adjacent lanes take
// adjacent channels, and then adjacent columns, so all lanes work however few channels there are.
// Both tensors are used in place. There is no shared memory.
//
// Floating-point atomics would make the result depend on the order of the threads. So the terms are
// added in 64-bit fixed point (fixed_point_map.cuh), which takes these launches:
//
//   1. scatter_kernel         Find the exponent of each segment of the map.
//   2. clear_segments_kernel  Zero the segments that have one. A small map is zeroed beforehand.
//   3. scatter_kernel         Compute the same terms again, and add them.
//   4. round_sums_kernel      Write grad_map, so that a 16-bit gradient is rounded once.
//
// A Terms functor (term_functors.cuh) supplies the arithmetic. It has `pooler`, max_parts() and
// for_each(BinRun, gradient_of, plane_of). gradient_of(row) loads a bin's gradient, and
// plane_of(image, level) returns the TermSink that takes the terms.
#pragma once

#include "kernels/detection/gpu/fixed_point_map.cuh"
#include "kernels/detection/gpu/plan.h"
#include "kernels/detection/gpu/term_functors.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kScatterThreads = 128;

enum class ScatterPass : uint8_t { kFindExponents, kAdd };

// Where a thread's terms go, in either pass.
template <typename Real>
struct TermSink {
  FixedPointPlane<Real> plane;
  ScatterPass pass;

  __device__ __forceinline__ void add(int pixel, Real term) const {
    if (pass == ScatterPass::kAdd) {
      plane.add(pixel, term, plane.exponent(pixel));
    } else {
      plane.include(pixel, term);
    }
  }

  // Adds `value` times each weight, in the row that starts at pixel `origin`. The pixels lie in at
  // most two segments.
  __device__ __forceinline__ void add_row(int origin, const RowWeights<Real>& row,
                                          Real value) const {
    const unsigned first = origin + row.pixels.begin;
    const unsigned last = origin + row.pixels.end - 1;
    const unsigned in_first_segment = kSegmentPixels - first % kSegmentPixels;
    if (pass == ScatterPass::kAdd) {
      const int exponents[] = {plane.exponent(first), plane.exponent(last)};
#pragma unroll
      for (int i = 0; i < row.kCount; ++i) {
        if (row.weights[i] == 0) continue;
        plane.add(first + i, row.weights[i] * value,
                  i < in_first_segment ? exponents[0] : exponents[1]);
      }
    } else {
      Real weight = 0;
#pragma unroll
      for (const Real each : row.weights) weight = fmax(weight, fabs(each));
      // If the largest term overflows, the others still need room.
      const Real bound = isfinite(value) ? fmin(weight * fabs(value), kLargest) : value;
      plane.include(first, bound);
      if (last - first >= in_first_segment) plane.include(last, bound);
    }
  }

  static constexpr Real kLargest = std::numeric_limits<Real>::max();
};

template <typename T>
struct ScatterJob {
  View<const T, 4> grad_output;
  int64_t runs;  // of one channel
  int run_rows;
  Divisor channels;
  IntDivisor columns;
  IntDivisor bands;  // the runs down one column
  IntDivisor parts;
  IntDivisor copies{1};
  FixedPointMap<Compute<T>> maps[kMaxLevels];
};

template <typename T, typename Terms>
__global__ void __launch_bounds__(kScatterThreads)
    scatter_kernel(const Terms terms, const ScatterJob<T> job, const ScatterPass pass) {
  // A small roi needs only its first part, so parts go to different blocks, which exit as one.
  const auto [block, part] = job.parts.divide(blockIdx.x);
  const int64_t thread = int64_t{block} * kScatterThreads + threadIdx.x;
  const int64_t run_index = thread / job.channels;
  if (run_index >= job.runs) return;
  const auto [band_index, column] = job.columns.divide(static_cast<uint32_t>(run_index));
  const auto [roi, band] = job.bands.divide(band_index);
  const BinRun run{.roi = roi,
                   .channel = static_cast<int>(thread - run_index * job.grad_output.sizes[1]),
                   .rows = {band * job.run_rows, min((band + 1) * job.run_rows, terms.pooler.rows)},
                   .column = column,
                   .part = part,
                   .parts = job.parts.divisor()};

  const T* const gradients = &job.grad_output(run.roi, run.channel, 0, run.column);
  const auto gradient_of = [&](int row) {
    return widen(gradients[row * job.grad_output.strides[2]]);
  };
  terms.for_each(run, gradient_of, [&](int image, int level) {
    const FixedPointMap<Compute<T>>& map = job.maps[level];
    auto plane = map.plane(image).advanced(run.channel);
    plane.sums += job.copies.divide(block).remainder * map.copy_stride;
    return TermSink<Compute<T>>{plane, pass};
  });
}

// Gives each level its scratch memory, with zeroed exponents. Returns whether the sums are zeroed
// too, which for small maps is cheaper than another launch.
template <typename T>
bool allocate_sums(const CudaContext& context, const Pyramid<T>& grad_maps, ScatterJob<T>& job) {
  using Sum = FixedPointSum<Compute<T>>;
  // A bin adds to a pixel at most twice along each axis.
  const int64_t* const sizes = job.grad_output.sizes;
  const int log2_terms = std::bit_width(static_cast<uint64_t>(4 * sizes[0] * sizes[2] * sizes[3]));

  int64_t sum_count = 0;
  int64_t exponent_count = 0;
  for (int level = 0; level < grad_maps.count; ++level) {
    const auto [images, channels, height, width] = grad_maps.levels[level].sizes;
    job.maps[level] = {{nullptr, nullptr, static_cast<unsigned>(channels), log2_terms},
                       static_cast<unsigned>(height * width)};
    sum_count += images * job.maps[level].sums_per_image();
    exponent_count += images * job.maps[level].exponents_per_image();
  }
  const int copies =
      copies_of_sums(sum_count, sizeof(Sum), sizes[0] * sizes[1] * sizes[2] * sizes[3]);
  job.copies = IntDivisor(copies);
  const int64_t total = copies * sum_count + ceil_div(exponent_count * sizeof(int), sizeof(Sum));
  Sum* sums = context.scratch<Sum>(total);
  auto* exponents = reinterpret_cast<int*>(sums + copies * sum_count);
  const bool zeroes_sums = sum_count * int64_t{sizeof(Sum)} <= kMaxZeroedBytes;
  if (zeroes_sums) {
    zeroed(context, sums, total);
  } else {
    zeroed(context, exponents, exponent_count);
  }
  for (int level = 0; level < grad_maps.count; ++level) {
    auto& map = job.maps[level];
    map.copies = copies;
    map.copy_stride = sum_count;
    map.first.sums = sums;
    map.first.exponents = exponents;
    sums += grad_maps.levels[level].sizes[0] * map.sums_per_image();
    exponents += grad_maps.levels[level].sizes[0] * map.exponents_per_image();
  }
  return zeroes_sums;
}

template <typename T, typename Terms>
void scatter(const CudaContext& context, const Terms& terms, const View<const T, 4>& grad_output,
             const Pyramid<T>& grad_maps) {
  constexpr int kMaxRunRows = 8;
  constexpr int64_t kBlocksToFillGpu = 8192;
  const auto [rois, channels, rows, columns] = grad_output.sizes;
  const RowBands bands(static_cast<int>(rows), kMaxRunRows);
  const int64_t runs = rois * bands.count * columns;
  const int64_t blocks = ceil_div(runs * channels, kScatterThreads);
  const int64_t parts = std::clamp<int64_t>(kBlocksToFillGpu / blocks, 1, terms.max_parts());
  ScatterJob<T> job{.grad_output = grad_output,
                    .runs = runs,
                    .run_rows = bands.height,
                    .channels = Divisor(channels),
                    .columns = IntDivisor(columns),
                    .bands = IntDivisor(bands.count),
                    .parts = IntDivisor(parts),
                    .maps = {}};
  const bool sums_are_zeroed = allocate_sums(context, grad_maps, job);

  const LaunchShape shape{.blocks = blocks * parts, .threads = kScatterThreads};
  launch(context, scatter_kernel<T, Terms>, shape, terms, job, ScatterPass::kFindExponents);
  for (int level = 0; level < grad_maps.count && !sums_are_zeroed; ++level) {
    const View<T, 4>& grad_map = grad_maps.levels[level];
    if (grad_map) clear_segments(context, job.maps[level], grad_map.sizes[0]);
  }
  launch(context, scatter_kernel<T, Terms>, shape, terms, job, ScatterPass::kAdd);
  for (int level = 0; level < grad_maps.count; ++level) {
    if (grad_maps.levels[level]) round_sums(context, job.maps[level], grad_maps.levels[level]);
  }
}

}  // namespace encoding_ops::kernels::detection
