// Runs a sweep (sweep.h) on the GPU. schedule.h explains teams and rings.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <cstdint>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/syncbn/gpu/block_merge.cuh"
#include "kernels/syncbn/gpu/short_rows.cuh"
#include "kernels/syncbn/gpu/slot_stream.cuh"

namespace encoding_ops::kernels::syncbn {

// Only the common planar kernels are short of instructions. The others are short of registers.
template <typename Walk, typename Pass, typename Loop>
__device__ __forceinline__ void run_loop(const Pass& pass, const Loop& loop) {
  if constexpr (std::is_same_v<typename Walk::Offset, int32_t>) {
    pass.unswitch(loop);
  } else {
    loop();
  }
}

// Hands each thread the coefficients of its lanes, from those that the channels' owners bring.
template <typename Pack, typename Walk>
__device__ __forceinline__ Coefficients<Pack> share_coefficients(
    const Walk& walk, const ChannelCrew& crew, const Coefficients<typename Pack::Scalar>& owned) {
  constexpr int kPerThread = Walk::kChannelsPerThread;
  // Lane-major, so that a warp's reads fall into different banks.
  __shared__ Coefficients<typename Pack::Scalar> table[Walk::kMaxUnitChannels];
  __syncthreads();
  if (crew.owns()) {
    table[crew.channel() % kPerThread * kSlotsPerCacheLine + crew.channel() / kPerThread] = owned;
  }
  __syncthreads();
  return spread_over_lanes<Pack>(table + (threadIdx.x & (walk.width() - 1)),
                                 kPerThread == 1 ? 0 : kSlotsPerCacheLine);
}

// Totals this block's share of a unit, for the channels' owners.
template <typename Pass, typename Walk>
__device__ __forceinline__ TotalOf<Pass> sum_share(const Pass& pass, const Walk& walk,
                                                   const ChannelCrew& crew,
                                                   SlotStream<Pass, Walk>& stream,
                                                   const Coefficients<typename Pass::Real>& owned) {
  using Real = Pass::Real;
  using Pack = ThreadVector<typename Pass::Element>;
  using Total = TotalOf<Pass>;
  constexpr bool kPlanar = Walk::kChannelsPerThread == 1;

  Coefficients<Pack> c{};
  if constexpr (Total::kNeedsPivot) {
    c.centre = stream.pivot();
  } else {
    c = share_coefficients<Pack>(walk, crew, owned);
  }
  Pack first = 0;
  Pack second = 0;
  int count = stream.steps() * (kPlanar ? Pack::kLanes : 1);
  const auto add = [&](const typename Walk::Cursor& cursor, const Pack* in) {
    Factors<Pack> f = pass.factors(c, in);
    if (kPlanar && !walk.whole(cursor)) {
      const LaneSet lanes = walk.lanes(cursor);
      count -= Pack::kLanes - __popc(lanes.bits);
      f.a = Pack::generate([&](int i) { return lanes.contains(i) ? f.a.get(i) : 0; });
      f.b = Pack::generate([&](int i) { return lanes.contains(i) ? f.b.get(i) : 0; });
    }
    first = first + f.a;
    second = multiply_add(f.a, f.b, second);
  };
  run_loop<Walk>(pass, [&] { stream.for_summing(add); });

  Total mine[Walk::kChannelsPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChannelsPerThread; ++i) {
    mine[i] =
        Total::of(static_cast<Real>(count), c.centre.get(i), kPlanar ? first.sum() : first.get(i),
                  kPlanar ? second.sum() : second.get(i));
  }
  __shared__ Total warp_totals[kMaxThreads / kWarpSize * Walk::kMaxUnitChannels];
  return crew.merge_block(mine, warp_totals);
}

template <typename Pass, typename Walk>
__device__ __forceinline__ void map_share(const Pass& pass, const Walk& walk,
                                          const ChannelCrew& crew, SlotStream<Pass, Walk>& stream,
                                          const Coefficients<typename Pass::Real>& owned,
                                          bool evict_first) {
  using Pack = ThreadVector<typename Pass::Element>;
  const Coefficients<Pack> c = share_coefficients<Pack>(walk, crew, owned);
  const auto map = [&](const typename Walk::Cursor& cursor, const Pack* in) {
    Pack out[Pass::kOutputs];
    pass.map(c, in, out);
#pragma unroll
    for (int k = 0; k < Pass::kOutputs; ++k) {
      if (pass.outputs[k] != nullptr) stream.store(pass.outputs[k], cursor, out[k], evict_first);
    }
  };
  run_loop<Walk>(pass, [&] { stream.for_mapping(map); });
}

// `member_totals` is (units, members, unit channels), if teams have several members.
template <typename Pass, typename Walk>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sweep_kernel(const Pass pass, const Walk walk, const Launch<Walk> launch,
                 TotalOf<Pass>* member_totals) {
  extern __shared__ uint4 rings[];
  const SharedAddress rings_start = shared_address(rings);
  const Duties& duties = launch.duties;
  const int team_size = launch.schedule.team_size;
  const int team = blockIdx.x / team_size;
  const int member = blockIdx.x - team * team_size;
  const ChannelCrew crew(walk.width() * Walk::kChannelsPerThread);
  const bool waits_for_team = duties.sums && duties.gathers > 0;

  for (int64_t round_start = 0; round_start < walk.units(); round_start += launch.schedule.teams) {
    const int64_t turn = round_start + team;
    if (turn >= walk.units()) {
      if (waits_for_team) cooperative_groups::this_grid().sync();
      return;
    }
    // A launch that only maps starts where the one before it ended, which is still in L2.
    const int64_t unit = duties.sums ? turn : walk.units() - 1 - turn;
    const bool has_next_round = turn + launch.schedule.teams < walk.units();
    const int64_t channel = unit * crew.channels() + crew.channel();
    const bool owns_channel = crew.owns() && channel < pass.geometry.channels;

    // Parameters are asked for first, or they would queue behind the data.
    Coefficients<typename Pass::Real> owned{};
    if (owns_channel) owned = pass.load(channel);
    SlotStream<Pass, Walk> stream(pass, walk, launch, unit, member, rings_start);
    TotalOf<Pass> total{};
    if (owns_channel) {
      pass.prepare(owned);
      if (!pass.sums) total = pass.given_total(channel, owned);
    }

    if constexpr (Pass::kSummedInputs > 0) {
      TotalOf<Pass>* team_totals =
          member_totals + unit * max(team_size, duties.gathers) * crew.channels();
      if (duties.sums) total = sum_share(pass, walk, crew, stream, owned);
      if (duties.sums && team_size > 1 && crew.owns()) {
        team_totals[member * crew.channels() + crew.channel()] = total;
      }
      if (waits_for_team) {
        if (has_next_round) stream.prefetch(unit + launch.schedule.teams);
        cooperative_groups::this_grid().sync();
      }
      // A channels-last team may be the whole GPU, with only a few lanes per channel to merge it.
      constexpr int kBatch = Walk::kChannelsPerThread == 1 ? 1 : 9;
      if (duties.gathers > 0) total = crew.merge_rows<kBatch>(team_totals, duties.gathers);
    }
    if (!duties.records) continue;

    if (owns_channel) pass.finish(owned, total);
    if constexpr (Pass::kOutputs > 0) {
      // Only the last round's output can stay in L2 for the next layer; the rest goes first.
      if (duties.maps) map_share(pass, walk, crew, stream, owned, has_next_round);
    }
    if (owns_channel && member == 0) pass.record(channel, owned, total);
  }
}

template <typename Pass, typename Walk>
Launch<Walk> describe_launch(const Pass& pass, const Walk& walk, int inputs,
                             const Schedule& schedule, const Duties& duties) {
  const bool vectors = walk.aligned() && pass.aligned_to(kSlotBytes);
  const uint32_t input_bytes = schedule.threads * kSlotBytes;
  const int cycling = std::min(schedule.ring, kLookahead<Pass>);
  return {
      .schedule = schedule,
      .duties = duties,
      .slots = walk.slots(),
      .up = walk.stride(schedule.threads),
      .down = walk.stride(-schedule.threads),
      .last_vector = static_cast<Walk::Offset>(
          vectors ? pass.geometry.elements() - ThreadVector<typename Pass::Element>::kLanes : -1),
      .input_bytes = input_bytes,
      .step_bytes = input_bytes * inputs,
      .ring_bytes = input_bytes * inputs * schedule.ring,
      .cycle_bytes = input_bytes * inputs * cycling,
      .pinned = schedule.ring - cycling};
}

template <typename Pass, typename Walk>
void sweep_with(const CudaContext& context, const GpuLimits& gpu, const Pass& pass,
                const Walk& walk) {
  constexpr auto kKernel = sweep_kernel<Pass, Walk>;
  const Workload work{.units = walk.units(),
                      .slots = walk.slots(),
                      .unit_channels = walk.width() * Walk::kChannelsPerThread,
                      .inputs = std::max(pass.inputs_to_read(), 1),
                      .lookahead = kLookahead<Pass>,
                      .ring_bytes = prepare_kernel<kKernel>(context, gpu).dynamic_shared_bytes};

  TotalOf<Pass>* member_totals = nullptr;
  const auto run = [&](const Schedule& schedule, const Duties& duties) {
    if (duties.sums && schedule.team_size > 1) {
      member_totals =
          context.scratch<TotalOf<Pass>>(work.units * schedule.team_size * work.unit_channels);
    }
    const Launch<Walk> plan = describe_launch(pass, walk, work.inputs, schedule, duties);
    const LaunchShape shape{.blocks = schedule.teams * schedule.team_size,
                            .threads = schedule.threads,
                            .shared_bytes = plan.ring_bytes,
                            .cooperative = duties.sums && duties.gathers > 0};
    return launch(context, kKernel, shape, pass, walk, plan, member_totals);
  };

  if (pass.sums && pass.maps) {
    const Schedule fused = schedule_fused(work, gpu);
    const int gathered = fused.team_size > 1 ? fused.team_size : 0;
    if ((gathered == 0 || gpu.cooperative_launch) &&
        run(fused, Duties{.sums = true, .gathers = gathered, .maps = true, .records = true})) {
      return;
    }
  }
  Schedule streaming = schedule_streaming(work, gpu);
  if (!pass.sums || streaming.team_size == 1) {
    run(streaming, Duties{.sums = pass.sums, .maps = pass.maps, .records = true});
    return;
  }
  const int members = streaming.team_size;
  // Not before an all_reduce: a cooperative launch would wait for other collectives to leave the
  // GPU.
  if (Pass::kOutputs == 0 && gpu.cooperative_launch &&
      run(streaming, Duties{.sums = true, .gathers = members, .records = true})) {
    return;
  }
  // The end of a launch is the barrier between the members and whoever merges their totals.
  run(streaming, Duties{.sums = true});
  if (!pass.maps) streaming.team_size = 1;
  run(streaming, Duties{.gathers = members, .maps = pass.maps, .records = true});
}

template <typename Pass>
void sweep(const CudaContext& context, const Pass& pass) {
  constexpr int kLanes = ThreadVector<typename Pass::Element>::kLanes;
  const Geometry& geometry = pass.geometry;
  if (geometry.channels == 0) return;
  const GpuLimits gpu = gpu_limits(context);
  if (sweep_short_rows(context, gpu, pass)) return;
  if (geometry.interleaved()) {
    const int width = choose_width(ceil_div(geometry.channels, kLanes), geometry.rows, gpu);
    sweep_with(context, gpu, pass, InterleavedWalk<kLanes>(geometry, width));
  } else if (PlanarWalk<kLanes, uint32_t>::fits(geometry)) {
    sweep_with(context, gpu, pass, PlanarWalk<kLanes, uint32_t>(geometry));
  } else {
    sweep_with(context, gpu, pass, PlanarWalk<kLanes, uint64_t>(geometry));
  }
}

}  // namespace encoding_ops::kernels::syncbn
