// Cuts a pooler's work into bands of bins, and gathers those that share a window of the map.
#pragma once

#include <algorithm>
#include <span>
#include <tuple>
#include <vector>

#include "kernels/detection/cpu/window.h"

namespace encoding_ops::kernels::detection::cpu {

// Some rows of one roi's bins, few enough to stay in the cache.
struct Band {
  int roi;
  Span rows;
  int columns;
  Footprint footprint;

  [[nodiscard]] int64_t bins() const { return int64_t{rows.size()} * columns; }
  [[nodiscard]] Extent extent(int64_t channel) const { return {roi, channel, rows, {0, columns}}; }
};

// By plane, and then in their own order. Those that touch no plane come last.
template <typename Pooler>
std::vector<Band> bands_of(const Pooler& pooler, int64_t rois) {
  constexpr int kBins = 1024;
  const int step = std::max(kBins / pooler.columns, 1);
  std::vector<Band> bands;
  for (int roi = 0; roi < rois; ++roi) {
    for (int row = 0; row < pooler.rows; row += step) {
      const Span rows{row, std::min(row + step, pooler.rows)};
      bands.push_back({roi, rows, pooler.columns, pooler.footprint(roi, rows)});
    }
  }
  std::ranges::sort(bands, {}, [](const Band& band) {
    return std::tuple(band.footprint.planes.begin, band.roi, band.rows.begin);
  });
  return bands;
}

inline std::span<const Band> bands_on(std::span<const Band> bands, int plane) {
  const auto plane_of = [](const Band& band) { return band.footprint.planes.begin; };
  const auto before = [&](const Band& band) { return plane_of(band) < plane; };
  const auto not_after = [&](const Band& band) { return plane_of(band) <= plane; };
  return {std::ranges::partition_point(bands, before),
          std::ranges::partition_point(bands, not_after)};
}

// Bands that are served by one copy of their common footprint.
struct Batch {
  std::span<const Band> bands;
  Footprint footprint;

  template <typename T>
  void read(const Pyramid<const T>& maps, int64_t channel, Window<Compute<T>>& window) const {
    if (footprint.pixels() == 0) return;
    const int plane = footprint.planes.begin;
    window.read(maps.levels[plane % maps.count],
                {plane / maps.count, channel, footprint.rows, footprint.columns});
  }
};

inline void add_batches(std::span<const Band> of_one_plane, std::vector<Batch>& batches) {
  Footprint all;
  int64_t pixels_one_by_one = 0;
  for (const Band& band : of_one_plane) {
    all = all.hull(band.footprint);
    pixels_one_by_one += band.footprint.pixels();
  }
  // Once the copy is small beside the work, further bands are better left to another thread.
  constexpr int64_t kBinsPerPixel = 8;
  const int64_t enough_bins = pixels_one_by_one < all.pixels() ? 0 : kBinsPerPixel * all.pixels();
  for (size_t end = 0; end < of_one_plane.size();) {
    const size_t begin = end;
    Footprint footprint;
    for (int64_t bins = 0; bins <= enough_bins && end < of_one_plane.size(); ++end) {
      bins += of_one_plane[end].bins();
      footprint = footprint.hull(of_one_plane[end].footprint);
    }
    batches.push_back({of_one_plane.subspan(begin, end - begin), footprint});
  }
}

inline std::vector<Batch> batches_of(std::span<const Band> bands) {
  std::vector<Batch> batches;
  while (!bands.empty()) {
    const auto of_one_plane = bands_on(bands, bands.front().footprint.planes.begin);
    add_batches(of_one_plane, batches);
    bands = bands.subspan(of_one_plane.size());
  }
  return batches;
}

}  // namespace encoding_ops::kernels::detection::cpu
