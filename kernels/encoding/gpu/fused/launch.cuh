// Picks and launches the fused kernel's variant for a task.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/aggregate_backward.cuh"
#include "kernels/encoding/gpu/fused/kernel.cuh"

namespace encoding_ops::kernels::encoding {

// All in one allocation, since each costs the host as much as half a launch.
template <typename Traits>
FusedScratch allocate_fused(const CudaContext& context, const Params<typename Traits::Element>& p,
                            const FusedPlan& plan) {
  const bool pools = Steps::of(p).pools;
  const bool pools_x = pools && Steps::of(p).has_weights;
  const int64_t stash = plan.shared.stash_offset == 0 ? Traits::kStashBytes / 4 : 0;
  const int ranges = image_ranges_for(p.sizes);
  const int64_t partials = pools_x ? int64_t{4} * plan.partials * plan.vectors_per_partial
                           : pools && ranges > 1 ? ranges * range_row_size(p.sizes)
                                                 : 0;
  const int64_t totals = pools && !pools_x
                             ? FusedPlan::assignment_totals_offset(p.sizes.images, plan.blocks)
                         : p.grad_scale ? plan.blocks * kFusedCodewords
                                        : 0;
  const int64_t semaphores = pools_x && plan.blocks_per_group > 1 ? plan.partials * kFusedWarps : 0;
  const int64_t words = stash + partials + totals + semaphores;
  if (words == 0) return {};
  float* const start = context.scratch<float>(words);
  return {
      .partials = reinterpret_cast<float4*>(start + stash),
      .totals = start + stash + partials,
      .semaphores = semaphores > 0 ? reinterpret_cast<int*>(start + words - semaphores) : nullptr,
      .stash = start};
}

template <typename Traits>
bool launch_fused(const CudaContext& context, const GpuLimits& gpu,
                  const Params<typename Traits::Element>& params) {
  constexpr auto kKernel = fused_kernel<Traits>;
  constexpr bool kPerImage = !is_backward(Traits::kTask);
  const int capability = prepare_kernel<kKernel>(context, gpu).capability;
  if (capability < 80) return false;
  const std::optional<FusedPlan> plan = plan_fused<Traits>(params.sizes, gpu);
  if (!plan) return false;
  const FusedScratch scratch = allocate_fused<Traits>(context, params, *plan);
  const bool starts_early = capability >= 90;

  if (scratch.semaphores != nullptr) {
    launch(context, clear_kernel<int>, LaunchShape{.blocks = 1, .threads = kFusedThreads},
           scratch.semaphores, plan->partials * kFusedWarps);
  }
  launch(context, kKernel,
         LaunchShape{.blocks = plan->blocks,
                     .threads = kFusedThreads,
                     .shared_bytes = static_cast<size_t>(plan->shared.bytes),
                     .starts_early = starts_early},
         params, *plan, scratch);

  const bool pools = Steps::of(params).pools;
  if constexpr (Traits::kTask == Task::kAggregateBackward) {
    if (pools)
      launch_aggregate_grad_codewords(context, params, *plan, scratch.totals,
                                      reinterpret_cast<float*>(scratch.partials), starts_early);
  } else if (kPerImage ? pools && plan->splits_images() : pools || params.grad_scale) {
    launch(
        context, reduce_blocks_kernel<kPerImage, typename Traits::Element>,
        LaunchShape{.blocks = plan->blocks, .threads = kFusedThreads, .starts_early = starts_early},
        params, *plan, scratch);
  }
  return true;
}

template <Task kTask, bool kExact = false, typename T>
bool launch_task(const CudaContext& context, const GpuLimits& gpu, const Params<T>& params) {
  constexpr bool kAggregates = kTask == Task::kAggregate || kTask == Task::kAggregateBackward;
  if constexpr (std::is_same_v<T, BFloat16> && !kExact &&
                (kAggregates || kTask == Task::kEncodeBackward)) {
    if (params.codewords.is_narrow() && (!params.grad_encoded || params.grad_encoded.is_narrow()) &&
        (!kAggregates || params.given_table.is_narrow())) {
      return launch_task<kTask, true>(context, gpu, params);
    }
  }
  const auto with_slice = [&]<int kSlice>() {
    return params.is_nchw()
               ? launch_fused<FusedTraits<T, kTask, true, kSlice, kExact>>(context, gpu, params)
               : launch_fused<FusedTraits<T, kTask, false, kSlice, kExact>>(context, gpu, params);
  };
  const int64_t slice = ceil_div(params.sizes.features, kFusedWarps);
  if (slice <= 16) return with_slice.template operator()<16>();
  return slice <= 64 && with_slice.template operator()<64>();
}

// The kernel copies the aligned vectors that cover a row. They stay within a tensor only if it
// begins and ends on a vector's boundary.
template <typename T>
bool has_whole_vectors(const Params<T>& p) {
  const auto [images, positions, features, codewords] = p.sizes;
  return is_aligned(p.x.data) && is_aligned(p.x.data + images * positions * features) &&
         codewords * features * sizeof(T) % 16 == 0;
}

template <typename T>
bool run_fused(const CudaContext& context, const GpuLimits& gpu, const Params<T>& params) {
  if (context.portable || params.sizes.codewords > kFusedCodewords || !has_whole_vectors(params))
    return false;
  return with_task(params.task,
                   [&]<Task kTask>() { return launch_task<kTask>(context, gpu, params); });
}

}  // namespace encoding_ops::kernels::encoding
