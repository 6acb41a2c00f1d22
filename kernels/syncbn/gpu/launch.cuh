// Chooses the kernel for a sweep (sweep.h), and how many launches of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/syncbn/gpu/short_rows.cuh"
#include "kernels/syncbn/gpu/sweep.cuh"

namespace encoding_ops::kernels::syncbn {

// sweep_kernel, for one pass over the part of a tensor that an indexer covers.
template <typename Pass, typename Indexer>
class SweepLauncher {
  static constexpr auto kKernel = sweep_kernel<Pass, Indexer>;

 public:
  SweepLauncher(const CudaContext& context, const GpuLimits& gpu, const Pass& pass,
                const Indexer& indexer)
      : context_(context),
        gpu_(gpu),
        pass_(pass),
        indexer_(indexer),
        work_{.num_slices = indexer.num_slices(),
              .num_vectors = indexer.num_vectors(),
              .slice_channels = indexer.width() * Indexer::kChannelsPerThread,
              .inputs = std::max(pass.inputs_to_read(), 1),
              .pipeline_depth = kPipelineDepth<Pass>,
              .buffer_bytes = prepare_kernel<kKernel>(context, gpu).dynamic_shared_bytes} {}

  [[nodiscard]] const Workload& work() const { return work_; }
  [[nodiscard]] Schedule fused() const { return schedule_fused(work_, gpu_); }
  [[nodiscard]] Schedule unfused() const { return schedule_unfused(work_, gpu_); }
  [[nodiscard]] int partials_per_channel(const Schedule& schedule) const {
    return schedule.num_splits * indexer_.fold();
  }

  // Returns false, having queued nothing, if a grid barrier needs more of the GPU than there is.
  bool run(const Schedule& schedule, const KernelMode& mode, TotalOf<Pass>* partials) const {
    const LaunchPlan<Indexer> plan = make_plan(schedule, mode);
    const LaunchShape shape{.blocks = schedule.num_groups * schedule.num_splits,
                            .threads = schedule.threads,
                            .shared_bytes = plan.buffer_bytes,
                            .cooperative = mode.has_grid_barrier()};
    return launch(context_, kKernel, shape, pass_, indexer_, plan, partials);
  }

 private:
  [[nodiscard]] LaunchPlan<Indexer> make_plan(const Schedule& schedule,
                                              const KernelMode& mode) const {
    constexpr int kVecSize = ThreadVector<typename Pass::Element>::kLanes;
    const bool vectorized = indexer_.aligned() && pass_.aligned_to(kVectorBytes);
    const int64_t step_vectors = schedule.step_vectors();
    const uint32_t input_bytes = schedule.threads * kVectorBytes;
    const uint32_t stage_bytes = input_bytes * work_.inputs;
    const int circular_stages = std::min(schedule.num_stages, kPipelineDepth<Pass>);
    return {.schedule = schedule,
            .mode = mode,
            .step_vectors = static_cast<int>(step_vectors),
            .full_steps = static_cast<int>(work_.num_vectors / step_vectors),
            .last_step_vectors = static_cast<int>(work_.num_vectors % step_vectors),
            .up = indexer_.stride(step_vectors),
            .down = indexer_.stride(-step_vectors),
            .max_vector_offset = static_cast<Indexer::Offset>(
                vectorized ? pass_.geometry.elements() - kVecSize : -1),
            .input_bytes = input_bytes,
            .stage_bytes = stage_bytes,
            .buffer_bytes = stage_bytes * schedule.num_stages,
            .circular_bytes = stage_bytes * circular_stages,
            .resident_steps = schedule.num_stages - circular_stages};
  }

  const CudaContext& context_;
  const GpuLimits& gpu_;
  const Pass& pass_;
  Indexer indexer_;
  Workload work_;
};

// A tensor's rows. Folding (indexer.h) may leave a few over, which get launches of their own.
template <typename Indexer>
struct Parts {
  Indexer body;
  std::optional<Indexer> tail = {};
};

// Calls visit(parts), with the indexer that suits the tensor.
template <typename T, typename Visit>
void visit_parts(const Geometry& geometry, const GpuLimits& gpu, const Visit& visit) {
  constexpr int kVecSize = ThreadVector<T>::kLanes;
  using Nchw = NchwIndexer<kVecSize, uint32_t>;
  using HugeNchw = NchwIndexer<kVecSize, uint64_t>;
  using Nhwc = NhwcIndexer<kVecSize>;
  if (!geometry.is_nhwc()) {
    if (Nchw::fits(geometry)) return visit(Parts<Nchw>{Nchw(geometry)});
    return visit(Parts<HugeNchw>{HugeNchw(geometry)});
  }
  const auto indexer_of = [&](RowRange rows, int fold) {
    const int64_t vectors_per_row = ceil_div(geometry.channels * fold, kVecSize);
    return Nhwc(geometry.channels, rows, fold,
                choose_width(vectors_per_row, rows.count / fold, gpu));
  };
  const int fold = choose_fold(geometry, kVecSize);
  const int64_t left_over = geometry.rows % fold;
  Parts<Nhwc> parts{indexer_of({0, geometry.rows - left_over}, fold)};
  if (left_over > 0) parts.tail = indexer_of({geometry.rows - left_over, left_over}, 1);
  visit(parts);
}

// The table of partials that summing launches leave for later ones.
template <typename Total>
struct Partials {
  Total* table = nullptr;
  int rows = 0;
};

template <typename Pass, typename Indexer>
Partials<TotalOf<Pass>> sum_parts(const CudaContext& context, const GpuLimits& gpu,
                                  const Pass& pass, const Parts<Indexer>& parts) {
  const SweepLauncher body(context, gpu, pass, parts.body);
  // So the result does not depend on whether a cooperative launch was possible.
  const Schedule schedule =
      pass.maps ? schedule_sums_of(body.fused(), body.work()) : body.unfused();
  const int body_rows = body.partials_per_channel(schedule);
  const int rows = body_rows + (parts.tail ? 1 : 0);
  auto* const table = context.scratch<TotalOf<Pass>>(rows * pass.geometry.channels);
  body.run(schedule, KernelMode{.sums = true, .first_partial = 0}, table);
  if (parts.tail) {
    const SweepLauncher tail(context, gpu, pass, *parts.tail);
    tail.run(tail.unfused(), KernelMode{.sums = true, .first_partial = body_rows}, table);
  }
  return {table, rows};
}

// All that follows summing.
template <typename Pass, typename Indexer>
void finish_parts(const CudaContext& context, const GpuLimits& gpu, const Pass& pass,
                  const Parts<Indexer>& parts, const Partials<TotalOf<Pass>>& partials) {
  KernelMode mode{.partials_to_merge = partials.rows, .maps = pass.maps};
  if (parts.tail && pass.maps) {
    const SweepLauncher tail(context, gpu, pass, *parts.tail);
    tail.run(tail.unfused(), mode, partials.table);
  }
  const SweepLauncher body(context, gpu, pass, parts.body);
  Schedule schedule = body.unfused();
  if (!pass.maps) schedule.num_splits = 1;
  mode.records = true;
  body.run(schedule, mode, partials.table);
}

// Returns false, having queued nothing, if one launch cannot sum and also use the totals.
template <typename Pass, typename Indexer>
bool try_one_launch(const CudaContext& context, const GpuLimits& gpu, const Pass& pass,
                    const Indexer& indexer) {
  const SweepLauncher launcher(context, gpu, pass, indexer);
  const Schedule schedule = pass.maps ? launcher.fused() : launcher.unfused();
  const int rows = launcher.partials_per_channel(schedule);
  KernelMode mode{.sums = true, .maps = pass.maps, .records = true};
  if (rows == 1) return launcher.run(schedule, mode, nullptr);

  // A folded channel has partials in several slices, so one round must take them all.
  const bool fits = schedule.num_groups * schedule.num_splits <= gpu.multiprocessors &&
                    (indexer.fold() == 1 || schedule.num_groups == indexer.num_slices());
  // A cooperative launch waits until other kernels, such as collectives, have left the whole GPU.
  const bool may_precede_exchange = Pass::kOutputs > 0 && !pass.maps;
  if (!fits || !gpu.cooperative_launch || may_precede_exchange || context.shares_gpu())
    return false;
  mode.first_partial = 0;
  mode.partials_to_merge = rows;
  return launcher.run(schedule, mode,
                      context.scratch<TotalOf<Pass>>(rows * pass.geometry.channels));
}

template <typename Pass>
void sweep(const CudaContext& context, const Pass& pass) {
  if (pass.geometry.channels == 0) return;
  const GpuLimits gpu = gpu_limits(context);
  if (try_sweep_short_rows(context, gpu, pass)) return;
  visit_parts<typename Pass::Element>(pass.geometry, gpu, [&](const auto& parts) {
    if (!pass.sums) return finish_parts(context, gpu, pass, parts, {});
    if (!parts.tail && try_one_launch(context, gpu, pass, parts.body)) return;
    finish_parts(context, gpu, pass, parts, sum_parts(context, gpu, pass, parts));
  });
}

// A sweep in which `summing` takes the place of the first half of `pass`.
template <typename SummingPass, typename Pass>
void sweep(const CudaContext& context, const SummingPass& summing, const Pass& pass) {
  const GpuLimits gpu = gpu_limits(context);
  visit_parts<typename Pass::Element>(pass.geometry, gpu, [&](const auto& parts) {
    finish_parts(context, gpu, pass, parts, sum_parts(context, gpu, summing, parts));
  });
}

}  // namespace encoding_ops::kernels::syncbn
