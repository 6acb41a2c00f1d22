// The backward kernel of all poolers, written as a gather:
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
#include "kernels/detection/gpu/tile_accumulator.cuh"

namespace encoding_ops::kernels::detection {

template <typename T>
struct GatherJob {
  struct Level {
    View<T, 4> map;
    bool vectorized;
    unsigned first_block;  // coarse levels come first, since their tiles have the most work
    unsigned blocks_down;
    unsigned blocks_across;
  };

  GradOutput grad_output;
  FootprintIndex index;
  int vectors;
  unsigned vector_chunks;
  int level_count;
  Level levels[kMaxLevels];
};

template <typename T, bool kHasArgmax, typename Regions>
__global__ void __launch_bounds__(kTilesPerBlock* kWarpSize,
                                  sizeof(T) >= (kHasArgmax ? 4 : 8) ? 3 : 4)
    gather_kernel(const Regions regions, const GatherJob<T> job) {
  using Accumulator = TileAccumulator<T, kHasArgmax>;
  using Bin = typename Accumulator::Bin;
  using Pipeline = GradientPipeline<T, kHasArgmax, Bin>;
  struct WarpStorage {
    typename Pipeline::SharedStorage pipeline;
    RegionList regions;
  };
  union SharedStorage {
    WarpStorage per_warp[kTilesPerBlock];
    typename Accumulator::TransposeBuffer buffer;
  };
  __shared__ uint4 memory[sizeof(SharedStorage) / sizeof(uint4)];
  auto& shared = *reinterpret_cast<SharedStorage*>(memory);

  int level_index = 0;
  while (blockIdx.x < job.levels[level_index].first_block) ++level_index;
  const auto& level = job.levels[level_index];

  // From fastest to slowest, the block index holds the chunk of vectors, the column, the row and
  // the image.
  unsigned block = blockIdx.x - level.first_block;
  const auto next_coordinate = [&](unsigned count) {
    const unsigned coordinate = block % count;
    block /= count;
    return static_cast<int>(coordinate);
  };
  const int first_vector = next_coordinate(job.vector_chunks) * kWarpSize;
  const int left = (next_coordinate(level.blocks_across) * kTilesPerBlock + warp_index()) *
                   Accumulator::kColumns;
  const int top = next_coordinate(level.blocks_down) * Accumulator::kRows;
  const int image = block;
  const int plane = image * job.level_count + level_index;
  const Footprint tile{
      {plane, plane + 1}, {top, top + Accumulator::kRows}, {left, left + Accumulator::kColumns}};

  // Lanes past the last vector repeat it, because steps 1 and 2 need the whole warp.
  const int vector = min(first_vector + lane_index(), job.vectors - 1);
  Accumulator accumulator(top, left, static_cast<int>(level.map.sizes[3]));
  const auto add = [&](const auto&... operands) { accumulator.add(operands...); };
  WarpStorage& storage = shared.per_warp[warp_index()];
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

  if (!level.vectorized) {
    accumulator.store_transposed(level.map, image, first_vector, shared.buffer);
  } else if (vector == first_vector + lane_index()) {
    accumulator.store_vectorized(level.map, image, vector);
  }
}

// `grad_output` is dense NHWC. So is `argmax`, which only roi_pool has.
template <bool kHasArgmax, typename T, typename Regions>
void gather(const CudaContext& context, const Regions& regions, const View<const T, 4>& grad_output,
            const Pyramid<T>& grad_maps, const View<const int32_t, 4>& argmax = {}) {
  using Accumulator = TileAccumulator<T, kHasArgmax>;
  GatherJob<T> job{};
  job.grad_output = {BinMatrix::of(grad_output), BinMatrix::of(argmax)};
  job.vectors = vectors_per_pixel(grad_output);
  job.vector_chunks = ceil_div(job.vectors, kWarpSize);
  job.level_count = grad_maps.count;

  int64_t blocks = 0;
  int64_t images = 0;  // a level whose gradient is not wanted has 0
  Point covered{};     // the extent of the tiles of the largest level
  for (int i = grad_maps.count - 1; i >= 0; --i) {
    auto& level = job.levels[i];
    level.map = grad_maps.levels[i];
    level.vectorized = is_vectorized_nhwc(level.map);
    level.first_block = static_cast<unsigned>(blocks);
    level.blocks_down = ceil_div(level.map.sizes[2], Accumulator::kRows);
    level.blocks_across = ceil_div(level.map.sizes[3], kTilesPerBlock * Accumulator::kColumns);
    blocks += level.map.sizes[0] * level.blocks_down * level.blocks_across * job.vector_chunks;
    images = std::max(images, level.map.sizes[0]);
    covered.y = std::max<int>(covered.y, level.blocks_down * Accumulator::kRows);
    covered.x =
        std::max<int>(covered.x, level.blocks_across * kTilesPerBlock * Accumulator::kColumns);
  }
  job.index = build_footprint_index(context, regions, images * grad_maps.count, covered,
                                    {Accumulator::kRows, Accumulator::kColumns});
  const LaunchShape shape{.blocks = blocks, .threads = kTilesPerBlock * kWarpSize};
  launch(context, gather_kernel<T, kHasArgmax, Regions>, shape, regions, job);
}

}  // namespace encoding_ops::kernels::detection
