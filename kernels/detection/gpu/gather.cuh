// The backward kernel of all poolers for many channels, written as a gather:
//
//   grad_map[c, y, x] = sum over bins of weight_y(bin, y) * weight_x(bin, x) * grad_output[bin, c]
//
// For roi_pool, a bin's weight is 1 on the pixel that argmax[bin, c] names and 0 elsewhere.
//
// A warp owns a tile of 4 x 4 pixels (2 x 4 for 16-bit types) of one plane, for a chunk of 32
// vectors of channels. A lane owns one of those vectors at every pixel of the tile, and accumulates
// in registers. A block is four warps whose tiles lie side by side. Each warp runs these steps on
// its own:
//
//   1. Look up the regions that touch the tile.                    footprint_index.cuh
//   2. List their bins near the tile; each lane weights one bin.   bin_traversal.cuh
//   3. Copy those bins' gradients to shared memory with cp.async.  gradient_pipeline.cuh
//   4. As each bin arrives, every lane accumulates its vector.     tile_accumulator.cuh
//
// Where many bins meet, several blocks divide the regions of the same tiles, and merge their sums
// before the epilogue (strip_split.cuh).
//
// In the main loop, shared memory holds each warp's pipeline and list of regions. The epilogue
// reuses it to transpose the block's tiles, unless grad_map is vectorized NHWC.
//
// The obvious scatter zeroes grad_map and then adds every tap atomically. Here each pixel is
// written once, so a 16-bit gradient is rounded once, and bins are added in a fixed order, so the
// result is deterministic.
#pragma once

#include "kernels/core/drift.h"
#include "kernels/detection/gpu/bin_traversal.cuh"
#include "kernels/detection/gpu/gradient_pipeline.cuh"
#include "kernels/detection/gpu/strip_split.cuh"
#include "kernels/detection/gpu/tile_accumulator.cuh"

namespace encoding_ops::kernels::detection {

template <typename T>
struct GatherJob {
  struct Level {
    View<T, 4> map;
    bool vectorized;
  };

  GradOutput grad_output;
  FootprintIndex index;
  StripGrid grid;
  StripSplit split;
  int vectors;
  Level levels[kMaxLevels];
};

inline constexpr int kMaxIndexThreads = 1024;

// Runs before the gather. Block 0 plans the slices, and each other block indexes 32 regions.
template <typename Regions>
__global__ void __launch_bounds__(kMaxIndexThreads)
    index_kernel(const Regions regions, const FootprintIndex index, const StripGrid grid,
                 const StripSplit split) {
  admit_next_kernel();
  if (blockIdx.x > 0) {
    index_group(regions, index, blockIdx.x - 1);
  } else if (split.capacity > 0) {
    plan_slices(regions, grid, split);
  }
}

// Returns whether the gather may start before it ends.
template <typename Regions>
bool launch_index(const CudaContext& context, const Regions& regions, const FootprintIndex& index,
                  const StripGrid& grid, const StripSplit& split) {
  // The plan is the longer task, so it gets a thread for each sample if the GPU has them to spare.
  constexpr int kMinThreads = 256;
  const GpuLimits limits = gpu_limits(context);
  const int max_threads = kMaxIndexThreads / (index.groups < limits.multiprocessors ? 1 : 2);
  const int threads = std::clamp<int>(round_up(split.capacity * kSamplesPerSlice, kWarpSize),
                                      kMinThreads, max_threads);
  const int capability = prepare_kernel<index_kernel<Regions>>(context, limits).capability;
  launch(context, index_kernel<Regions>,
         LaunchShape{.blocks = 1 + index.groups, .threads = threads}, regions, index, grid, split);
  return capability >= 90 && !context.portable;
}

template <typename T, bool kHasArgmax, typename Regions>
__global__ void __launch_bounds__(kTilesPerBlock* kWarpSize,
                                  sizeof(T) >= (kHasArgmax ? 4 : 8) ? 3 : 4)
    gather_kernel(const Regions regions, const GatherJob<T> job) {
  using Accumulator = TileAccumulator<T, kHasArgmax>;
  using Bin = typename Accumulator::Bin;
  using Pipeline = GradientPipeline<T, kHasArgmax, Bin>;
  // Aligned, so that a line that cp.async copies fills one row of the banks.
  struct alignas(128) WarpStorage {
    typename Pipeline::SharedStorage pipeline;
    RegionList regions;
  };
  union SharedStorage {
    WarpStorage per_warp[kTilesPerBlock];
    typename Accumulator::TransposeBuffer buffer;
  };
  __shared__ alignas(SharedStorage) uint4 memory[sizeof(SharedStorage) / sizeof(uint4)];
  auto& shared = *reinterpret_cast<SharedStorage*>(memory);

  const unsigned task = blockIdx.x / job.split.chunks;
  const int chunk = blockIdx.x % job.split.chunks;
  wait_for_previous_kernel();
  const StripSlice slice = job.split.task(task);
  if (slice.count == 0) return;

  int level_index = 0;
  while (slice.strip < job.grid.levels[level_index].first) ++level_index;
  const auto& level = job.levels[level_index];
  const auto& strips = job.grid.levels[level_index];
  const auto [strip_row, strip_column] = strips.across.divide(slice.strip - strips.first);
  const auto [image, row] = strips.down.divide(strip_row);
  const int first_vector = chunk * kWarpSize;
  const int left = (strip_column * kTilesPerBlock + warp_index()) * Accumulator::kColumns;
  const int top = row * Accumulator::kRows;
  const int plane = image * job.grid.level_count + level_index;
  const Footprint tile{
      {plane, plane + 1}, {top, top + Accumulator::kRows}, {left, left + Accumulator::kColumns}};

  // Lanes past the last vector repeat it, because steps 1 and 2 need the whole warp.
  const int vector = min(first_vector + lane_index(), job.vectors - 1);
  Accumulator accumulator(top, left, static_cast<int>(level.map.sizes[3]));
  const auto add = [&](const auto&... operands) { accumulator.add(operands...); };
  WarpStorage& storage = shared.per_warp[warp_index()];
  if (lane_index() == 0) {
    storage.regions.slice = slice.count > 1 ? RegionSlice(slice.index, slice.count) : RegionSlice();
  }
  __syncwarp();
  Pipeline pipeline(storage.pipeline, job.grad_output, vector);
  typename Accumulator::Totals totals;
  unsigned terms = 0;
  for_each_weighted_bin<Bin>(regions, job.index, tile, storage.regions, [&](const Bin& bin) {
    pipeline.push(bin, add);
    terms += kWarpSize;
    if (terms % kPlainTerms == 0) totals.flush(accumulator.accumulators(), terms == kPlainTerms);
  });
  pipeline.drain(add);
  if (terms >= kPlainTerms) totals.restore(accumulator.accumulators());

  const bool owns_vector = vector == first_vector + lane_index();
  if (task < job.split.capacity) {
    const auto partials_of = [&](int other) {
      const int64_t tile_index = other * kTilesPerBlock + warp_index();
      return job.split.partials + tile_index * Accumulator::kSavedVectors * job.vectors + vector;
    };
    const auto save = [&](int as) {
      if (owns_vector) accumulator.save(partials_of(as), job.vectors);
    };
    const auto load = [&](int first, int stride, int count) {
      accumulator.clear();
#pragma unroll 1
      for (int i = 0; owns_vector && i < count; ++i) {
        accumulator.add_saved(partials_of(first + i * stride), job.vectors);
      }
    };
    if (!merge_slices(job.split, task, chunk, save, load)) return;
  }

  if (!level.vectorized) {
    accumulator.store_transposed(level.map, image, first_vector, shared.buffer);
  } else if (owns_vector) {
    accumulator.store_vectorized(level.map, image, vector);
  }
}

// `grad_output` is dense NHWC. So is `argmax`, which only roi_pool has.
template <bool kHasArgmax, typename T, typename Regions>
void gather(const CudaContext& context, Regions regions, const View<const T, 4>& grad_output,
            const Pyramid<T>& grad_maps, const View<const int32_t, 4>& argmax = {}) {
  using Accumulator = TileAccumulator<T, kHasArgmax>;
  StripGrid grid{};
  grid.log2_strip = {std::countr_zero(unsigned{Accumulator::kRows}),
                     std::countr_zero(unsigned{Accumulator::kWidth})};
  grid.level_count = grad_maps.count;
  int64_t strips = 0;
  int64_t images = 0;
  Point covered{};  // the extent of the tiles of the largest level
  for (int i = grad_maps.count - 1; i >= 0; --i) {
    const View<T, 4>& map = grad_maps.levels[i];
    auto& level = grid.levels[i];
    level.first = static_cast<unsigned>(strips);
    if (!map) continue;
    const auto down = static_cast<int>(ceil_div(map.sizes[2], Accumulator::kRows));
    const auto across = static_cast<int>(ceil_div(map.sizes[3], Accumulator::kWidth));
    level.down = IntDivisor(down);
    level.across = IntDivisor(across);
    strips += map.sizes[0] * down * across;
    images = map.sizes[0];
    covered.y = std::max(covered.y, down * Accumulator::kRows);
    covered.x = std::max(covered.x, across * Accumulator::kWidth);
  }
  grid.count = static_cast<unsigned>(strips);

  const int vectors = vectors_per_pixel(grad_output);
  const int64_t bins = grad_output.sizes[0] * grad_output.sizes[2] * grad_output.sizes[3];
  regions.allocate(context);
  GatherJob<T> job{
      .grad_output = {BinMatrix::of(grad_output), BinMatrix::of(argmax)},
      .index = allocate_footprint_index(context, regions.count, images * grad_maps.count, covered,
                                        {Accumulator::kRows, Accumulator::kColumns}),
      .grid = grid,
      .split = StripSplit(context, strips, bins, static_cast<int>(ceil_div(vectors, kWarpSize)),
                          int64_t{kTilesPerBlock} * Accumulator::kSavedVectors * vectors),
      .vectors = vectors,
      .levels = {}};
  for (int i = 0; i < grad_maps.count; ++i) {
    job.levels[i] = {grad_maps.levels[i], is_vectorized_nhwc(grad_maps.levels[i])};
  }

  const bool starts_early = launch_index(context, regions, job.index, grid, job.split);
  const LaunchShape shape{.blocks = (job.split.capacity + strips) * job.split.chunks,
                          .threads = kTilesPerBlock * kWarpSize,
                          .starts_early = starts_early};
  launch(context, gather_kernel<T, kHasArgmax, Regions>, shape, regions, job);
}

}  // namespace encoding_ops::kernels::detection
