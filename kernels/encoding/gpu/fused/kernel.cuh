// All steps of a task (encoding.h) in one persistent kernel, for K <= 32 and D <= 512. For encode:
//
//   E[b, k] = Σ over positions i of softmax over k (scale[k] |r|²) * r,   r = x[b, i] - c[k]
//
// Separate GEMMs would each read x, and pass (B, N, K) tables through global memory. Here a tile of
// x is read once, and stays in shared memory until its last step is done.
//
//   block   a range of *tiles* (plan.h), each 16 positions of one image (32 for 16-bit data) with
//           all their features
//   warp    a *slice* of 16 or 64 features of each tile, from loading x to storing dx, and that
//           slice of the pooled (K, D) sums, in registers (warp_slice.cuh)
//   thread  its part of the warp's fragments; when weighing, 2 or 4 codewords of one position
//
// The main loop takes one tile through shared memory, whose layout FusedTraits gives:
//
//             warp 0   warp 1   ...   warp 7
//   x        | slice  | slice  | ... | slice  |   1 to 3 cp.async stages (pipeline.cuh)
//                |        |              |        project: MMAs with the warp's directions
//            partial projections (8, positions, K)
//            --------- __syncthreads ---------
//                         |                       weigh: a sub-warp for each position
//            weights, assignments (positions, K)
//            --------- __syncthreads ---------
//                |        |              |        pool: MMAs into registers
//   dx       | slice  | slice  | ... | slice  |   backproject: MMAs, over x in its stage
//
// In the epilogue the blocks' partial sums meet in global memory, and are added in a fixed order
// after a grid barrier (grid_reduction.cuh). That needs a cooperative launch, but no atomic sums.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/grid_reduction.cuh"
#include "kernels/encoding/gpu/fused/pipeline.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Traits>
__device__ __forceinline__ void run_block(const Params<typename Traits::Element>& p,
                                          const FusedPlan& plan, const FusedScratch& scratch,
                                          SharedAddress shared) {
  using T = Traits::Element;
  constexpr bool kBackward = is_backward(Traits::kTask);
  constexpr bool kMemoryBound =
      !Steps::of(Traits::kTask).has_weights || !Steps::of(Traits::kTask).projects;
  const Steps steps = Steps::of(p, Traits::kTask);
  const bool has_grad_scale = kBackward && steps.has_weights && p.grad_scale;
  const bool pools = steps.pools && steps.has_weights;
  const bool only_sums_assignments = steps.pools && !pools;  // see aggregate_backward.cuh

  // Prologue. Issue the small loads before the tiles of x: cp.async groups complete in order.
  WarpSlice<Traits> slice(p, plan, shared);
  slice.fetch(p.codewords);
  const auto samples = slice.fetch_first_samples();
  TilePipeline<Traits> pipeline(p, plan, shared);
  const bool gradient_waits = steps.has_gradient && !Traits::kExact;
  if (steps.has_gradient && !gradient_waits) slice.fetch(p.grad_encoded, pipeline.coord().image);
  if (gradient_waits) slice.prefetch_gradient(pipeline.coord().image);
  pipeline.fetch_next();
  FusedRow<Traits> row(p, shared);
  row.fetch(pipeline.coord());
  cp_async_wait<1>();
  const auto codewords = slice.read(p.codewords);
  if (gradient_waits) slice.fetch(p.grad_encoded, pipeline.coord().image);
  // Copies in flight slow down the setup's accesses to shared memory. So only memory-bound tasks
  // fill the pipeline now, and the others in the main loop.
  if (kMemoryBound && !gradient_waits) pipeline.fill();
  slice.set_codewords(codewords, samples);
  if (gradient_waits) cp_async_wait<0>();

  if (only_sums_assignments) admit_next_kernel();
  float grad_scale = 0;  // of the codeword with this lane's number
  // The main loop: over images, and over the tiles of each.
  while (true) {
    const TileCoord start = pipeline.coord();
    if (steps.has_gradient) slice.set_gradient(slice.read(p.grad_encoded, start.image));
    pipeline.fill();
    do {
      const TileCoord coord = pipeline.coord();
      const auto tile = pipeline.tile();
      pipeline.wait_for_tile();
      pipeline.advance();
      if (steps.projects) slice.project(tile);
      __syncthreads();
      row.weigh_tile(coord);
      if (!pipeline.done()) row.fetch(pipeline.coord());
      if (Traits::kTask == Task::kAggregate) row.prefetch(pipeline.next_coord_to_fetch());
      __syncthreads();
      if (Traits::kNchw && !kBackward && steps.pools) {
        pipeline.fetch_next_overlapped([&](const auto& release) { slice.pool(tile, release); });
        continue;
      }
      if (pools) slice.pool(tile, [](int /*d*/) {});
      if (steps.backprojects) {
        __syncwarp();
        const GlobalTile<Traits, T> rows(p.grad_x, coord);
        rows.aligned() ? slice.template backproject<uint4>(tile, rows)
                       : slice.template backproject<T>(tile, rows);
      }
      pipeline.fetch_next();
    } while (!pipeline.done() && pipeline.coord().image == start.image);

    if (steps.pools || has_grad_scale) row.reduce_totals();
    if (has_grad_scale) grad_scale += row.block_total(kGradScaleTotal, lane_index());
    if (only_sums_assignments && warp_index() == 0) {
      scratch.totals[FusedPlan::assignment_totals_offset(start.image, blockIdx.x) + lane_index()] =
          row.block_total(kAssignmentTotal, lane_index());
    }
    if (pools) slice.finish_pooled();
    if (pools && !kBackward) {
      float4* const partial =
          scratch.partials +
          plan.forward_partial(blockIdx.x, start.position == 0) * plan.vectors_per_partial;
      slice.for_each_vector([&](int, int vector, float4 sums) { partial[vector] = sums; });
      if (start.position == 0 && plan.last_block(start.image) == blockIdx.x) {
        write_unsplit_image<Traits>(p, plan, start.image, partial);
      }
      slice.clear_pooled();
    }
    if (pipeline.done()) break;
    if (steps.has_gradient) {
      slice.fetch(p.grad_encoded, pipeline.coord().image);
      cp_async_wait<0>();
    }
  }

  // Epilogue: drain the pipeline, and reduce the blocks' sums across the grid.
  cp_async_wait<0>();
  if (!pools && !has_grad_scale) return;
  if (has_grad_scale && warp_index() == 0) {
    scratch.totals[blockIdx.x * kFusedCodewords + lane_index()] = grad_scale;
  }
  if (pools && kBackward) accumulate_in_block_group(slice, plan, scratch.partials);
  cooperative_groups::this_grid().sync();
  if (has_grad_scale) reduce_grad_scale(p, plan, scratch.totals);
  if (pools) reduce_partials<!kBackward>(p, plan, scratch.partials);
}

template <typename Traits>
__global__ void __launch_bounds__(kFusedThreads, Traits::kBlocksPerMultiprocessor)
    fused_kernel(const Params<typename Traits::Element> params, const FusedPlan plan,
                 const FusedScratch scratch) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  run_block<Traits>(params, plan, scratch, shared_address(shared));
#endif
}

}  // namespace encoding_ops::kernels::encoding
