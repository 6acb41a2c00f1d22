// Chooses the tiling of the volume's kernels with a cost model, and divides a patch that is too
// large for one launch.
#pragma once

#include <limits>

#include "kernels/core/dtypes.h"
#include "kernels/correlation/correlation.h"
#include "kernels/correlation/gpu/volume/tiling.h"

namespace encoding_ops::kernels::correlation {

// One axis of the frame, as interleaved lattices. With a dilated patch, only pixels a multiple of
// the dilation apart have overlapping windows. So a tile takes its pixels from one such lattice, on
// which the patch is dense. Consecutive tiles belong to different lattices.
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
  // How many of the points from, from + spacing, ... lie before `pixel`.
  [[nodiscard]] ENCODING_HOST_DEVICE int points_before(int pixel, int from) const {
    return pixel > from ? static_cast<int>((int64_t{pixel - from} + spacing - 1) / by_spacing) : 0;
  }
};

struct VolumeSizes {
  Lattices y;
  Lattices x;
  int64_t images;  // doubled if both gradients are computed
  int64_t channels;
  bool backward;
  bool nhwc;          // both maps are compact NHWC
  int element_bytes;  // in the staging buffer
};

struct VolumePlan {
  BlockPlan block;
  Point window;  // the largest part of the patch that a launch may take
  TileGrid grid;
  // With too few tiles to fill the GPU, the backward kernel also divides the channels among blocks.
  int channel_chunks;
  int chunk_channels;
};

namespace detail {

// Estimates the cycles of one block. The figure only serves to rank tilings.
template <typename T>
double block_cycles(const VolumeSizes& sizes, const Tiling& tiling, Point window, Point footprint,
                    int64_t keys, int64_t steps) {
  constexpr double kPerKeyChunkAndStep = sizeof(T) == 2 ? 25 : 60;
  constexpr double kPerKeyChunk = 60;
  const auto key_chunks = static_cast<double>(tiling.subtiles() * ceil_div(keys, kChunkKeys));
  // In NCHW, each row of pixels wastes part of a 32-byte sector at either end.
  const auto transfer = [](Point extent, bool is_nchw) {
    return 2.0 * extent.y * (extent.x + (is_nchw ? 32 / int{sizeof(T)} : 0));
  };
  const double per_step = transfer(footprint, !sizes.nhwc) + key_chunks * kPerKeyChunkAndStep +
                          transfer(tiling.extent(), sizes.backward || !sizes.nhwc);
  const double staging = transfer(tiling.extent(), true) * window.y * window.x / kStepChannels<T>;
  return static_cast<double>(steps) * per_step + key_chunks * kPerKeyChunk + staging;
}

template <typename T>
std::optional<VolumePlan> best_tiling(const VolumeSizes& sizes, const GpuLimits& gpu,
                                      Point window) {
  std::optional<VolumePlan> best;
  double min_cycles = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const StagingShape staging(tiling, window);
    if (staging.list_length > tiling.max_keys()) return;

    const TileGrid grid(sizes.y.tiles(tiling.extent().y), sizes.x.tiles(tiling.extent().x));
    const int64_t tiles = sizes.images * grid.per_image();
    const int64_t all_steps = ceil_div(sizes.channels, kStepChannels<T>);
    const int64_t steps =
        sizes.backward ? ceil_div(all_steps, std::max<int64_t>(gpu.multiprocessors / tiles, 1))
                       : all_steps;
    const int64_t channel_chunks = ceil_div(all_steps, steps);
    const int64_t blocks = tiles * channel_chunks;

    const Point covered = tiling.extent() + window - Point{1, 1};
    const Point footprint{static_cast<int>(std::min<int64_t>(covered.y, sizes.y.points())),
                          static_cast<int>(std::min<int64_t>(covered.x, sizes.x.points()))};
    const int smem_rows = footprint.y * footprint.x + (sizes.backward ? 0 : tiling.pixels());
    const SharedNeeds needs{
        .smem_rows = smem_rows,
        .steps = steps,
        .partial_bytes = sizes.backward ? kPartialBytes<T> : 0,
        .staging_bytes = round_up(
            int64_t{staging.elements(tiling.subtiles())} * sizes.element_bytes, kVectorBytes)};
    // Two resident blocks overlap their latencies, but share the throughput. One block alone cannot
    // saturate a multiprocessor, so it is charged as 1.5.
    constexpr int64_t kLatencyCycles = 8000;
    const int64_t blocks_per_sm = ceil_div(blocks, gpu.multiprocessors);
    double cycles =
        static_cast<double>(ceil_div(blocks_per_sm, 2) * kLatencyCycles) +
        std::max(static_cast<double>(blocks_per_sm), 1.5) *
            block_cycles<T>(sizes, tiling, window, footprint, staging.list_length, steps);
    auto shared = SharedLayout::of(needs, shared_budget(gpu, blocks));
    if (!shared) {  // with an occupancy of one block, nothing hides the latency
      shared = SharedLayout::of(needs, gpu.shared_bytes_per_block);
      cycles *= 1.5;
    }
    if (!shared || cycles >= min_cycles) return;
    min_cycles = cycles;
    best = {{tiling, *shared},
            window,
            grid,
            static_cast<int>(channel_chunks),
            static_cast<int>(steps * kStepChannels<T>)};
  };

  for (int log2_subtile_width = 2; log2_subtile_width <= 4; ++log2_subtile_width) {
    for (int log2_down = 0; log2_down <= 3; ++log2_down) {
      for (int log2_across = 0; log2_down + log2_across <= 3; ++log2_across) {
        consider({4 - log2_subtile_width + log2_down, log2_subtile_width + log2_across,
                  log2_subtile_width});
      }
    }
  }
  return best;
}

}  // namespace detail

// Halves the window until a tiling fits and it has at most `max_entries`. This ends, since a window
// of one entry always fits.
template <typename T>
VolumePlan plan_volume(const VolumeSizes& sizes, const GpuLimits& gpu, Point patch,
                       int64_t max_entries) {
  max_entries = std::min<int64_t>(max_entries, int64_t{kWarps} * kKeysPerWarp);
  for (Point window = patch;;) {
    if (int64_t{window.y} * window.x <= max_entries) {
      if (const auto plan = detail::best_tiling<T>(sizes, gpu, window)) return *plan;
    }
    int& longer = window.y >= window.x ? window.y : window.x;
    longer = (longer + 1) / 2;
  }
}

}  // namespace encoding_ops::kernels::correlation
