// Keeps the gradient of a map from drifting (drift.h) where very many bins land on one pixel. Such
// sums are set aside now and then, and start again from zero.
#pragma once

#include <functional>

#include "kernels/core/drift.h"
#include "kernels/detection/cpu/schedule.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Real>
class CrowdedSums {
 public:
  explicit CrowdedSums(Window<Real>& map) : map_(&map), aside_(map.context(), map.block()) {}

  // After the band has been added to the map.
  void count(const Band& band) {
    if (band.footprint.pixels() == 0) return;
    constexpr int kTaps = 4;
    terms_ += ceil_div(kTaps * band.bins(), band.footprint.pixels());
    touched_ = touched_.hull(band.footprint);
    if (terms_ < kPlainTerms) return;
    if (aside_.data() == nullptr) {
      aside_.move_to(map_->extent());
      aside_.clear();
    }
    move(*map_, aside_, touched_.rows, touched_.columns);
    terms_ = 0;
    touched_ = {};
  }

  // Completes the sums.
  void restore() {
    if (aside_.data() != nullptr) move(aside_, *map_, map_->extent().rows, map_->extent().columns);
  }

 private:
  static void move(Window<Real>& from, Window<Real>& to, Span rows, Span columns) {
    for (int y = rows.begin; y < rows.end; ++y) {
      const std::span<Real> values(from.at(y, columns.begin), from.at(y, columns.end));
      Real* const sums = to.at(y, columns.begin);
      std::transform(values.begin(), values.end(), sums, sums, std::plus<>());
      std::ranges::fill(values, Real{0});
    }
  }

  Window<Real>* map_;
  Window<Real> aside_;
  // Since sums were last set aside: about the most that one pixel can have got, and where.
  int64_t terms_ = 0;
  Footprint touched_;
};

}  // namespace encoding_ops::kernels::detection::cpu
