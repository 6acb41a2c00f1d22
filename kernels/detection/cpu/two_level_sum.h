// Two-level summation, which keeps a map's gradient from drifting (drift.h) where very many bins
// land on one pixel. The window's sums are flushed into totals at intervals, and restart from zero.
#pragma once

#include <functional>

#include "kernels/core/drift.h"
#include "kernels/detection/cpu/schedule.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Real>
class TwoLevelSum {
 public:
  explicit TwoLevelSum(Window<Real>& map) : map_(&map), totals_(map.context(), map.block()) {}

  // Call this after adding the band to the map. Taps are assumed to cover its footprint evenly.
  void after_band(const Band& band) {
    if (band.footprint.pixels() == 0) return;
    constexpr int kTaps = 4;
    terms_ += ceil_div(kTaps * band.bins(), band.footprint.pixels());
    touched_ = touched_.hull(band.footprint);
    if (terms_ < kPlainTerms) return;
    if (totals_.data() == nullptr) {
      totals_.move_to(map_->extent());
      totals_.clear();
    }
    flush(*map_, totals_, touched_.rows, touched_.columns);
    terms_ = 0;
    touched_ = {};
  }

  // Adds the totals back to the map.
  void restore() {
    if (totals_.data() != nullptr) {
      flush(totals_, *map_, map_->extent().rows, map_->extent().columns);
    }
  }

 private:
  static void flush(Window<Real>& from, Window<Real>& to, Span rows, Span columns) {
    for (int y = rows.begin; y < rows.end; ++y) {
      const std::span<Real> values(from.at(y, columns.begin), from.at(y, columns.end));
      Real* const sums = to.at(y, columns.begin);
      std::transform(values.begin(), values.end(), sums, sums, std::plus<>());
      std::ranges::fill(values, Real{0});
    }
  }

  Window<Real>* map_;
  Window<Real> totals_;
  // Since the last flush: an estimate of the most terms that one pixel got, and the pixels touched.
  int64_t terms_ = 0;
  Footprint touched_;
};

}  // namespace encoding_ops::kernels::detection::cpu
