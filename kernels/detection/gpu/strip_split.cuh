// Load balancing for the gather, in the manner of a split-K GEMM.
//
// A *strip* is the tiles of one block. Where many bins meet in a strip, its regions are cut into
// *slices* (region_slice.h), each summed by a block of its own:
//
//   plan_slices   Before the gather, one block samples the bins and counts the samples in each
//                 strip. A crowded strip gets a slice for every few. The number of samples is
//                 fixed, which bounds the slices, and so the grid and the scratch memory.
//   merge_slices  The slices' partial sums are added up a tree. At each node the last block to
//                 arrive adds them, in a fixed order, and goes on. No block waits for another.
//
// The samples depend only on the sizes and the rois, so the result repeats bit for bit.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/gpu/plan.h"
#include "kernels/detection/gpu/region_slice.h"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

// Numbers the strips of all levels by image, row and column.
struct StripGrid {
  struct Level {
    unsigned first;  // coarse levels come first, since their tiles have the most work
    IntDivisor down{1};
    IntDivisor across{1};
  };

  Point log2_strip;  // of its size in pixels
  unsigned count;
  int level_count;
  Level levels[kMaxLevels];

  [[nodiscard]] __device__ unsigned strip_at(unsigned plane, int y, int x) const {
    const unsigned image = plane / level_count;
    // Indexing by a variable would copy the array to local memory.
    Level level = levels[0];
#pragma unroll
    for (int i = 1; i < kMaxLevels; ++i) {
      if (plane == image * level_count + i) level = levels[i];
    }
    const unsigned row = image * level.down.divisor() + (y >> log2_strip.y);
    return level.first + row * level.across.divisor() + (x >> log2_strip.x);
  }
};

struct alignas(16) StripSlice {
  unsigned strip;
  int index;
  int count;  // of the strip's slices, or 0 if there is nothing to do
};

struct StripSplit {
  // `partial_vectors` is the size of one slice's sums, for all chunks of channels.
  StripSplit(const CudaContext& context, int64_t strips, int64_t bins, int chunks,
             int64_t partial_vectors)
      : bins(static_cast<unsigned>(bins)),
        chunks(chunks),
        capacity(slice_capacity(bins, chunks)),
        threshold(crowded_samples(capacity, strips, chunks)) {
    if (capacity == 0) return;
    slices = context.scratch<StripSlice>(capacity);
    arrivals = context.scratch<int>(capacity * chunks + strips);
    samples = arrivals + capacity * chunks;
    partials = context.scratch<uint4>(capacity * partial_vectors);
  }

  // The first `capacity` tasks are the slices of crowded strips, and the others are whole strips.
  [[nodiscard]] __device__ StripSlice task(unsigned index) const {
    if (index < capacity) return slices[index];
    const unsigned strip = index - capacity;
    // Usually no strip is crowded. All blocks learn that from one word, which stays in the L1
    // cache.
    const bool is_crowded = capacity > 0 && slices[0].count > 0 && samples[strip] >= threshold;
    return {strip, 0, is_crowded ? 0 : 1};
  }

  unsigned bins;
  int chunks;
  int capacity;
  int threshold;                 // of a crowded strip's samples
  StripSlice* slices = nullptr;  // those of a strip are consecutive
  int* arrivals = nullptr;       // (capacity, chunks)
  int* samples = nullptr;        // of each strip
  uint4* partials = nullptr;
};

// One whole block calls this.
template <typename Regions>
__device__ __forceinline__ void plan_slices(const Regions& regions, const StripGrid& grid,
                                            const StripSplit& split) {
  __shared__ unsigned crowded[kMaxSlices / 2];
  __shared__ int crowded_count;
  __shared__ int slice_count;
  if (threadIdx.x == 0) crowded_count = slice_count = 0;
  for (int i = threadIdx.x; i < split.capacity; i += blockDim.x) split.slices[i] = {};
  for (int i = threadIdx.x; i < split.capacity * split.chunks; i += blockDim.x) {
    split.arrivals[i] = 0;
  }
  for (unsigned i = threadIdx.x; i < grid.count; i += blockDim.x) split.samples[i] = 0;
  __syncthreads();

  // Stratified sampling: a random pixel of a random bin, in each run of `spacing` bins.
  const unsigned samples = split.capacity * kSamplesPerSlice;
  const unsigned spacing = (split.bins + samples - 1) / samples;
  for (unsigned sample = threadIdx.x; sample < samples; sample += blockDim.x) {
    const auto random_below = [&](unsigned draw, unsigned end) {
      return __umulhi(hash32(3 * sample + draw), end);
    };
    const unsigned bin = sample * spacing + random_below(0, spacing);
    if (bin >= split.bins) break;
    const Footprint pixels = regions.footprint_of_bin(bin);
    if (pixels.pixels() == 0) continue;
    const unsigned strip =
        grid.strip_at(pixels.planes.begin, pixels.rows.begin + random_below(1, pixels.rows.size()),
                      pixels.columns.begin + random_below(2, pixels.columns.size()));
    if (atomicAdd(&split.samples[strip], 1) + 1 == split.threshold) {
      crowded[atomicAdd(&crowded_count, 1)] = strip;
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < crowded_count; i += blockDim.x) {
    const int count =
        RegionSlice::count_up_to(__ldcg(&split.samples[crowded[i]]) / kSamplesPerSlice);
    StripSlice* const slices = split.slices + atomicAdd(&slice_count, count);
#pragma unroll 1
    for (int index = 0; index < count; ++index) slices[index] = {crowded[i], index, count};
  }
}

// The whole block of a slice calls this. It returns true in one block of each strip and chunk,
// which then holds the complete sums. save(task) stores the block's sums as those of that task, and
// load(first, stride, count) replaces them by the sum of several tasks'.
template <typename Save, typename Load>
__device__ __forceinline__ bool merge_slices(const StripSplit& split, int task, int chunk,
                                             const Save& save, const Load& load) {
  constexpr int kFanIn = 4;
  const StripSlice slice = split.slices[task];
  const int origin = task - slice.index;
  int node = slice.index;  // numbered as its first slice
#pragma unroll 1
  for (int stride = 1; stride < slice.count; stride *= kFanIn) {
    const int parent = node & -(kFanIn * stride);
    const int children = min(kFanIn, (slice.count - parent + stride - 1) / stride);
    if (children == 1) continue;
    save(origin + node);
    __threadfence();
    __syncthreads();
    // A slice is the second child of at most one node, which therefore takes its counter.
    int* const arrivals = &split.arrivals[(origin + parent + stride) * split.chunks + chunk];
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals, 1) + 1 == children)) return false;
    __threadfence();
    load(origin + parent, stride, children);
    node = parent;
  }
  return true;
}

}  // namespace encoding_ops::kernels::detection
