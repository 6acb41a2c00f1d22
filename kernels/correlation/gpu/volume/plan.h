// Chooses the tiles of the volume's kernels, and cuts up a patch that is too large for them.
#pragma once

#include <limits>

#include "kernels/core/dtypes.h"
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/volume/tiling.h"

namespace encoding_ops::kernels::correlation {

// With a dilated patch, only pixels a multiple of the dilation apart have overlapping windows. So a
// tile lies on one such lattice, where the patch is dense, and the lattices' tiles alternate.
struct Lattices {
  int size;
  int spacing;
  int count;
  Divisor by_spacing;
  Divisor by_count;

  explicit Lattices(const Axis& axis)
      : size(static_cast<int>(axis.size)),
        spacing(static_cast<int>(axis.patch == 1 ? 1 : axis.patch_dilation)),
        count(std::min(size, spacing)),
        by_spacing(spacing),
        by_count(count) {}

  [[nodiscard]] int64_t points() const { return ceil_div(size, spacing); }
  [[nodiscard]] int64_t tiles(int extent) const { return count * ceil_div(points(), extent); }

  [[nodiscard]] ENCODING_HOST_DEVICE int first_pixel(int tile, int extent) const {
    const auto along = static_cast<int>(tile / by_count);
    return tile - along * count + along * extent * spacing;
  }
  // How many points of a lattice through `from` lie before `pixel`, counting from there.
  [[nodiscard]] ENCODING_HOST_DEVICE int points_before(int pixel, int from) const {
    return pixel > from ? static_cast<int>((int64_t{pixel - from} + spacing - 1) / by_spacing) : 0;
  }
};

struct VolumeSizes {
  Lattices y;
  Lattices x;
  int64_t images;  // twice, for two gradients
  int64_t channels;
  bool backward;
  bool packed;
  int element_bytes;  // in the table
};

struct VolumePlan {
  BlockPlan block;
  Point window;  // the largest part of the patch that a launch may take
  TileGrid grid;
  // With few tiles, the gradients' channels are divided among blocks too.
  int ranges;
  int range_channels;
};

namespace detail {

// Rough cycles on one multiprocessor. Only their order matters.
template <typename T>
double block_cycles(const VolumeSizes& sizes, const Tiling& tiling, Point window, Point region,
                    int64_t list, int64_t steps) {
  constexpr double kPerBundleAndStep = sizeof(T) == 2 ? 25 : 60;
  constexpr double kPerBundle = 60;
  const auto bundles = static_cast<double>(tiling.groups() * ceil_div(list, kBundle));
  // A row of a plane wastes parts of the sectors at its ends.
  const auto moving = [](Point extent, bool planar) {
    return 2.0 * extent.y * (extent.x + (planar ? 32 / int{sizeof(T)} : 0));
  };
  const double per_step = moving(region, !sizes.packed) + bundles * kPerBundleAndStep +
                          moving(tiling.extent(), sizes.backward || !sizes.packed);
  const double table = moving(tiling.extent(), true) * window.y * window.x / kStepChannels<T>;
  return static_cast<double>(steps) * per_step + bundles * kPerBundle + table;
}

template <typename T>
std::optional<VolumePlan> best_tiling(const VolumeSizes& sizes, const GpuLimits& gpu,
                                      Point window) {
  std::optional<VolumePlan> best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const TableShape table(tiling, window);
    if (table.list_length > tiling.longest_list()) return;

    const TileGrid grid(sizes.y.tiles(tiling.extent().y), sizes.x.tiles(tiling.extent().x));
    const int64_t tiles = sizes.images * grid.per_image();
    const int64_t all_steps = ceil_div(sizes.channels, kStepChannels<T>);
    const int64_t steps =
        sizes.backward ? ceil_div(all_steps, std::max<int64_t>(gpu.multiprocessors / tiles, 1))
                       : all_steps;
    const int64_t ranges = ceil_div(all_steps, steps);
    const int64_t blocks = tiles * ranges;

    const Point covered = tiling.extent() + window - Point{1, 1};
    const Point region{static_cast<int>(std::min<int64_t>(covered.y, sizes.y.points())),
                       static_cast<int>(std::min<int64_t>(covered.x, sizes.x.points()))};
    const int slots = region.y * region.x + (sizes.backward ? 0 : tiling.pixels());
    const SharedNeeds needs{
        .slots = slots,
        .steps = steps,
        .partial_bytes = sizes.backward ? kPartialBytes<T> : 0,
        .table_bytes =
            round_up(int64_t{table.elements(tiling.groups())} * sizes.element_bytes, kVectorBytes)};
    // Two blocks share a multiprocessor's work, and wait at the same time. One cannot keep it busy.
    constexpr int64_t kWaitingCycles = 8000;
    const int64_t in_turn = ceil_div(blocks, gpu.multiprocessors);
    double cycles = static_cast<double>(ceil_div(in_turn, 2) * kWaitingCycles) +
                    std::max(static_cast<double>(in_turn), 1.5) *
                        block_cycles<T>(sizes, tiling, window, region, table.list_length, steps);
    auto shared = SharedLayout::of(needs, shared_budget(gpu, blocks));
    if (!shared) {  // a block on its own has nothing to hide its waits behind
      shared = SharedLayout::of(needs, gpu.shared_bytes_per_block);
      cycles *= 1.5;
    }
    if (!shared || cycles >= least) return;
    least = cycles;
    best = {{tiling, *shared},
            window,
            grid,
            static_cast<int>(ranges),
            static_cast<int>(steps * kStepChannels<T>)};
  };

  for (int log2_group_width = 2; log2_group_width <= 4; ++log2_group_width) {
    for (int log2_down = 0; log2_down <= 3; ++log2_down) {
      for (int log2_across = 0; log2_down + log2_across <= 3; ++log2_across) {
        consider(
            {4 - log2_group_width + log2_down, log2_group_width + log2_across, log2_group_width});
      }
    }
  }
  return best;
}

}  // namespace detail

// A launch takes at most `most_entries` of the patch. A single entry always fits.
template <typename T>
VolumePlan plan_volume(const VolumeSizes& sizes, const GpuLimits& gpu, Point patch,
                       int64_t most_entries) {
  most_entries = std::min<int64_t>(most_entries, int64_t{kWarps} * kListPerWarp);
  for (Point window = patch;;) {
    if (int64_t{window.y} * window.x <= most_entries) {
      if (const auto plan = detail::best_tiling<T>(sizes, gpu, window)) return *plan;
    }
    int& longer = window.y >= window.x ? window.y : window.x;
    longer = (longer + 1) / 2;
  }
}

}  // namespace encoding_ops::kernels::correlation
