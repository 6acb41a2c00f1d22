// Chooses the grid, the block size and the shared memory of a sweep. Host code only. The kernels
// are in sweep.cuh and short_rows.cuh, which define the terms.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <optional>

#include "kernels/core/gpu/limits.h"
#include "kernels/core/integer.h"
#include "kernels/syncbn/gpu/indexer.h"

namespace encoding_ops::kernels::syncbn {

inline constexpr int kMaxThreads = 512;

struct Workload {
  int64_t num_slices = 0;
  int64_t num_vectors = 0;  // per slice
  int slice_channels = 1;   // a block needs a thread for each
  int inputs = 1;           // tensors to read
  int pipeline_depth = 1;   // copies in flight per thread and input
  int buffer_bytes = 0;     // shared memory that one block may use for its stages
};

struct Schedule {
  int threads = 0;
  int num_stages = 0;      // each holds one vector per thread and input
  int num_splits = 1;      // of a slice, and so the blocks in a block group
  int64_t num_groups = 0;  // block groups; each takes every num_groups-th slice

  // The vectors that a block group takes in one step, with one for each of its threads.
  [[nodiscard]] int64_t step_vectors() const { return int64_t{num_splits} * threads; }
};

namespace detail {

inline int power_of_two_floor(int64_t value) {
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(value)));
}

// How many vectors of each input fit in the shared memory of one block.
inline int64_t buffer_capacity(const Workload& work) {
  return work.buffer_bytes / (kVectorBytes * work.inputs);
}

inline Schedule make_schedule(const Workload& work, int64_t num_groups, int64_t num_splits,
                              int64_t max_threads, int64_t max_stages) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 30;
  constexpr int64_t kMinVectorsPerThread = 12;  // fewer do not repay a thread's reduction cost
  const int64_t split_vectors = ceil_div(work.num_vectors, num_splits);
  const int64_t wanted = std::min({split_vectors / kMinVectorsPerThread, max_threads,
                                   buffer_capacity(work) / work.pipeline_depth});
  const int threads = std::max({power_of_two_floor(wanted), kWarpSize, work.slice_channels});
  const int64_t num_stages =
      std::min({ceil_div(split_vectors, threads), buffer_capacity(work) / threads, max_stages});
  return {.threads = threads,
          .num_stages = static_cast<int>(std::max<int64_t>(num_stages, 1)),
          .num_splits = static_cast<int>(num_splits),
          .num_groups = std::min(num_groups, kMaxBlocks / num_splits)};
}

// The smallest split that is worth a block, since its partial goes through global memory.
inline constexpr int64_t kMinSplitVectors = 2048;

}  // namespace detail

// For summing and mapping in one launch. If slices are split, blocks meet at a grid barrier and
// must all run at once, so the grid has at most one block per multiprocessor. Each round then takes
// as many slices as the GPU's shared memory can hold.
inline Schedule schedule_fused(const Workload& work, const GpuLimits& gpu) {
  const int64_t capacity =
      std::max<int64_t>(detail::buffer_capacity(work) / kMaxThreads, 1) * kMaxThreads;
  const int64_t blocks_to_hold_slice =
      clamp(ceil_div(work.num_vectors, capacity), 1, gpu.multiprocessors);
  // NHWC slices lie side by side in each row. Taking few enough to fit in shared memory would read
  // only a part of each row per round, which is slower than reading the tensor twice.
  const int64_t groups_that_fit =
      gpu.multiprocessors / (work.slice_channels > 1 ? 1 : blocks_to_hold_slice);
  const int64_t num_groups = ceil_div(work.num_slices, ceil_div(work.num_slices, groups_that_fit));
  const int64_t num_splits =
      clamp(work.num_vectors / detail::kMinSplitVectors, 1, gpu.multiprocessors / num_groups);
  const bool fills_gpu_alone =
      blocks_to_hold_slice == 1 && 2 * work.num_slices >= gpu.multiprocessors;
  if (num_splits == 1 || fills_gpu_alone) {
    return detail::make_schedule(work, work.num_slices, 1, kMaxThreads, work.num_vectors);
  }
  return detail::make_schedule(work, num_groups, num_splits, kMaxThreads, work.num_vectors);
}

// For summing and mapping in separate launches, or for only one of the two. Nothing is kept for a
// second read, so a block needs only the stages of its pipeline.
inline Schedule schedule_unfused(const Workload& work, const GpuLimits& gpu) {
  const int64_t num_splits = clamp(work.num_vectors / detail::kMinSplitVectors, 1,
                                   std::max<int64_t>(gpu.multiprocessors / work.num_slices, 1));
  // Two smaller blocks on a multiprocessor hide each other's prologue and epilogue.
  const int threads = work.num_slices > gpu.multiprocessors ? kMaxThreads / 2 : kMaxThreads;
  return detail::make_schedule(work, work.num_slices, num_splits, threads, work.pipeline_depth);
}

// The same sums as `fused`, bit for bit, by blocks that keep nothing and never wait for each other.
inline Schedule schedule_sums_of(const Schedule& fused, const Workload& work) {
  Schedule schedule = fused;
  schedule.num_stages = std::min(fused.num_stages, work.pipeline_depth);
  return schedule;
}

// How many NHWC rows to fold into one (indexer.h). That costs more partials to merge, and perhaps
// launches for the rows left over, so it is only for large tensors.
inline int choose_fold(const Geometry& geometry, int vec_size) {
  constexpr int64_t kMinElementsToAlign = 1 << 20;
  constexpr int64_t kMinElementsToFill = 1 << 23;
  constexpr int64_t kMinRows = 256;
  constexpr int kMaxFold = 8;
  if (geometry.elements() < kMinElementsToAlign || geometry.rows < kMinRows) return 1;
  // Without whole vectors, each element is loaded and stored by itself.
  int fold = vec_size / static_cast<int>(std::gcd(geometry.channels, vec_size));
  // The blocks of a partly filled slice finish early, and the rest cannot keep memory busy.
  const auto wastes_blocks = [&](int64_t vectors) {
    const int64_t width =
        std::min<int64_t>(detail::power_of_two_floor(2 * vectors - 1), kVectorsPerCacheLine);
    return vectors * 8 < round_up(vectors, width) * 7;
  };
  while (geometry.elements() >= kMinElementsToFill && fold < kMaxFold &&
         geometry.rows % (2 * int64_t{fold}) == 0 &&
         wastes_blocks(geometry.channels * fold / vec_size)) {
    fold *= 2;
  }
  return fold;
}

// The width of an NHWC slice, in vectors. A whole cache line is best, but a small tensor does
// better with more and narrower slices, each small enough for one block.
inline int choose_width(int64_t vectors_per_row, int64_t rows, const GpuLimits& gpu) {
  constexpr int kMinWidth = 2;  // one 32-byte sector
  const int widest = static_cast<int>(std::bit_ceil(
      static_cast<uint64_t>(std::min<int64_t>(vectors_per_row, kVectorsPerCacheLine))));
  for (int width = widest; width >= kMinWidth; width /= 2) {
    if (rows * width < 2 * detail::kMinSplitVectors) return width;
    if (vectors_per_row / width >= gpu.multiprocessors) break;
  }
  return widest;
}

// The tile of short_rows.cuh: adjacent channels whose rows together are `columns` whole vectors.
// The block's threads are arranged as thread_rows x columns.
struct Strip {
  static constexpr int kMaxChannels = 8;

  int channels = 0;
  int columns = 0;
  int thread_rows = 0;  // thread row r takes images r, r + thread_rows, ...
  int threads = 0;      // whole warps, and at least one for each channel
};

// Empty unless strips tile the tensor, fill the GPU and fit in half of a block's shared memory.
inline std::optional<Strip> choose_strip(const Geometry& geometry, int vec_size, int inputs,
                                         int shared_bytes, const GpuLimits& gpu) {
  constexpr int kRowsPerThread = 7;
  const int64_t length = geometry.length;
  // Rows of whole vectors need no strips. The kernel requires that a vector spans at most two
  // channels, and that a warp has a lane for each vector that a row touches.
  if (length % vec_size == 0 || length < vec_size || length / vec_size + 2 > kWarpSize) return {};
  // Prefer strips that fill whole 32-byte sectors, which are faster than merely aligned ones.
  const int sector = 2 * vec_size;
  const int channels =
      std::min(sector / static_cast<int>(std::gcd(length, sector)), Strip::kMaxChannels);
  const int columns = static_cast<int>(channels * length / vec_size);
  if (geometry.channels % channels != 0 || geometry.channels / channels < gpu.multiprocessors ||
      geometry.rows == 0 || geometry.rows * columns * inputs * kVectorBytes > shared_bytes / 2) {
    return {};
  }
  const int thread_rows = static_cast<int>(
      std::min<int64_t>(ceil_div(geometry.rows, kRowsPerThread), kMaxThreads / columns));
  // Each channel needs a warp to merge it.
  const int64_t warps =
      std::max<int64_t>(ceil_div(int64_t{columns} * thread_rows, kWarpSize), channels);
  return Strip{channels, columns, thread_rows, static_cast<int>(warps * kWarpSize)};
}

}  // namespace encoding_ops::kernels::syncbn
