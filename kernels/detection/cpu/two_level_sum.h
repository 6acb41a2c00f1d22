// Two-level summation, which keeps a map's gradient from drifting (drift.h) where very many bins
// land on one pixel. The window's sums are flushed into totals at intervals, and restart from zero.
#pragma once

#include <utility>

#include "kernels/core/drift.h"
#include "kernels/detection/cpu/schedule.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Real>
class TwoLevelSum {
 public:
  TwoLevelSum(Window<Real>& map, std::span<const Band> bands)
      : map_(&map), bands_(bands), totals_(map.context(), map.block()) {}

  // Call this after adding the band to the map. Taps are assumed to cover its footprint evenly.
  void after_band(const Band& band) {
    constexpr int kTaps = 4;
    terms_ += ceil_div(kTaps * band.bins(), band.footprint.pixels());
    touched_ = touched_.hull(band.footprint);
    if (terms_ < kPlainTerms) return;
    if (totals_.data() == nullptr) {
      const Footprint bounds = hull_of(bands_);
      totals_.move_to({0, 0, bounds.rows, bounds.columns}, map_->channels());
      totals_.clear();
    }
    flush(*map_, totals_, touched_.rows, touched_.columns);
    terms_ = 0;
    touched_ = {};
  }

  // Adds the totals back to the map.
  void restore() {
    if (totals_.data() != nullptr) {
      flush(totals_, *map_, totals_.extent().rows, totals_.extent().columns);
    }
  }

 private:
  static void flush(Window<Real>& from, Window<Real>& to, Span rows, Span columns) {
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = columns.begin; x < columns.end; ++x) {
        Real* const values = from.at(y, x);
        Real* const sums = to.at(y, x);
        for (int c = 0; c < from.channels(); ++c) {
          sums[c * to.channel_pitch()] += std::exchange(values[c * from.channel_pitch()], 0);
        }
      }
    }
  }

  Window<Real>* map_;
  std::span<const Band> bands_;
  Window<Real> totals_;
  // Since the last flush: an estimate of the most terms that one pixel got, and the pixels touched.
  int64_t terms_ = 0;
  Footprint touched_;
};

}  // namespace encoding_ops::kernels::detection::cpu
