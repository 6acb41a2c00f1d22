// The main kernel of a sweep (sweep.h), which launch.cuh launches. For each channel, with a, b and
// map() from the pass:
//
//   total = (Σa, Σab) over the channel,   out = map(coefficients(total), in) for each element
//
// Batch normalization is bound by memory, and the obvious pair of kernels reads its inputs twice.
// This kernel sums and maps in one launch where it can, and between the two it keeps as much of
// the data in shared memory as fits (pipeline.cuh).
//
//   block group   one *slice* of channels (indexer.h) per round; a group may be a single block
//   block         one *split* of the slice: the blocks take blockDim.x vectors in turn
//   thread        one vector in each turn of its block, always of the same channels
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

#include <cstdint>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/syncbn/gpu/block_reduce.cuh"
#include "kernels/syncbn/gpu/pipeline.cuh"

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
    if constexpr (requires { pass.first_factor; }) {
      pipeline.store(pass.first_factor, cursor, f.a, /*evict_first=*/false);
    }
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

// `partials` is a table with a column for each channel. A split writes indexer.fold() rows of it.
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
  const bool needs_grid_sync = mode.has_grid_barrier();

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
    const int64_t column = slice * reducer.channels() + reducer.channel();
    const int64_t channel = indexer.channel_of(column);
    const bool is_leader = reducer.is_leader() && column < indexer.num_columns();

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
      const int64_t channels = pass.geometry.channels;
      // 2. Sum.
      if (mode.sums) total = sum_split(pass, indexer, reducer, pipeline, channel_coefficients);
      // 3. Merge. Without a grid barrier, one launch writes the partials and the next reads them.
      if (mode.first_partial >= 0 && is_leader) {
        partials[mode.first_partial * channels + split * indexer.num_columns() + column] = total;
      }
      if (needs_grid_sync) {
        if (has_next_round) pipeline.prefetch(slice + plan.schedule.num_groups);
        cooperative_groups::this_grid().sync();
      }
      // An NHWC block group may be the whole GPU, while a sub-warp has only a few lanes to merge
      // its partials. Batching their loads hides the latency.
      constexpr int kBatch = Indexer::kChannelsPerThread == 1 ? 1 : 9;
      if (mode.partials_to_merge > 0) {
        total = reducer.merge_rows<kBatch>(partials + channel, channels, mode.partials_to_merge);
      }
    }
    if (!mode.maps && !mode.records) continue;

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
    if (mode.records && is_leader && split == 0 && column == channel) {
      pass.record(channel, channel_coefficients, total);
    }
  }
}

}  // namespace encoding_ops::kernels::syncbn
