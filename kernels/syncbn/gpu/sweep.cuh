// Runs a sweep (sweep.h) on the GPU. For each channel, with a, b and map() from the pass:
//
//   total = (Σa, Σab) over the channel,   out = map(coefficients(total), in) for each element
//
// Batch normalization is bound by memory, and the obvious pair of kernels reads its inputs twice.
// This kernel sums and maps in one launch where it can, and between the two it keeps as much of
// the data in shared memory as fits (pipeline.cuh).
//
//   block group   one *slice* of channels (indexer.h) per round; a group may be a single block
//   block         one *split* of the slice: a contiguous range of its vectors
//   thread        every blockDim.x-th vector of the split, always of the same channels
//   sub-warp      one channel's reduction; its leader holds the channel's total and coefficients
//
// A round has these parts, of which KernelMode selects those that a launch does:
//
//   1. prologue   leaders load their channel's parameters; all threads start their pipelines
//   2. sum        threads accumulate in registers, then the block reduces (block_reduce.cuh)
//   3. merge      if the slice is split, each block writes its partial to global memory, waits at
//                 a grid barrier, and merges all partials of the slice for itself
//   4. map        leaders broadcast the coefficients; threads map their vectors in reverse order
//   5. epilogue   the leaders of split 0 write the per-channel results
//
// Dynamic shared memory holds the pipeline's stages; static shared memory holds a partial for each
// warp and channel, and the coefficients. There are no atomics, so results repeat bit for bit.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <cstdint>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/syncbn/gpu/block_reduce.cuh"
#include "kernels/syncbn/gpu/pipeline.cuh"
#include "kernels/syncbn/gpu/short_rows.cuh"

namespace encoding_ops::kernels::syncbn {

// Unswitching saves instructions but costs registers. That pays only in the NCHW kernel with 32-bit
// offsets, which is limited by its instruction count. The other kernels are short of registers.
template <typename Indexer, typename Pass, typename Loop>
__device__ __forceinline__ void run_main_loop(const Pass& pass, const Loop& loop) {
  if constexpr (std::is_same_v<typename Indexer::Offset, int32_t>) {
    pass.unswitch(loop);
  } else {
    loop();
  }
}

// Sends the leaders' coefficients through shared memory to the threads that hold their channels.
template <typename Vec, typename Indexer>
__device__ __forceinline__ Coefficients<Vec> broadcast_coefficients(
    const Indexer& indexer, const ChannelReducer& reducer,
    const Coefficients<typename Vec::Scalar>& channel_coefficients) {
  constexpr int kPerThread = Indexer::kChannelsPerThread;
  // Indexed [element][vector of the row], which reduces bank conflicts between adjacent lanes.
  __shared__ Coefficients<typename Vec::Scalar> table[Indexer::kMaxSliceChannels];
  __syncthreads();
  if (reducer.is_leader()) {
    table[reducer.channel() % kPerThread * kVectorsPerCacheLine + reducer.channel() / kPerThread] =
        channel_coefficients;
  }
  __syncthreads();
  return vectorize<Vec>(table + (threadIdx.x & (indexer.width() - 1)),
                        kPerThread == 1 ? 0 : kVectorsPerCacheLine);
}

// Reduces this block's split. Each leader gets its channel's partial.
template <typename Pass, typename Indexer>
__device__ __forceinline__ TotalOf<Pass> sum_split(
    const Pass& pass, const Indexer& indexer, const ChannelReducer& reducer,
    VectorPipeline<Pass, Indexer>& pipeline,
    const Coefficients<typename Pass::Real>& channel_coefficients) {
  using Real = Pass::Real;
  using Vec = ThreadVector<typename Pass::Element>;
  using Total = TotalOf<Pass>;
  constexpr bool kNchw = Indexer::kChannelsPerThread == 1;

  Coefficients<Vec> c{};
  if constexpr (Total::kNeedsPivot) {
    c.centre = pipeline.pivot();
  } else {
    c = broadcast_coefficients<Vec>(indexer, reducer, channel_coefficients);
  }
  Vec sum_a = 0;
  Vec sum_ab = 0;
  int count = pipeline.steps() * (kNchw ? Vec::kLanes : 1);
  const auto add = [&](const typename Indexer::Cursor& cursor, const Vec* in) {
    Factors<Vec> f = pass.factors(c, in);
    // In NCHW a vector's elements are added together, so those of other channels must be zeroed.
    if (kNchw && !indexer.is_full(cursor)) {
      const ElementMask mask = indexer.mask(cursor);
      count -= Vec::kLanes - __popc(mask.bits);
      f.a = Vec::generate([&](int i) { return mask.contains(i) ? f.a.get(i) : 0; });
      f.b = Vec::generate([&](int i) { return mask.contains(i) ? f.b.get(i) : 0; });
    }
    sum_a = sum_a + f.a;
    sum_ab = multiply_add(f.a, f.b, sum_ab);
  };
  run_main_loop<Indexer>(pass, [&] { pipeline.sum_loop(add); });

  Total thread_totals[Indexer::kChannelsPerThread];
#pragma unroll
  for (int i = 0; i < Indexer::kChannelsPerThread; ++i) {
    thread_totals[i] =
        Total::of(static_cast<Real>(count), c.centre.get(i), kNchw ? sum_a.sum() : sum_a.get(i),
                  kNchw ? sum_ab.sum() : sum_ab.get(i));
  }
  __shared__ Total warp_totals[kMaxThreads / kWarpSize * Indexer::kMaxSliceChannels];
  return reducer.merge_block(thread_totals, warp_totals);
}

template <typename Pass, typename Indexer>
__device__ __forceinline__ void map_split(
    const Pass& pass, const Indexer& indexer, const ChannelReducer& reducer,
    VectorPipeline<Pass, Indexer>& pipeline,
    const Coefficients<typename Pass::Real>& channel_coefficients, bool evict_first) {
  using Vec = ThreadVector<typename Pass::Element>;
  const Coefficients<Vec> c = broadcast_coefficients<Vec>(indexer, reducer, channel_coefficients);
  const auto map = [&](const typename Indexer::Cursor& cursor, const Vec* in) {
    Vec out[Pass::kOutputs];
    pass.map(c, in, out);
#pragma unroll
    for (int k = 0; k < Pass::kOutputs; ++k) {
      if (pass.outputs[k] != nullptr) pipeline.store(pass.outputs[k], cursor, out[k], evict_first);
    }
  };
  run_main_loop<Indexer>(pass, [&] { pipeline.map_loop(map); });
}

// `partials` is (slices, splits, channels of a slice). It is unused if slices are not split.
template <typename Pass, typename Indexer>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sweep_kernel(const Pass pass, const Indexer indexer, const LaunchPlan<Indexer> plan,
                 TotalOf<Pass>* partials) {
  extern __shared__ uint4 buffer[];
  const SharedAddress buffer_start = shared_address(buffer);
  const KernelMode& mode = plan.mode;
  const int num_splits = plan.schedule.num_splits;
  const int group = blockIdx.x / num_splits;
  const int split = blockIdx.x - group * num_splits;
  const ChannelReducer reducer(indexer.width() * Indexer::kChannelsPerThread);
  const bool needs_grid_sync = mode.sums && mode.partials_to_merge > 0;

  for (int64_t round_start = 0; round_start < indexer.num_slices();
       round_start += plan.schedule.num_groups) {
    const int64_t work_index = round_start + group;
    if (work_index >= indexer.num_slices()) {
      // This group has no slice in the last round, but the barrier counts every block.
      if (needs_grid_sync) cooperative_groups::this_grid().sync();
      return;
    }
    // A launch that only maps takes the slices in reverse, since the last ones that the summing
    // launch read may still be in L2.
    const int64_t slice = mode.sums ? work_index : indexer.num_slices() - 1 - work_index;
    const bool has_next_round = work_index + plan.schedule.num_groups < indexer.num_slices();
    const int64_t channel = slice * reducer.channels() + reducer.channel();
    const bool is_leader = reducer.is_leader() && channel < pass.geometry.channels;

    // 1. Prologue. Load the parameters first, or they would queue behind the pipeline's copies.
    Coefficients<typename Pass::Real> channel_coefficients{};
    if (is_leader) channel_coefficients = pass.load(channel);
    VectorPipeline<Pass, Indexer> pipeline(pass, indexer, plan, slice, split, buffer_start);
    TotalOf<Pass> total{};
    if (is_leader) {
      pass.prepare(channel_coefficients);
      if (!pass.sums) total = pass.given_total(channel, channel_coefficients);
    }

    if constexpr (Pass::kSummedInputs > 0) {
      TotalOf<Pass>* slice_partials =
          partials + slice * max(num_splits, mode.partials_to_merge) * reducer.channels();
      // 2. Sum.
      if (mode.sums) total = sum_split(pass, indexer, reducer, pipeline, channel_coefficients);
      // 3. Merge. Without a grid barrier, one launch writes the partials and the next reads them.
      if (mode.sums && num_splits > 1 && reducer.is_leader()) {
        slice_partials[split * reducer.channels() + reducer.channel()] = total;
      }
      if (needs_grid_sync) {
        if (has_next_round) pipeline.prefetch(slice + plan.schedule.num_groups);
        cooperative_groups::this_grid().sync();
      }
      // An NHWC block group may be the whole GPU, while a sub-warp has only a few lanes to merge
      // its partials. Batching their loads hides the latency.
      constexpr int kBatch = Indexer::kChannelsPerThread == 1 ? 1 : 9;
      if (mode.partials_to_merge > 0) {
        total = reducer.merge_rows<kBatch>(slice_partials, mode.partials_to_merge);
      }
    }
    if (!mode.records) continue;

    // 4. Map.
    if (is_leader) pass.finish(channel_coefficients, total);
    if constexpr (Pass::kOutputs > 0) {
      // Only the last round's output can stay in L2 for the next layer, so earlier rounds store
      // with the evict-first policy.
      if (mode.maps) {
        map_split(pass, indexer, reducer, pipeline, channel_coefficients, has_next_round);
      }
    }
    // 5. Epilogue.
    if (is_leader && split == 0) pass.record(channel, channel_coefficients, total);
  }
}

template <typename Pass, typename Indexer>
LaunchPlan<Indexer> plan_launch(const Pass& pass, const Indexer& indexer, int inputs,
                                const Schedule& schedule, const KernelMode& mode) {
  const bool vectorized = indexer.aligned() && pass.aligned_to(kVectorBytes);
  const uint32_t input_bytes = schedule.threads * kVectorBytes;
  const int circular_stages = std::min(schedule.num_stages, kPipelineDepth<Pass>);
  return {.schedule = schedule,
          .mode = mode,
          .num_vectors = indexer.num_vectors(),
          .up = indexer.stride(schedule.threads),
          .down = indexer.stride(-schedule.threads),
          .max_vector_offset = static_cast<Indexer::Offset>(
              vectorized ? pass.geometry.elements() - ThreadVector<typename Pass::Element>::kLanes
                         : -1),
          .input_bytes = input_bytes,
          .stage_bytes = input_bytes * inputs,
          .buffer_bytes = input_bytes * inputs * schedule.num_stages,
          .circular_bytes = input_bytes * inputs * circular_stages,
          .resident_steps = schedule.num_stages - circular_stages};
}

// Runs the pass in one launch if it can, else in two.
template <typename Pass, typename Indexer>
void sweep_with(const CudaContext& context, const GpuLimits& gpu, const Pass& pass,
                const Indexer& indexer) {
  constexpr auto kKernel = sweep_kernel<Pass, Indexer>;
  const Workload work{.num_slices = indexer.num_slices(),
                      .num_vectors = indexer.num_vectors(),
                      .slice_channels = indexer.width() * Indexer::kChannelsPerThread,
                      .inputs = std::max(pass.inputs_to_read(), 1),
                      .pipeline_depth = kPipelineDepth<Pass>,
                      .buffer_bytes = prepare_kernel<kKernel>(context, gpu).dynamic_shared_bytes};

  TotalOf<Pass>* partials = nullptr;
  const auto run = [&](const Schedule& schedule, const KernelMode& mode) {
    if (mode.sums && schedule.num_splits > 1) {
      partials = context.scratch<TotalOf<Pass>>(work.num_slices * schedule.num_splits *
                                                work.slice_channels);
    }
    const LaunchPlan<Indexer> plan = plan_launch(pass, indexer, work.inputs, schedule, mode);
    const LaunchShape shape{.blocks = schedule.num_groups * schedule.num_splits,
                            .threads = schedule.threads,
                            .shared_bytes = plan.buffer_bytes,
                            .cooperative = mode.sums && mode.partials_to_merge > 0};
    return launch(context, kKernel, shape, pass, indexer, plan, partials);
  };

  if (pass.sums && pass.maps) {
    const Schedule fused = schedule_fused(work, gpu);
    const int partials_to_merge = fused.num_splits > 1 ? fused.num_splits : 0;
    if ((partials_to_merge == 0 || gpu.cooperative_launch) &&
        run(fused, KernelMode{.sums = true,
                              .partials_to_merge = partials_to_merge,
                              .maps = true,
                              .records = true})) {
      return;
    }
  }
  Schedule unfused = schedule_unfused(work, gpu);
  if (!pass.sums || unfused.num_splits == 1) {
    run(unfused, KernelMode{.sums = pass.sums, .maps = pass.maps, .records = true});
    return;
  }
  const int num_splits = unfused.num_splits;
  // A pass without outputs can still sum and merge in one cooperative launch. The sums before an
  // all_reduce do not: a cooperative launch would wait for other collectives to leave the GPU.
  if (Pass::kOutputs == 0 && gpu.cooperative_launch &&
      run(unfused, KernelMode{.sums = true, .partials_to_merge = num_splits, .records = true})) {
    return;
  }
  // Two launches: the end of the first takes the place of the grid barrier.
  run(unfused, KernelMode{.sums = true});
  if (!pass.maps) unfused.num_splits = 1;
  run(unfused, KernelMode{.partials_to_merge = num_splits, .maps = pass.maps, .records = true});
}

template <typename Pass>
void sweep(const CudaContext& context, const Pass& pass) {
  constexpr int kVecSize = ThreadVector<typename Pass::Element>::kLanes;
  const Geometry& geometry = pass.geometry;
  if (geometry.channels == 0) return;
  const GpuLimits gpu = gpu_limits(context);
  if (try_sweep_short_rows(context, gpu, pass)) return;
  if (geometry.is_nhwc()) {
    const int width = choose_width(ceil_div(geometry.channels, kVecSize), geometry.rows, gpu);
    sweep_with(context, gpu, pass, NhwcIndexer<kVecSize>(geometry, width));
  } else if (NchwIndexer<kVecSize, uint32_t>::fits(geometry)) {
    sweep_with(context, gpu, pass, NchwIndexer<kVecSize, uint32_t>(geometry));
  } else {
    sweep_with(context, gpu, pass, NchwIndexer<kVecSize, uint64_t>(geometry));
  }
}

}  // namespace encoding_ops::kernels::syncbn
