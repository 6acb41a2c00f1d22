// Picks and launches the fused kernel's variant for a task.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/kernel.cuh"
#include "kernels/encoding/gpu/fused/share_totals.cuh"

namespace encoding_ops::kernels::encoding {

template <typename Shape>
bool launch_fused(const CudaContext& context, const GpuLimits& gpu,
                  const Params<typename Shape::Element>& params) {
  constexpr auto kKernel = fused_kernel<Shape>;
  const int capability = prepare_kernel<kKernel>(context, gpu).capability;
  if (capability < 80) return false;
  const std::optional<FusedPlan> plan = plan_fused<Shape>(params.sizes, gpu);
  if (!plan) return false;

  LaunchShape shape{.blocks = plan->blocks,
                    .threads = kFusedThreads,
                    .shared_bytes = static_cast<size_t>(plan->shared_bytes)};
  FusedScratch scratch{};
  const bool pools = Steps::of(params).pools;
  const bool has_share_totals = pools && Shape::kTask == Task::kAggregateBackward;
  if (has_share_totals) {
    scratch.totals =
        context.scratch<float>(FusedPlan::share_totals_at(params.sizes.images, plan->blocks));
  } else if (pools || params.grad_scale) {
    const int64_t vectors = pools ? int64_t{plan->slots} * plan->slot_vectors : 0;
    scratch.slots = context.scratch<float4>(vectors + plan->blocks * kFusedCodewords / 4);
    scratch.totals = reinterpret_cast<float*>(scratch.slots + vectors);
    shape.cooperative = true;
  }
  if (!launch(context, kKernel, shape, params, *plan, scratch)) return false;
  if (has_share_totals) {
    add_share_totals(context, params, *plan, scratch.totals, /*starts_early=*/capability >= 90);
  }
  return true;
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

// The kernel copies the aligned 16-byte chunks that hold a row, and must stay within each tensor.
template <typename T>
bool has_whole_chunks(const Params<T>& p) {
  const auto [images, positions, features, codewords] = p.sizes;
  return is_aligned(p.x.data) && is_aligned(p.x.data + images * positions * features) &&
         codewords * features * sizeof(T) % 16 == 0;
}

template <typename T>
bool run_fused(const CudaContext& context, const GpuLimits& gpu, const Params<T>& params) {
  if (!gpu.cooperative_launch || params.sizes.codewords > kFusedCodewords ||
      !has_whole_chunks(params))
    return false;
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
