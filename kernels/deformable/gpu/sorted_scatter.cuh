// The map's gradient: each sample adds its row's gradient to its four corners.
//
// An atomic for each corner would be bound by the L2 cache's atomic units. But neighbouring queries
// sample the same cells, so a block first merges its terms:
//
//   1. It locates a *batch* of samples of one head and level, from a patch of queries.
//   2. It sorts them by cell, row by row.
//   3. Each sub-warp walks an equal range of that list, a lane for each four channels, and sums the
//      four corners in registers. It adds them to the map only when the cell changes. If the next
//      cell is the one to the right, two corners stay.
//
// The sort is stable, so these partial sums repeat bit for bit. A Sink (sinks.cuh) takes them.
#pragma once

#include <bit>
#include <cub/block/block_radix_sort.cuh>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/deformable/gpu/corners.cuh"
#include "kernels/deformable/samples.h"

namespace encoding_ops::kernels::deformable {

inline constexpr int kScatterThreads = 256;
template <typename Real>
inline constexpr int kSamplesPerThread = sizeof(Real) == 8 ? 2 : 4;
template <typename Real>
inline constexpr int kBatchSize = kScatterThreads * kSamplesPerThread<Real>;

template <typename T>
struct ScatterJob {
  const T* grad_rows;
  int channels;   // of a row
  int64_t count;  // of the samples of one head and level, in all images
  Divisor by_samples;
  IntDivisor per_image;
  IntDivisor points;
  IntDivisor heads;
  IntDivisor levels;
  int log2_lanes;
  IntDivisor slices{1};  // blocks that divide the channels of the same samples

  ScatterJob(const SampleSizes& sizes, const T* grad_rows, int64_t channels)
      : grad_rows(grad_rows),
        channels(static_cast<int>(channels)),
        count(sizes.images * sizes.queries * sizes.points),
        by_samples(sizes.queries * sizes.points),
        per_image(sizes.queries * sizes.points),
        points(sizes.points),
        heads(sizes.heads),
        levels(sizes.levels),
        log2_lanes(std::countr_zero(
            std::bit_ceil<unsigned>(std::min<int64_t>(channels / kSumChannels, kWarpSize)))) {
    // Each slice sorts again, so they are only for a GPU that would otherwise be idle.
    constexpr int64_t kBlocksToFillGpu = 512;
    const int64_t wanted = kBlocksToFillGpu / shape().blocks;
    const auto passes = [&] { return ceil_div(channels, kSumChannels << log2_lanes); };
    while (log2_lanes > 2 && passes() < wanted) --log2_lanes;
    slices = IntDivisor(std::clamp<int64_t>(wanted, 1, passes()));
  }

  [[nodiscard]] LaunchShape shape() const {
    const int64_t batches = ceil_div(count, kBatchSize<Compute<T>>);
    return {.blocks = batches * heads.divisor() * levels.divisor() * slices.divisor(),
            .threads = kScatterThreads};
  }
};

// The four corners that a sample adds to.
struct Cell {
  unsigned first;  // the number of the first corner
  unsigned tag;    // a bit for each corner in the frame, and then the image within the batch

  [[nodiscard]] __device__ bool has(int corner) const { return (tag >> corner & 1) != 0; }
  [[nodiscard]] __device__ int image() const { return static_cast<int>(tag >> kCorners); }
  [[nodiscard]] __device__ bool is(const Cell& other) const {
    return first == other.first && tag == other.tag;
  }

  // Whether its left corners are the right ones of `other`.
  [[nodiscard]] __device__ bool follows(const Cell& other) const {
    constexpr unsigned kLeftCorners = 0b0101;
    return first == other.first + 1 && image() == other.image() &&
           ((tag ^ other.tag >> 1) & kLeftCorners) == 0;
  }
};

struct alignas(16) Term {
  Cell cell;
  int64_t offset;  // of its row's gradient
};

// The sort needs few passes because its key is short. Cells that share one lie over 60 pixels
// apart, and then only merge less.
inline constexpr int kKeyBits = 12;
__device__ __forceinline__ unsigned sort_key(int image, Point cell, Point frame) {
  constexpr unsigned kPitch = 67;
  const unsigned row = as_index(image) * (frame.y + 1) + cell.y;
  return (row * kPitch + cell.x) % (1U << kKeyBits);
}

template <typename Real>
struct Batch {
  static constexpr int kIndexBits = std::countr_zero(unsigned{kBatchSize<Real>});
  using Sort = cub::BlockRadixSort<unsigned, kScatterThreads, kSamplesPerThread<Real>>;

  Term terms[kBatchSize<Real>];
  PerCorner<Real> weights[kBatchSize<Real>];
  union {
    typename Sort::TempStorage sort;
    ChannelPack<uint16_t, kSamplesPerThread<Real>> order[kScatterThreads];
  };

  [[nodiscard]] __device__ int sorted(int place) const {
    return reinterpret_cast<const uint16_t*>(order)[place];
  }
};

// Steps 1 and 2. `origin` has the batch's first image, and its head and level. The batch starts at
// sample `first` of that image, and has `size` of them.
template <typename T, typename Samples>
__device__ __forceinline__ void locate_and_sort(const Samples& samples, const ScatterJob<T>& job,
                                                const SampleIndex& origin, const Level& level,
                                                unsigned first, int size,
                                                Batch<Compute<T>>& batch) {
  using Real = Compute<T>;
  constexpr int kCount = kSamplesPerThread<Real>;
  constexpr int kIndexBits = Batch<Real>::kIndexBits;
  unsigned keys[kCount];
  int query = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // A thread takes consecutive samples, which mostly have the same query.
    const int own = threadIdx.x * kCount + i;
    const auto [image, within] = job.per_image.divide(first + min(own, size - 1));
    const auto [place, point] = job.points.divide(within);
    if (i == 0 || point == 0) query = samples.query_at(place);
    const SampleIndex index{origin.image + image, query, origin.head, origin.level, point};
    const Sample<Real> sample = samples(index, level);

    unsigned corners = 0;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      corners |= sample.has(corner, level) && own < size ? 1U << corner : 0;
    }
    const int slot = i * kScatterThreads + threadIdx.x;
    batch.terms[slot] = {{sample.number(0, level), as_index(image) << kCorners | corners},
                         samples.row(index) * job.channels};
    batch.weights[slot] = weights_of(sample);
    keys[i] = sort_key(image, sample.cell, level.frame) << kIndexBits | slot;
  }

  typename Batch<Real>::Sort(batch.sort).Sort(keys, kIndexBits, kIndexBits + kKeyBits);
  __syncthreads();
  ChannelPack<uint16_t, kCount> slots;
#pragma unroll
  for (int i = 0; i < kCount; ++i) slots.at[i] = keys[i] % kBatchSize<Real>;
  batch.order[threadIdx.x] = slots;
  __syncwarp();  // a warp walks only the part of the list that its own lanes hold
}

// Step 3, for `length` places from `begin`. Calls add(cell, corner, sum, is_crowded), where a
// crowded cell holds the whole range.
template <typename T, typename Add>
__device__ __forceinline__ void merge_terms(const Batch<Compute<T>>& batch, const T* gradients,
                                            int begin, int length, const Add& add) {
  using Real = Compute<T>;
  constexpr int kInFlight = kSamplesPerThread<Real>;
  SumPack<Real> sums[kCorners] = {};
  Cell cell = batch.terms[batch.sorted(begin)].cell;
  bool is_crowded = true;
  const auto flush = [&](int corner, bool may_drift) {
    if (cell.has(corner)) add(cell, corner, sums[corner], may_drift);
  };

#pragma unroll 1
  for (int place = begin; place < begin + length; place += kInFlight) {
    const auto slots = batch.order[place / kInFlight];
    Cell cells[kInFlight];
    SumPack<T> rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Term term = batch.terms[slots.at[i]];
      cells[i] = term.cell;
      rows[i] = *reinterpret_cast<const SumPack<T>*>(gradients + term.offset);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!cells[i].is(cell)) {
        const bool slides = cells[i].follows(cell);
#pragma unroll
        for (int left = 0; left < kCorners; left += 2) {
          flush(left, false);
          if (!slides) flush(left + 1, false);
          sums[left] = slides ? sums[left + 1] : SumPack<Real>{};
          sums[left + 1] = {};
        }
        cell = cells[i];
        is_crowded = false;
      }
      const PerCorner<Real> weights = batch.weights[slots.at[i]];
      const SumPack<Real> row = rows[i].widened();
#pragma unroll
      for (int corner = 0; corner < kCorners; ++corner) sums[corner].add(weights.at[corner], row);
    }
  }
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) flush(corner, is_crowded);
}

template <typename T, typename Samples, typename Sink>
__global__ void __launch_bounds__(kScatterThreads,
                                  resident_blocks(kScatterThreads, sizeof(T) < 8 ? 4 : 2))
    scatter_kernel(const Samples samples, const ScatterJob<T> job, const Sink sink) {
  using Real = Compute<T>;
  __shared__ Batch<Real> batch;
  const auto [task, slice] = job.slices.divide(blockIdx.x);
  const auto [rest, level_index] = job.levels.divide(task);
  const auto [batch_index, head] = job.heads.divide(rest);
  const int64_t first = int64_t{batch_index} * kBatchSize<Real>;
  const SampleIndex origin{first / job.by_samples, 0, head, level_index, 0};
  const Level level = samples.level(level_index);
  locate_and_sort(samples, job, origin, level,
                  static_cast<unsigned>(first - origin.image * job.per_image.divisor()),
                  static_cast<int>(min(job.count - first, int64_t{kBatchSize<Real>})), batch);

  const int lanes = 1 << job.log2_lanes;
  const int length = kSamplesPerThread<Real> * lanes;
  const int begin = static_cast<int>(threadIdx.x >> job.log2_lanes) * length;
  for (int channel = (slice * lanes + (threadIdx.x & (lanes - 1))) * kSumChannels;
       channel < job.channels; channel += job.slices.divisor() * lanes * kSumChannels) {
    const auto part = sink.part(origin.image, origin.head, channel);
    merge_terms(batch, job.grad_rows + channel, begin, length,
                [&](const Cell& cell, int corner, const SumPack<Real>& sum, bool is_crowded) {
                  const unsigned pixel = cell.first + corner / 2 * level.frame.x + corner % 2;
                  part.add(cell.image(), pixel, sum, is_crowded);
                });
  }
}

}  // namespace encoding_ops::kernels::deformable
