// All steps of a task (encoding.h) in one kernel, which reads x once. plan.h explains its terms.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/stream.cuh"
#include "kernels/encoding/gpu/fused/sums.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Shape>
__device__ __forceinline__ void run_block(const Params<typename Shape::Element>& p,
                                          const FusedPlan& plan, const FusedScratch& scratch,
                                          SharedAddress shared) {
  using T = Shape::Element;
  constexpr bool kBackward = is_backward(Shape::kTask);
  constexpr bool kMemoryBound =
      !Steps::of(Shape::kTask).has_weights || !Steps::of(Shape::kTask).projects;
  const Steps steps = Steps::of(p, Shape::kTask);
  const bool has_grad_scale = kBackward && steps.has_weights && p.grad_scale;
  const bool pools = steps.pools && steps.has_weights;
  const bool only_totals_shares = steps.pools && !pools;  // see share_totals.cuh
  // Small things are asked for first, or they would queue behind x.
  Slice<Shape> slice(p, plan, shared);
  slice.fetch(p.codewords);
  const auto samples = slice.fetch_first_samples();
  TileStream<Shape> stream(p, plan, shared);
  const bool gradient_waits = steps.has_gradient && !Shape::kExact;
  if (steps.has_gradient && !gradient_waits) slice.fetch(p.grad_encoded, stream.place().image);
  if (gradient_waits) slice.prefetch_gradient(stream.place().image);
  stream.fetch_next();
  FusedRow<Shape> row(p, shared);
  row.fetch(stream.place());
  cp_async_wait<1>();
  const auto codewords = slice.read(p.codewords);
  if (gradient_waits) slice.fetch(p.grad_encoded, stream.place().image);
  // Copies in flight slow all shared memory down, so the other tasks fill only after this.
  if (kMemoryBound && !gradient_waits) stream.fill();
  slice.take_codewords(codewords, samples);
  if (gradient_waits) cp_async_wait<0>();

  if (only_totals_shares) admit_next_kernel();
  float grad_scale = 0;  // of the codeword with this lane's number
  while (true) {
    const Place start = stream.place();
    if (steps.has_gradient) slice.take_gradient(slice.read(p.grad_encoded, start.image));
    stream.fill();
    do {
      const Place place = stream.place();
      const auto tile = stream.tile();
      stream.make_ready();
      stream.advance();
      if (steps.projects) slice.project(tile);
      __syncthreads();
      row.weigh_tile(place);
      if (!stream.done()) row.fetch(stream.place());
      if (Shape::kTask == Task::kAggregate) row.prefetch(stream.next_to_fetch());
      __syncthreads();
      if (Shape::kPlanar && !kBackward && steps.pools) {
        stream.fetch_next_during([&](const auto& release) { slice.pool(tile, release); });
        continue;
      }
      if (pools) slice.pool(tile, [](int /*d*/) {});
      if (steps.spreads) {
        __syncwarp();
        const GlobalRows<Shape, T> rows(p.grad_x, place);
        rows.aligned() ? slice.template spread<uint4>(tile, rows)
                       : slice.template spread<T>(tile, rows);
      }
      stream.fetch_next();
    } while (!stream.done() && stream.place().image == start.image);

    if (steps.pools || has_grad_scale) row.publish_totals();
    if (has_grad_scale) grad_scale += row.published(kGradScaleTotal, lane_index());
    if (only_totals_shares && warp_index() == 0) {
      scratch.totals[FusedPlan::share_totals_at(start.image, blockIdx.x) + lane_index()] =
          row.published(kShareTotal, lane_index());
    }
    if (pools) slice.complete_pooled();
    if (pools && !kBackward) {
      float4* const slot =
          scratch.slots + plan.forward_slot(blockIdx.x, start.position == 0) * plan.slot_vectors;
      slice.for_each_vector([&](int, int vector, float4 sums) { slot[vector] = sums; });
      if (start.position == 0 && plan.last_block(start.image) == blockIdx.x) {
        write_own_slot<Shape>(p, plan, start.image, slot);
      }
      slice.clear_pooled();
    }
    if (stream.done()) break;
    if (steps.has_gradient) {
      slice.fetch(p.grad_encoded, stream.place().image);
      cp_async_wait<0>();
    }
  }

  cp_async_wait<0>();
  if (!pools && !has_grad_scale) return;
  if (has_grad_scale && warp_index() == 0) {
    scratch.totals[blockIdx.x * kFusedCodewords + lane_index()] = grad_scale;
  }
  if (pools && kBackward) add_to_shared_slot(slice, plan, scratch.slots);
  cooperative_groups::this_grid().sync();
  if (has_grad_scale) add_grad_scale(p, plan, scratch.totals);
  if (pools) add_slots<!kBackward>(p, plan, scratch.slots);
}

template <typename Shape>
__global__ void __launch_bounds__(kFusedThreads, Shape::kBlocksPerMultiprocessor)
    fused_kernel(const Params<typename Shape::Element> params, const FusedPlan plan,
                 const FusedScratch scratch) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  run_block<Shape>(params, plan, scratch, shared_address(shared));
#endif
}

}  // namespace encoding_ops::kernels::encoding
