// Picks and launches the fused kernel's variant for a task.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/encoding/fused/kernel.cuh"
#include "kernels/encoding/fused/share_totals.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Shape>
bool launch_fused(const CudaContext& context, const GpuLimits& gpu,
                  const Params<typename Shape::Element>& params) {
  constexpr auto kKernel = fused_kernel<Shape>;
  const int capability = prepare_kernel<kKernel>(context, gpu).capability;
  if (capability < 80) return false;
  const std::optional<FusedPlan> plan = plan_fused<Shape>(params.sizes, gpu);
  if (!plan) return false;

  const auto launch_with = [&](const FusedScratch& scratch) {
    return launch(context, kKernel,
                  {.blocks = plan->blocks,
                   .threads = kFusedThreads,
                   .shared_bytes = static_cast<size_t>(plan->shared_bytes),
                   .cooperative = scratch.slots != nullptr},
                  params, *plan, scratch);
  };
  const bool pools = Steps::of(params).pools;
  if (!pools && !params.grad_scale) return launch_with({});
  if (Shape::kTask == Task::kAggregateBackward) {
    float* const totals =
        context.scratch<float>(FusedPlan::share_totals_at(params.sizes.images, plan->blocks));
    launch_with({.slots = nullptr, .totals = totals});
    add_share_totals(context, params, *plan, totals, /*starts_early=*/capability >= 90);
    return true;
  }
  const int64_t vectors = pools ? int64_t{plan->slots} * plan->slot_vectors : 0;
  float4* const slots = context.scratch<float4>(vectors + plan->blocks * kFusedCodewords / 4);
  return launch_with({.slots = slots, .totals = reinterpret_cast<float*>(slots + vectors)});
}

template <Task kTask, bool kExact = false, typename T>
bool run_task(const CudaContext& context, const GpuLimits& gpu, const Params<T>& params) {
  constexpr bool kAggregates = kTask == Task::kAggregate || kTask == Task::kAggregateBackward;
  if constexpr (std::is_same_v<T, BFloat16> && !kExact &&
                (kAggregates || kTask == Task::kEncodeBackward)) {
    if (params.codewords.is_narrow() && (!params.grad_encoded || params.grad_encoded.is_narrow()) &&
        (!kAggregates || params.given_table.is_narrow())) {
      return run_task<kTask, true>(context, gpu, params);
    }
  }
  const auto with_slice = [&]<int kSlice>() {
    return params.planar()
               ? launch_fused<FusedShape<T, kTask, true, kSlice, kExact>>(context, gpu, params)
               : launch_fused<FusedShape<T, kTask, false, kSlice, kExact>>(context, gpu, params);
  };
  const int64_t slice = ceil_div(params.sizes.features, kFusedWarps);
  if (slice <= 16) return with_slice.template operator()<16>();
  return slice <= 64 && with_slice.template operator()<64>();
}

template <typename T>
bool run_fused(const CudaContext& context, const GpuLimits& gpu, const Params<T>& params) {
  if (!gpu.cooperative_launch || params.sizes.codewords > kFusedCodewords) return false;
  switch (params.task) {
    case Task::kEncode:
      return run_task<Task::kEncode>(context, gpu, params);
    case Task::kEncodeBackward:
      return run_task<Task::kEncodeBackward>(context, gpu, params);
    case Task::kScaledL2:
      return run_task<Task::kScaledL2>(context, gpu, params);
    case Task::kScaledL2Backward:
      return run_task<Task::kScaledL2Backward>(context, gpu, params);
    case Task::kAggregate:
      return run_task<Task::kAggregate>(context, gpu, params);
    case Task::kAggregateBackward:
      return run_task<Task::kAggregateBackward>(context, gpu, params);
  }
  return false;
}

}  // namespace encoding_ops::kernels::encoding
