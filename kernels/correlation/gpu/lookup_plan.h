// Chooses the tiles of local_correlation's kernels.
#pragma once

#include "kernels/core/dtypes.h"
#include "kernels/correlation/gpu/knob.h"
#include "kernels/correlation/gpu/tiling.h"

namespace encoding_ops::kernels::correlation {

// A kernel with few tiles also divides the channels among its blocks.
struct ChannelRanges {
  int channels;
  int length = channels;
  int count = 1;

  template <typename T>
  static ChannelRanges filling(const GpuLimits& gpu, int64_t channels, int64_t tiles) {
    const int64_t steps = ceil_div(channels, kStepChannels<T>);
    const int64_t wanted = clamp(knob("RANGES", 2) * gpu.multiprocessors / tiles, 1, steps);
    const int64_t length = ceil_div(steps, wanted) * kStepChannels<T>;
    return {static_cast<int>(channels), static_cast<int>(length),
            static_cast<int>(ceil_div(channels, length))};
  }
};

// What a warp tells the block about its group's next pass.
struct GroupNote {
  static constexpr int kBytes = 32;
};

struct LookupSizes {
  int64_t images;
  Point frame;  // of the map that is tiled
  int64_t channels;
  int window;
};

struct LookupPlan {
  BlockPlan block;
  TileGrid grid;
  ChannelRanges ranges;
  int part;      // the side of the largest part of a window that a pass takes
  int box_side;  // of a square box that certainly fits, and even

  [[nodiscard]] int64_t blocks(int64_t images) const {
    return images * grid.per_image() * ranges.count;
  }
};

namespace detail {

// The flow decides how many slots a block needs, so it gets as many as fit.
template <typename T>
std::optional<LookupPlan> plan_with(const LookupSizes& sizes, const GpuLimits& gpu,
                                    const Tiling& tiling, int part, bool gathers) {
  const Point extent = tiling.extent();
  const TileGrid grid(ceil_div(sizes.frame.y, extent.y), ceil_div(sizes.frame.x, extent.x));
  const int64_t tiles = sizes.images * grid.per_image();
  const ChannelRanges ranges = gathers ? ChannelRanges::filling<T>(gpu, sizes.channels, tiles)
                                       : ChannelRanges{static_cast<int>(sizes.channels)};
  const int budget = shared_budget(gpu, tiles * ranges.count);

  constexpr int kRealBytes = sizeof(Compute<T>);
  SharedNeeds needs{
      .slots = 0,
      .steps = ceil_div(ranges.length, kStepChannels<T>),
      .note_bytes = kWarps * GroupNote::kBytes,
      .partial_bytes = gathers ? kPartialBytes<T> : 0,
      .table_bytes = gathers ? 0 : kRealBytes * part * part * table_pitch(tiling.pixels())};
  const int64_t fixed = SharedLayout::kSources + needs.note_bytes + needs.partial_bytes;
  needs.slots = std::min<int64_t>((budget - fixed) / (slot_pitch(1) + int{sizeof(int)}) - 2,
                                  kWarps * kListPerWarp);
  const auto shared = SharedLayout::of(needs, budget);

  const int64_t listed = needs.slots - (gathers ? 0 : tiling.pixels());
  int side = 32;
  while (side * side > std::min<int64_t>(listed, tiling.longest_list())) side -= 2;
  if (!shared || side < part) return {};
  return LookupPlan{{tiling, *shared, static_cast<int>(listed)}, grid, ranges, part, side};
}

}  // namespace detail

// For the kernels that tile the first map. A smooth flow spreads a group's windows over 3 to 6
// more pixels each way; where it is more, the group takes several passes.
template <typename T>
LookupPlan plan_lookup(const LookupSizes& sizes, const GpuLimits& gpu, bool gathers) {
  constexpr int kSpread = 6;
  constexpr Tiling kTilings[] = {{3, 4, 2}, {3, 3, 2}, {2, 3, 2}, {2, 2, 2}};
  for (int part = std::min(sizes.window, 32 - kSpread);; part -= 2) {
    for (const Tiling& tiling : kTilings) {
      if (const int k = knob(gathers ? "LB" : "LF", 0)) {
        if (k != 1000 + tiling.log2_height * 100 + tiling.log2_width * 10 + tiling.log2_group_width) continue;
        return *detail::plan_with<T>(sizes, gpu, tiling, part, gathers);
      }
      const auto plan = detail::plan_with<T>(sizes, gpu, tiling, part, gathers);
      if (plan && plan->box_side >= part + kSpread) return *plan;
    }
  }
}

// For the kernel that tiles the second map, with 2 x 2 groups.
template <typename T>
LookupPlan plan_visitors(const LookupSizes& sizes, const GpuLimits& gpu) {
  return *detail::plan_with<T>(sizes, gpu, {3, 3, 2}, 0, true);
}

}  // namespace encoding_ops::kernels::correlation
