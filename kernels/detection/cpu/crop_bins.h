// The arithmetic of roi_crop on one band (schedule.h), between a window of the map and a window of
// the band's bins.
#pragma once

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/detection/cpu/crop_taps.h"
#include "kernels/detection/cpu/pixel.h"

namespace encoding_ops::kernels::detection::cpu {

// Calls visit(taps, the values of their first bin) for all of a window's bins.
template <typename Real, typename Visit>
void for_each_run_of(const RoiCrop<Real>& pooler, const Window<Real>& bins, const Visit& visit) {
  const CpuContext& context = bins.context();
  const Extent& extent = bins.extent();
  GridValues<Real>::for_each_run(context, pooler, extent.batch_index, extent.rows,
                                 [&](const GridValues<Real>& grid, int64_t first) {
                                   visit(CropTaps<Real>(context, pooler, grid),
                                         bins.data() + first * bins.block());
                                 });
}

template <typename Real>
void crop_forward(const RoiCrop<Real>& pooler, const Window<Real>& map, Window<Real>& bins) {
  for_each_run_of(pooler, bins, [&](const CropTaps<Real>& taps, Real* first_bin) {
    with_access(map, [&]<typename Access>(const Access access) {
      const auto pixels = map.pixels();
      for (int64_t i = 0, end = taps.size(); i < end; ++i) {
        typename Access::Pixel sum;
        taps.for_each_tap(i, [&](int /*tap*/, int y, int x, Real weight) {
          sum.add(access.load(pixels.at(y, x)), weight);
        });
        sum.store(first_bin + i * Access::Pixel::kChannels);
      }
    });
  });
}

// A grid can put many points on one pixel and spread the rest widely, which TwoLevelSum's estimate
// misses. So one bin in 1,024 is a probe (partial_sums.h). A golden-ratio sequence picks the
// probes, so that no regular grid can avoid them.
template <typename Real>
void crop_backward(const RoiCrop<Real>& pooler, const Window<Real>& bins, Window<Real>& map,
                   PartialSums<Real>& partial_sums) {
  constexpr uint32_t kProbeBelow = uint32_t{1} << 22;
  uint32_t phase = hash32(hash32(bins.extent().batch_index + 1) + bins.extent().rows.begin);
  for_each_run_of(pooler, bins, [&](const CropTaps<Real>& taps, const Real* first_bin) {
    with_access(map, [&]<typename Access>(const Access access) {
      const auto pixels = map.pixels();
      for (int64_t i = 0, end = taps.size(); i < end; ++i) {
        const typename Access::Pixel gradient(first_bin + i * Access::Pixel::kChannels);
        taps.for_each_tap(i, [&](int /*tap*/, int y, int x, Real weight) {
          if (weight != 0) add_to(access, pixels.at(y, x), gradient, weight);
        });
      }
    });
    for (int64_t i = 0; i < taps.size(); ++i) {
      phase += kGoldenRatio;
      if (phase >= kProbeBelow) continue;
      taps.for_each_tap(i, [&](int /*tap*/, int y, int x, Real weight) {
        for (int c = 0; c < map.channels(); ++c) {
          partial_sums.check(weight * first_bin[i * bins.block() + c],
                             map.at(y, x)[c * map.channel_pitch()]);
        }
      });
    }
  });
}

// The gradient of the grid sums over all channels. The first block of channels starts each sum, and
// the others add to it.
template <typename Real>
void crop_grid_backward(const RoiCrop<Real>& pooler, const Window<Real>& map,
                        const Window<Real>& bins, const View<Real, 4>& grad_grid) {
  const Extent extent = bins.extent();
  int row = extent.rows.begin;
  int column = 0;
  for_each_run_of(pooler, bins, [&](const CropTaps<Real>& taps, const Real* first_bin) {
    Real dots[4][kMaxRunLength];
    with_access(map, [&]<typename Access>(const Access access) {
      const auto pixels = map.pixels();
      for (int64_t i = 0, end = taps.size(); i < end; ++i) {
        const typename Access::Pixel gradient(first_bin + i * Access::Pixel::kChannels);
        taps.for_each_tap(i, [&](int tap, int y, int x, Real /*weight*/) {
          dots[tap][i] = gradient.dot(access.load(pixels.at(y, x)));
        });
      }
    });
    for (int64_t i = 0; i < taps.size(); ++i) {
      unrolled<2>([&](int axis) {
        Real& sum = grad_grid(extent.batch_index, row, column, axis);
        if (extent.channel == 0) sum = 0;
        if (!taps.is_on_map(i)) return;
        sum += taps.point(i).gradient(axis, {dots[0][i], dots[1][i], dots[2][i], dots[3][i]});
      });
      if (++column < extent.columns.end) continue;
      column = 0;
      ++row;
    }
  });
}

}  // namespace encoding_ops::kernels::detection::cpu
