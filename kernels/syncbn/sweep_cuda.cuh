// Runs a sweep (sweep.h) on the GPU. schedule.h explains teams and rings.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <cstdint>

#include "kernels/core/launch.cuh"
#include "kernels/syncbn/block_merge.cuh"
#include "kernels/syncbn/slot_stream.cuh"

namespace encoding_ops::kernels::syncbn {

template <typename Pass>
using TotalOf = Pass::template Total<typename Pass::Real>;

// Hands each thread the coefficients of its lanes. Thread c brings those of the unit's channel c.
template <typename Pack, typename Walk>
__device__ __forceinline__ Coefficients<Pack> share_coefficients(
    const Walk& walk, const Coefficients<typename Pack::Scalar>& owned) {
  constexpr int kPerThread = Walk::kChannelsPerThread;
  // Lane-major, so that a warp's reads fall into different banks.
  __shared__ Coefficients<typename Pack::Scalar> table[Walk::kMaxUnitChannels];
  __syncthreads();
  if (threadIdx.x < walk.width() * kPerThread) {
    table[threadIdx.x % kPerThread * kSlotsPerCacheLine + threadIdx.x / kPerThread] = owned;
  }
  __syncthreads();
  return spread_over_lanes<Pack>(table + (threadIdx.x & (walk.width() - 1)),
                                 kPerThread == 1 ? 0 : kSlotsPerCacheLine);
}

// Totals this block's share of a unit. Thread c gets the result for channel c.
template <typename Pass, typename Walk>
__device__ __forceinline__ TotalOf<Pass> sum_share(const Pass& pass, const Walk& walk,
                                                   const SlotStream<Pass, Walk>& stream,
                                                   const Coefficients<typename Pass::Real>& owned,
                                                   TotalOf<Pass>* shared) {
  using Real = Pass::Real;
  using Pack = Lanes<typename Pass::Element>;
  using Total = TotalOf<Pass>;
  constexpr bool kPlanar = Walk::kChannelsPerThread == 1;

  Coefficients<Pack> c{};
  if constexpr (!Total::kNeedsPivot) c = share_coefficients<Pack>(walk, owned);
  Pack first = 0;
  Pack second = 0;
  int64_t count = 0;
  stream.for_summing([&](const Slot& slot, const Pack* in) {
    if (Total::kNeedsPivot && count == 0) {
      c.centre = in[0];
      if constexpr (kPlanar) {
        Real pivot = in[0].get(0);
#pragma unroll
        for (int i = 1; i < Pack::kLanes; ++i) pivot = i == slot.begin ? in[0].get(i) : pivot;
        c.centre = pivot;
      }
    }
    Factors<Pack> f = pass.factors(c, in);
    if (kPlanar && slot.end - slot.begin < Pack::kLanes) {
#pragma unroll
      for (int i = 0; i < Pack::kLanes; ++i) {
        if (i >= slot.begin && i < slot.end) continue;
        f.a.set(i, 0);
        f.b.set(i, 0);
      }
    }
    first = first + f.a;
    second = multiply_add(f.a, f.b, second);
    count += kPlanar ? slot.end - slot.begin : 1;
  });

  Total mine[Walk::kChannelsPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChannelsPerThread; ++i) {
    mine[i] =
        Total::of(static_cast<Real>(count), c.centre.get(i), kPlanar ? first.sum() : first.get(i),
                  kPlanar ? second.sum() : second.get(i));
  }
  return merge_columns(mine, walk.width(), shared);
}

// Merges a team's (members, channels) totals. Thread c gets the result for channel c.
template <typename Total>
__device__ __forceinline__ Total gather_team(const Total* totals, int members, int channels,
                                             Total* shared) {
  Total mine[1] = {};
#pragma unroll 6
  for (int i = threadIdx.x; i < members * channels; i += blockDim.x) {
    mine[0] = merge(mine[0], totals[i]);
  }
  return merge_columns(mine, channels, shared);
}

template <typename Pass, typename Walk>
__device__ __forceinline__ void map_share(const Pass& pass, const SlotStream<Pass, Walk>& stream,
                                          const Coefficients<Lanes<typename Pass::Element>>& c) {
  using Pack = Lanes<typename Pass::Element>;
  stream.for_mapping([&](const Slot& slot, const Pack* in) {
    Pack out[Pass::kOutputs];
    pass.map(c, in, out);
#pragma unroll
    for (int k = 0; k < Pass::kOutputs; ++k) {
      if (pass.outputs[k] != nullptr) stream.store(pass.outputs[k], slot, out[k]);
    }
  });
}

// `member_totals` is (units, team size, unit channels), if teams have several members.
template <typename Pass, typename Walk>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sweep_kernel(const Pass pass, const Walk walk, const Launch launch,
                 TotalOf<Pass>* member_totals) {
  using Total = TotalOf<Pass>;
  extern __shared__ uint4 rings[];
  // A row per warp, or per 64 threads when the row is that wide.
  __shared__ Total merging[kMaxThreads / kWarpSize * Walk::kMaxUnitChannels];

  const int team_size = launch.schedule.team_size;
  const int member = blockIdx.x % team_size;
  const int unit_channels = walk.width() * Walk::kChannelsPerThread;
  const bool waits_for_team = launch.sums && launch.gathers > 0;

  for (int64_t round_start = 0; round_start < walk.units(); round_start += launch.schedule.teams) {
    const int64_t turn = round_start + blockIdx.x / team_size;
    if (turn >= walk.units()) {
      if (waits_for_team) cooperative_groups::this_grid().sync();
      return;
    }
    // A launch that only maps starts where the one before it ended, which is still in L2.
    const int64_t unit = launch.sums ? turn : walk.units() - 1 - turn;
    const SlotStream<Pass, Walk> stream(pass, walk, launch, unit, member, rings);

    const int64_t channel = unit * unit_channels + threadIdx.x;
    const bool owns_channel = threadIdx.x < unit_channels && channel < pass.geometry.channels;
    Coefficients<typename Pass::Real> owned{};
    Total total{};
    if (owns_channel) {
      owned = pass.prepare(channel);
      if (!pass.sums) total = pass.given_total(channel);
    }

    if constexpr (Pass::kSummedInputs > 0) {
      Total* team_totals = member_totals + unit * max(team_size, launch.gathers) * unit_channels;
      if (launch.sums) total = sum_share(pass, walk, stream, owned, merging);
      if (launch.sums && team_size > 1 && threadIdx.x < unit_channels) {
        team_totals[member * unit_channels + threadIdx.x] = total;
      }
      if (waits_for_team) {
        const int64_t next_unit = unit + launch.schedule.teams;
        if (next_unit < walk.units()) stream.prefetch(next_unit);
        cooperative_groups::this_grid().sync();
      }
      if (launch.gathers > 0)
        total = gather_team(team_totals, launch.gathers, unit_channels, merging);
    }
    if (!launch.records) continue;

    if (owns_channel) pass.finish(owned, total);
    if constexpr (Pass::kOutputs > 0) {
      if (launch.maps) {
        map_share(pass, stream, share_coefficients<Lanes<typename Pass::Element>>(walk, owned));
      }
    }
    if (owns_channel && member == 0) pass.record(channel, owned, total);
  }
}

template <typename Pass>
bool all_aligned(const Pass& pass) {
  const auto aligned = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % kSlotBytes == 0;
  };
  return std::ranges::all_of(pass.inputs, aligned) && std::ranges::all_of(pass.outputs, aligned);
}

template <typename Pass, typename Walk>
void sweep_with(const CudaContext& context, const GpuLimits& gpu, const Pass& pass,
                const Walk& walk) {
  constexpr auto kKernel = sweep_kernel<Pass, Walk>;
  const int needed = pass.maps ? Pass::kInputs : Pass::kSummedInputs;
  const int present = static_cast<int>(std::count_if(
      pass.inputs, pass.inputs + needed, [](const void* data) { return data != nullptr; }));
  const Workload work{.units = walk.units(),
                      .slots = walk.slots(),
                      .unit_channels = walk.width() * Walk::kChannelsPerThread,
                      .inputs = std::max(present, 1),
                      .lookahead = kLookahead<Pass>,
                      .ring_bytes = unlock_shared_memory<kKernel>(context, gpu)};

  TotalOf<Pass>* member_totals = nullptr;
  const auto run = [&](Launch plan) {
    const Schedule& schedule = plan.schedule;
    plan.inputs = work.inputs;
    plan.aligned = walk.aligned() && all_aligned(pass);
    plan.k_hint = knob("K_HINT", 1);
    plan.k_store = knob("K_STORE", 0);
    plan.k_prefetch = knob("K_PREFETCH", 6);
    if (plan.sums && schedule.team_size > 1) {
      member_totals =
          context.scratch<TotalOf<Pass>>(work.units * schedule.team_size * work.unit_channels);
    }
    const LaunchShape shape{
        .blocks = schedule.teams * schedule.team_size,
        .threads = schedule.threads,
        .shared_bytes = size_t{kSlotBytes} * schedule.ring * work.inputs * schedule.threads,
        .cooperative = plan.sums && plan.gathers > 0};
    return launch(context, kKernel, shape, pass, walk, plan, member_totals);
  };

  if (pass.sums && pass.maps && !knob("K_SPLIT", 0)) {
    const Schedule fused = schedule_fused(work, gpu);
    const int gathered = fused.team_size > 1 ? fused.team_size : 0;
    if ((gathered == 0 || gpu.cooperative_launch) && run({.schedule = fused,
                                                          .sums = true,
                                                          .gathers = gathered,
                                                          .maps = true,
                                                          .records = true})) {
      return;
    }
  }
  Schedule streaming = schedule_streaming(work, gpu);
  if (!pass.sums || streaming.team_size == 1) {
    run({.schedule = streaming, .sums = pass.sums, .maps = pass.maps, .records = true});
    return;
  }
  // The end of a launch is the barrier between the members and whoever merges their totals.
  const int members = streaming.team_size;
  run({.schedule = streaming, .sums = true});
  if (!pass.maps) streaming.team_size = 1;
  run({.schedule = streaming, .gathers = members, .maps = pass.maps, .records = true});
}

template <typename Pass>
void sweep(const CudaContext& context, const Pass& pass) {
  constexpr int kLanes = Lanes<typename Pass::Element>::kLanes;
  const Geometry& geometry = pass.geometry;
  if (geometry.channels == 0) return;
  const GpuLimits gpu = gpu_limits(context);
  if (geometry.interleaved()) {
    const int width = choose_width(ceil_div(geometry.channels, kLanes), geometry.rows, gpu);
    sweep_with(context, gpu, pass, InterleavedWalk<kLanes>(geometry, width));
  } else {
    sweep_with(context, gpu, pass, PlanarWalk<kLanes>(geometry));
  }
}

}  // namespace encoding_ops::kernels::syncbn
