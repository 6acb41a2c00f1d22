// Decides how a sweep is spread over a GPU. Host code only.
//
// A *team* of blocks works on a unit (walk.h), each *member* on its share of the slots. Each thread
// streams its slots through a private ring in shared memory, so what the ring still holds after
// summing is mapped without a second read.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <optional>

#include "kernels/core/gpu/limits.h"
#include "kernels/core/integer.h"
#include "kernels/syncbn/gpu/walk.h"

namespace encoding_ops::kernels::syncbn {

inline constexpr int kMaxThreads = 512;

// What is to be scheduled.
struct Workload {
  int64_t units = 0;
  int64_t slots = 0;      // per unit
  int unit_channels = 1;  // a block needs a thread for each
  int inputs = 1;         // tensors in the ring
  int lookahead = 1;      // copies in flight per thread and input; the shortest ring
  int ring_bytes = 0;     // shared memory that one block may use for rings
};

struct Schedule {
  int threads = 0;
  int ring = 0;  // slots per thread and input
  int team_size = 1;
  int64_t teams = 0;  // each takes every teams-th unit
  int64_t share = 0;  // slots per member
};

namespace detail {

inline int power_of_two_floor(int64_t value) {
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(value)));
}

// Slots of all inputs that fit one block's rings.
inline int64_t ring_capacity(const Workload& work) {
  return work.ring_bytes / (kSlotBytes * work.inputs);
}

inline Schedule make_schedule(const Workload& work, int64_t teams, int64_t team_size,
                              int64_t max_threads, int64_t max_ring) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 30;
  constexpr int64_t kSlotsPerThread = 12;  // fewer do not repay the thread's part in merging
  const int64_t share = round_up(ceil_div(work.slots, team_size), kSlotsPerCacheLine);
  const int64_t wanted =
      std::min({share / kSlotsPerThread, max_threads, ring_capacity(work) / work.lookahead});
  const int threads = std::max({power_of_two_floor(wanted), kWarpSize, work.unit_channels});
  const int64_t ring =
      std::min({ceil_div(share, threads), ring_capacity(work) / threads, max_ring});
  return {.threads = threads,
          .ring = static_cast<int>(std::max<int64_t>(ring, 1)),
          .team_size = static_cast<int>(team_size),
          .teams = std::min(teams, kMaxBlocks / team_size),
          .share = share};
}

// The least work that is worth a second block, which costs a trip through global memory.
inline constexpr int64_t kMinShare = 2048;

}  // namespace detail

// For summing and mapping in one launch. Teams of several blocks wait for each other, so they get
// one block per multiprocessor and take as many units per round as the chip can hold.
inline Schedule schedule_fused(const Workload& work, const GpuLimits& gpu) {
  const int64_t capacity =
      std::max<int64_t>(detail::ring_capacity(work) / kMaxThreads, 1) * kMaxThreads;
  const int64_t blocks_to_hold_unit = clamp(ceil_div(work.slots, capacity), 1, gpu.multiprocessors);
  // Channels-last units share their rows, and reading parts of rows is slower than reading twice.
  const int64_t teams_that_fit =
      gpu.multiprocessors / (work.unit_channels > 1 ? 1 : blocks_to_hold_unit);
  const int64_t teams = ceil_div(work.units, ceil_div(work.units, teams_that_fit));
  const int64_t team_size = clamp(work.slots / detail::kMinShare, 1, gpu.multiprocessors / teams);
  const bool fills_gpu_alone = blocks_to_hold_unit == 1 && 2 * work.units >= gpu.multiprocessors;
  if (team_size == 1 || fills_gpu_alone) {
    return detail::make_schedule(work, work.units, 1, kMaxThreads, work.slots);
  }
  return detail::make_schedule(work, teams, team_size, kMaxThreads, work.slots);
}

// For a launch that only sums or only maps. Its blocks are independent and pin nothing.
inline Schedule schedule_streaming(const Workload& work, const GpuLimits& gpu) {
  const int64_t team_size = clamp(work.slots / detail::kMinShare, 1,
                                  std::max<int64_t>(gpu.multiprocessors / work.units, 1));
  // Two blocks on a multiprocessor cover each other's start and end.
  const int threads = work.units > gpu.multiprocessors ? kMaxThreads / 2 : kMaxThreads;
  return detail::make_schedule(work, work.units, team_size, threads, work.lookahead);
}

// Slots side by side in a channels-last unit. A cache line is best, but a small tensor does better
// with narrower units that give each multiprocessor one of its own.
inline int choose_width(int64_t slots_per_row, int64_t rows, const GpuLimits& gpu) {
  constexpr int kNarrowest = 2;  // one 32-byte sector
  const int widest = static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(slots_per_row, kSlotsPerCacheLine))));
  for (int width = widest; width >= kNarrowest; width /= 2) {
    if (rows * width < 2 * detail::kMinShare) return width;
    if (slots_per_row / width >= gpu.multiprocessors) break;
  }
  return widest;
}

// NCHW rows as short as 7x7 rarely start on a slot. A *strip* of adjacent channels does, and is
// `columns` slots wide. A block takes one strip, with a thread for each column of each band of
// rows.
struct Strip {
  static constexpr int kMaxChannels = 8;

  int channels = 0;
  int columns = 0;
  int bands = 0;  // band b has every bands-th row from b on
  int threads = 0;
};

// Empty if strips do not tile the tensor, fill the GPU or fit a block's shared memory.
inline std::optional<Strip> choose_strip(const Geometry& geometry, int lanes, int inputs,
                                         int shared_bytes, const GpuLimits& gpu) {
  constexpr int kRowsPerThread = 7;
  const int64_t length = geometry.length;
  // A slot spans two channels at most, and one warp covers the slots of a channel's row.
  if (length % lanes == 0 || length < lanes || length / lanes + 2 > kWarpSize) return {};
  // Strips that fill whole 32-byte sectors are faster still.
  const int sector = 2 * lanes;
  const int channels =
      std::min(sector / static_cast<int>(std::gcd(length, sector)), Strip::kMaxChannels);
  const int columns = static_cast<int>(channels * length / lanes);
  if (geometry.channels % channels != 0 || geometry.channels / channels < gpu.multiprocessors ||
      geometry.rows == 0 || geometry.rows * columns * inputs * kSlotBytes > shared_bytes / 2) {
    return {};
  }
  const int bands = static_cast<int>(
      std::min<int64_t>(ceil_div(geometry.rows, kRowsPerThread), kMaxThreads / columns));
  // Each channel needs a warp to merge it.
  const int64_t warps = std::max<int64_t>(ceil_div(int64_t{columns} * bands, kWarpSize), channels);
  return Strip{channels, columns, bands, static_cast<int>(warps * kWarpSize)};
}

}  // namespace encoding_ops::kernels::syncbn
