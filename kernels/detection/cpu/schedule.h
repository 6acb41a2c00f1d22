// Cuts a pooler's work into bands of bins, and groups the bands that share a window of the map.
#pragma once

#include <algorithm>
#include <span>
#include <tuple>
#include <vector>

#include "kernels/detection/cpu/crop_taps.h"
#include "kernels/detection/cpu/window.h"

namespace encoding_ops::kernels::detection::cpu {

// A *band* is some rows of one roi's bins, few enough to stay in the cache.
struct Band {
  int roi;
  Span rows;
  int columns;
  Footprint footprint;

  [[nodiscard]] int64_t bins() const { return int64_t{rows.size()} * columns; }
  [[nodiscard]] Extent extent(int64_t channel) const { return {roi, channel, rows, {0, columns}}; }
};

// crop_taps.h has the overload for roi_crop.
template <typename Pooler>
Footprint footprint_of(const CpuContext& /*context*/, const Pooler& pooler, int roi, Span rows) {
  return pooler.footprint(roi, rows);
}

// All bands, sorted by plane, roi and row. Those that touch no plane come last.
template <typename Pooler>
std::span<const Band> bands_of(const CpuContext& context, const Pooler& pooler, int64_t rois) {
  constexpr int kBinsPerBand = 1024;
  constexpr int kRoisPerThread = 256;
  const int step = std::max(kBinsPerBand / pooler.columns, 1);
  const int64_t per_roi = ceil_div(pooler.rows, step);
  const std::span<Band> bands(context.scratch<Band>(rois * per_roi), rois * per_roi);
  context.parallel_for(rois, ceil_div(kRoisPerThread, per_roi), [&](int64_t begin, int64_t end) {
    // Only AVX2 code rounds without calling the C library.
    for_best_instruction_set<float>(context, [&](auto /*vector*/) {
      Band* band = &bands[begin * per_roi];
      for (auto roi = static_cast<int>(begin); roi < end; ++roi) {
        for (int row = 0; row < pooler.rows; row += step) {
          const Span rows{row, std::min(row + step, pooler.rows)};
          *band++ = {roi, rows, pooler.columns, footprint_of(context, pooler, roi, rows)};
        }
      }
    });
  });
  const auto key = [](const Band& band) {
    return std::tuple(band.footprint.planes.begin, band.roi, band.rows.begin);
  };
  if (!std::ranges::is_sorted(bands, {}, key)) std::ranges::sort(bands, {}, key);
  return bands;
}

inline Footprint hull_of(std::span<const Band> bands) {
  Footprint bounds;
  for (const Band& band : bands) bounds = bounds.hull(band.footprint);
  return bounds;
}

inline std::span<const Band> bands_on(std::span<const Band> bands, int plane) {
  const auto plane_of = [](const Band& band) { return band.footprint.planes.begin; };
  const auto before = [&](const Band& band) { return plane_of(band) < plane; };
  const auto not_after = [&](const Band& band) { return plane_of(band) <= plane; };
  return {std::ranges::partition_point(bands, before),
          std::ranges::partition_point(bands, not_after)};
}

// Bands of one plane that read one window: the hull of their footprints.
struct BandGroup {
  std::span<const Band> bands;
  Footprint footprint;

  template <typename T>
  void open(const Pyramid<const T>& maps, int64_t channel, bool in_place,
            Window<Compute<T>>& window) const {
    if (footprint.pixels() == 0) return;
    const int plane = footprint.planes.begin;
    const View<const T, 4>& map = maps.levels[plane % maps.count];
    const Extent extent{plane / maps.count, channel, footprint.rows, footprint.columns};
    if constexpr (std::is_same_v<T, Compute<T>>) {
      if (in_place) return window.refer_to(map, extent);
    }
    window.read(map, extent);
  }
};

inline void add_groups(std::span<const Band> plane_bands, std::vector<BandGroup>& groups) {
  const Footprint bounds = hull_of(plane_bands);
  int64_t separate_pixels = 0;
  for (const Band& band : plane_bands) separate_pixels += band.footprint.pixels();
  // If the footprints are sparse, a shared window would copy more than separate ones, so each band
  // is a group. Otherwise a group ends once its copy is small beside its work, which leaves more
  // tasks for other threads.
  constexpr int64_t kBinsPerPixel = 8;
  const int64_t bins_per_group =
      separate_pixels < bounds.pixels() ? 0 : kBinsPerPixel * bounds.pixels();
  for (size_t end = 0; end < plane_bands.size();) {
    const size_t begin = end;
    Footprint footprint;
    for (int64_t bins = 0; bins <= bins_per_group && end < plane_bands.size(); ++end) {
      bins += plane_bands[end].bins();
      footprint = footprint.hull(plane_bands[end].footprint);
    }
    groups.push_back({plane_bands.subspan(begin, end - begin), footprint});
  }
}

inline std::vector<BandGroup> group_bands(std::span<const Band> bands) {
  std::vector<BandGroup> groups;
  while (!bands.empty()) {
    const auto plane_bands = bands_on(bands, bands.front().footprint.planes.begin);
    add_groups(plane_bands, groups);
    bands = bands.subspan(plane_bands.size());
  }
  return groups;
}

}  // namespace encoding_ops::kernels::detection::cpu
