// Picks and launches the fused kernel's variant for a task.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/aggregate_backward.cuh"
#include "kernels/encoding/gpu/fused/kernel.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Traits>
bool launch_fused(const CudaContext& context, const GpuLimits& gpu,
                  const Params<typename Traits::Element>& params) {
  constexpr auto kKernel = fused_kernel<Traits>;
  const int capability = prepare_kernel<kKernel>(context, gpu).capability;
  if (capability < 80) return false;
  const std::optional<FusedPlan> plan = plan_fused<Traits>(params.sizes, gpu);
  if (!plan) return false;

  LaunchShape shape{.blocks = plan->blocks,
                    .threads = kFusedThreads,
                    .shared_bytes = static_cast<size_t>(plan->shared_bytes)};
  FusedScratch scratch{};
  const bool pools = Steps::of(params).pools;
  const bool has_second_kernel = pools && Traits::kTask == Task::kAggregateBackward;
  if (has_second_kernel) {
    scratch.totals = context.scratch<float>(
        FusedPlan::assignment_totals_offset(params.sizes.images, plan->blocks));
  } else if (pools || params.grad_scale) {
    const int64_t vectors = pools ? int64_t{plan->partials} * plan->vectors_per_partial : 0;
    scratch.partials = context.scratch<float4>(vectors + plan->blocks * kFusedCodewords / 4);
    scratch.totals = reinterpret_cast<float*>(scratch.partials + vectors);
    shape.cooperative = true;
  }
  if (!launch(context, kKernel, shape, params, *plan, scratch)) return false;
  if (has_second_kernel) {
    launch_aggregate_grad_codewords(context, params, *plan, scratch.totals,
                                    /*starts_early=*/capability >= 90);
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
  if (!gpu.cooperative_launch || params.sizes.codewords > kFusedCodewords ||
      !has_whole_vectors(params))
    return false;
  switch (params.task) {
    case Task::kEncode:
      return launch_task<Task::kEncode>(context, gpu, params);
    case Task::kEncodeBackward:
      return launch_task<Task::kEncodeBackward>(context, gpu, params);
    case Task::kScaledL2:
      return launch_task<Task::kScaledL2>(context, gpu, params);
    case Task::kScaledL2Backward:
      return launch_task<Task::kScaledL2Backward>(context, gpu, params);
    case Task::kAggregate:
      return launch_task<Task::kAggregate>(context, gpu, params);
    case Task::kAggregateBackward:
      return launch_task<Task::kAggregateBackward>(context, gpu, params);
  }
  return false;
}

}  // namespace encoding_ops::kernels::encoding
