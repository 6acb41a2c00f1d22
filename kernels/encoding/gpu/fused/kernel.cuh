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
// The blocks leave their partial sums in global memory, and a second kernel adds them in a fixed
// order (grid_reduction.cuh). No sum is atomic, and the blocks need not all be resident.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/grid_reduction.cuh"
#include "kernels/encoding/gpu/fused/pipeline.cuh"

namespace encoding_ops::kernels::encoding {

// Which steps run, and which sums over positions they need. Most flags fold to constants.
struct FusedSteps : Steps {
  bool has_grad_scale;
  bool pools_x;                // pooling has the term weight * r, and so needs a GEMM over x
  bool only_sums_assignments;  // a second kernel does the pooling (aggregate_backward.cuh)

  template <typename T>
  __device__ __forceinline__ FusedSteps(const Params<T>& p, Task task)
      : Steps(Steps::of(p, task)),
        has_grad_scale(is_backward(task) && has_weights && p.grad_scale),
        pools_x(pools && has_weights),
        only_sums_assignments(pools && !pools_x) {}
};

// Starts the pipeline and sets up the codewords. On return the first image's G has arrived.
template <typename Traits, typename T>
__device__ __forceinline__ void prologue(const Params<T>& p, const FusedPlan& plan,
                                         const FusedSteps& steps, WarpSlice<Traits>& slice,
                                         TilePipeline<Traits>& pipeline, FusedRow<Traits>& row) {
  constexpr bool kMemoryBound =
      !Steps::of(Traits::kTask).has_weights || !Steps::of(Traits::kTask).projects;
  // Issue the small loads before the tiles of x: cp.async groups complete in order.
  slice.fetch(p.codewords);
  const auto samples = slice.fetch_first_samples();
  pipeline.start();
  // G and c pass through one buffer. Unless they fit side by side, G's copy waits until c is read.
  const bool gradient_waits = steps.has_gradient && !Traits::kExact;
  if (steps.has_gradient && !gradient_waits) slice.fetch(p.grad_encoded, pipeline.coord().image);
  if (gradient_waits) slice.prefetch_gradient(pipeline.coord().image);
  pipeline.fetch_first();
  row.fetch_scales();
  row.fetch(pipeline.coord());

  cp_async_wait<1>();  // all but the tile of x
  const auto codewords = slice.read(p.codewords);
  if (gradient_waits) slice.fetch(p.grad_encoded, pipeline.coord().image);
  // Copies in flight slow down the setup's accesses to shared memory. So only memory-bound tasks
  // fill the pipeline now, and the others in begin_image().
  if (kMemoryBound && !gradient_waits && !plan.shared.staging_overlaps_stages) pipeline.fill();
  slice.set_codewords(codewords, samples);
  if (gradient_waits) cp_async_wait<0>();
  if (steps.only_sums_assignments) admit_next_kernel();
}

// Makes the image's G, which must have arrived, the directions.
template <typename Traits, typename T>
__device__ __forceinline__ void begin_image(const Params<T>& p, const FusedPlan& plan,
                                            const FusedSteps& steps, int image,
                                            WarpSlice<Traits>& slice,
                                            TilePipeline<Traits>& pipeline) {
  if (steps.has_gradient) slice.set_gradient(slice.read(p.grad_encoded, image));
  if (plan.shared.staging_overlaps_stages) __syncthreads();
  pipeline.fill();
  const bool has_next_image =
      image + 1 < p.sizes.images && plan.first_block(image + 1) == blockIdx.x;
  if (steps.has_gradient && has_next_image) slice.prefetch_gradient(image + 1);
}

// The body of the main loop: all steps on the current tile, and then the refill of its stage.
template <typename Traits, typename T>
__device__ __forceinline__ void process_tile(const Params<T>& p, const FusedSteps& steps,
                                             WarpSlice<Traits>& slice,
                                             TilePipeline<Traits>& pipeline,
                                             FusedRow<Traits>& row) {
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

  // Forward, pooling is the tile's last use, and in NCHW it frees the stage band by band.
  if (Traits::kNchw && !is_backward(Traits::kTask) && steps.pools) {
    pipeline.fetch_next_overlapped([&](const auto& release) { slice.pool(tile, release); });
    return;
  }
  if (steps.pools_x) slice.pool(tile, [](int /*d*/) {});
  if (steps.backprojects) {
    __syncwarp();
    const GlobalTile<Traits, T> grad_x(p.grad_x, coord);
    grad_x.aligned() ? slice.template backproject<uint4>(tile, grad_x)
                     : slice.template backproject<T>(tile, grad_x);
  }
  pipeline.fetch_next();
}

// Completes the block's sums over the image whose tiles began at `start`. E has a sum for each
// image, so those leave now. The sums for dc and the scale's gradient carry on to the next image.
template <typename Traits, typename T>
__device__ __forceinline__ void end_image(const Params<T>& p, const FusedPlan& plan,
                                          const FusedScratch& scratch, const FusedSteps& steps,
                                          const TileCoord& start, WarpSlice<Traits>& slice,
                                          FusedRow<Traits>& row, float& grad_scale) {
  if (steps.pools || steps.has_grad_scale) row.reduce_totals();
  if (steps.has_grad_scale) grad_scale += row.block_total(kGradScaleTotal, lane_index());
  if (steps.only_sums_assignments && warp_index() == 0) {
    scratch.totals[FusedPlan::assignment_totals_offset(start.image, blockIdx.x) + lane_index()] =
        row.block_total(kAssignmentTotal, lane_index());
  }
  if (steps.pools_x) slice.finish_pooled();
  if (steps.pools_x && !is_backward(Traits::kTask)) {
    float4* const partial =
        scratch.partials +
        plan.forward_partial(blockIdx.x, start.position == 0) * plan.vectors_per_partial;
    slice.for_each_vector([&](int, int vector, float4 sums) { partial[vector] = sums; });
    if (start.position == 0 && plan.last_block(start.image) == blockIdx.x) {
      write_unsplit_image<Traits>(p, plan, start.image, partial);
    }
    slice.clear_pooled();
  }
}

// Drains the pipeline, and stores the sums that run over the whole batch.
template <typename Traits>
__device__ __forceinline__ void epilogue(const FusedPlan& plan, const FusedScratch& scratch,
                                         const FusedSteps& steps, const WarpSlice<Traits>& slice,
                                         float grad_scale) {
  cp_async_wait<0>();
  admit_next_kernel();  // any sooner, and its blocks would all go to the few idle multiprocessors
  if (steps.has_grad_scale && warp_index() == 0) {
    scratch.totals[blockIdx.x * kFusedCodewords + lane_index()] = grad_scale;
  }
  if (steps.pools_x && is_backward(Traits::kTask)) accumulate_in_block_group(slice, plan, scratch);
}

template <typename Traits>
__device__ __forceinline__ void run_block(const Params<typename Traits::Element>& p,
                                          const FusedPlan& plan, const FusedScratch& scratch,
                                          SharedAddress shared) {
  const FusedSteps steps(p, Traits::kTask);
  WarpSlice<Traits> slice(p, plan, shared, scratch.stash);
  TilePipeline<Traits> pipeline(p, plan, shared);
  FusedRow<Traits> row(p, shared);

  // With semaphores, the previous kernel only clears those, and the wait comes when they are
  // needed.
  if (scratch.semaphores == nullptr) wait_for_previous_kernel();
  prologue(p, plan, steps, slice, pipeline, row);
  float grad_scale = 0;  // of the codeword with this lane's number
  while (true) {
    const TileCoord start = pipeline.coord();
    begin_image(p, plan, steps, start.image, slice, pipeline);
    do {
      process_tile(p, steps, slice, pipeline, row);
    } while (!pipeline.done() && pipeline.coord().image == start.image);
    end_image(p, plan, scratch, steps, start, slice, row, grad_scale);
    if (pipeline.done()) break;
    if (steps.has_gradient) {
      if (plan.shared.staging_overlaps_stages) pipeline.flush();
      slice.fetch(p.grad_encoded, pipeline.coord().image);
      cp_async_wait<0>();
    }
  }
  epilogue(plan, scratch, steps, slice, grad_scale);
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
