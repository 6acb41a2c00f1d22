// The backward kernel of all poolers. A warp owns a tile of the map and visits the bins that touch
// it, in their order. So nothing is atomic, nothing is zeroed first, and each pixel is written
// once.
#pragma once

#include "kernels/core/drift.h"
#include "kernels/detection/gpu/tile.cuh"
#include "kernels/detection/gpu/visit_queue.cuh"
#include "kernels/detection/gpu/visits.cuh"

namespace encoding_ops::kernels::detection {

template <typename T>
struct GatherJob {
  struct Level {
    View<T, 4> map;
    bool packed;
    unsigned first_block;  // coarse levels come first, since their tiles have the most work
    unsigned blocks_down;
    unsigned blocks_across;
  };

  Incoming incoming;
  FootprintIndex index;
  int pieces;
  unsigned piece_groups;
  int level_count;
  Level levels[kMaxLevels];
};

template <typename T, bool kHasArgmax, typename Regions>
__global__ void __launch_bounds__(kTilesPerBlock* kWarpSize,
                                  sizeof(T) >= (kHasArgmax ? 4 : 8) ? 3 : 4)
    gather_kernel(const Regions regions, const GatherJob<T> job) {
  using Sums = Tile<T, kHasArgmax>;
  using Visit = typename Sums::Visit;
  using Queue = VisitQueue<T, kHasArgmax, Visit>;
  struct OfWarp {
    typename Queue::Memory queue;
    FoundRegions found;
  };
  union Memory {
    OfWarp of_warps[kTilesPerBlock];
    typename Sums::Turned turned;
  };
  __shared__ uint4 memory[sizeof(Memory) / sizeof(uint4)];
  auto& shared = *reinterpret_cast<Memory*>(memory);

  int level_index = 0;
  while (blockIdx.x < job.levels[level_index].first_block) ++level_index;
  const auto& level = job.levels[level_index];

  unsigned rest = blockIdx.x - level.first_block;
  const auto take = [&](unsigned count) {
    const unsigned digit = rest % count;
    rest /= count;
    return static_cast<int>(digit);
  };
  const int first_piece = take(job.piece_groups) * kWarpSize;
  const int left = (take(level.blocks_across) * kTilesPerBlock + warp_index()) * Sums::kColumns;
  const int top = take(level.blocks_down) * Sums::kRows;
  const int image = rest;
  const int plane = image * job.level_count + level_index;
  const Footprint tile{{plane, plane + 1}, {top, top + Sums::kRows}, {left, left + Sums::kColumns}};

  const int piece = min(first_piece + lane_index(), job.pieces - 1);
  Sums sums(top, left, static_cast<int>(level.map.sizes[3]));
  const auto add = [&](const auto&... visit) { sums.add(visit...); };
  OfWarp& mine = shared.of_warps[warp_index()];
  Queue queue(mine.queue, job.incoming, piece);
  typename Sums::Aside aside;
  unsigned visits = 0;
  for_each_visit<Visit>(regions, job.index, tile, mine.found, [&](const Visit& visit) {
    queue.push(visit, add);
    visits += kWarpSize;
    if (visits % kPlainTerms == 0) sums.set_aside(aside, visits == kPlainTerms);
  });
  queue.finish(add);
  if (visits >= kPlainTerms) sums.take_back(aside);

  if (!level.packed) {
    sums.store_strided(level.map, image, first_piece, shared.turned);
  } else if (piece == first_piece + lane_index()) {
    sums.store_packed(level.map, image, piece);
  }
}

// `grad_output` is densely packed. So is `argmax`, which only roi_pool has.
template <bool kHasArgmax, typename T, typename Regions>
void gather(const CudaContext& context, const Regions& regions, const View<const T, 4>& grad_output,
            const Pyramid<T>& grad_maps, const View<const int32_t, 4>& argmax = {}) {
  using Sums = Tile<T, kHasArgmax>;
  GatherJob<T> job{};
  job.incoming = {BinRows::of(grad_output), BinRows::of(argmax)};
  job.pieces = vectors_per_pixel(grad_output);
  job.piece_groups = ceil_div(job.pieces, kWarpSize);
  job.level_count = grad_maps.count;

  int64_t blocks = 0;
  int64_t images = 0;  // an empty level has none
  Point covered{};     // by the tiles of any level
  for (int i = grad_maps.count - 1; i >= 0; --i) {
    auto& level = job.levels[i];
    level.map = grad_maps.levels[i];
    level.packed = is_vectorized_nhwc(level.map);
    level.first_block = static_cast<unsigned>(blocks);
    level.blocks_down = ceil_div(level.map.sizes[2], Sums::kRows);
    level.blocks_across = ceil_div(level.map.sizes[3], kTilesPerBlock * Sums::kColumns);
    blocks += level.map.sizes[0] * level.blocks_down * level.blocks_across * job.piece_groups;
    images = std::max(images, level.map.sizes[0]);
    covered.y = std::max<int>(covered.y, level.blocks_down * Sums::kRows);
    covered.x = std::max<int>(covered.x, level.blocks_across * kTilesPerBlock * Sums::kColumns);
  }
  job.index = index_footprints(context, regions, images * grad_maps.count, covered,
                               {Sums::kRows, Sums::kColumns});
  const LaunchShape shape{.blocks = blocks, .threads = kTilesPerBlock * kWarpSize};
  launch(context, gather_kernel<T, kHasArgmax, Regions>, shape, regions, job);
}

}  // namespace encoding_ops::kernels::detection
