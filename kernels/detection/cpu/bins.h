// Each pooler's arithmetic on one band (schedule.h), between a window of the map and a window of
// the band's bins.
#pragma once

#include <span>
#include <vector>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/detection/cpu/window.h"

namespace encoding_ops::kernels::detection::cpu {

// Calls use(row, column) for each bin of a window.
template <typename Value, typename Use>
void for_each_bin(const Window<Value>& bins, const Use& use) {
  const Extent& extent = bins.extent();
  for (int row = extent.rows.begin; row < extent.rows.end; ++row) {
    for (int column = 0; column < extent.columns.end; ++column) use(row, column);
  }
}

// The weights of some bins along one axis, as a sparse bins x pixels matrix in CSR form. Taps on
// the same pixel are merged, so a bin reads each pixel once, however many samples touch it.
template <typename Real>
class AxisWeights {
 public:
  struct Term {
    int64_t offset;  // in the map's window
    Real weight;
  };

  template <typename OffsetOf>
  void assign(const SampledAxis<Real>& axis, Span bins, const OffsetOf& offset_of) {
    first_bin_ = bins.begin;
    terms_.clear();
    starts_.assign(1, 0);
    for (int bin = bins.begin; bin < bins.end; ++bin) {
      axis.for_each_sample(bin, [&](const Taps<Real>& taps) {
        add({offset_of(taps.pixel[0]), taps.weight[0]});
        add({offset_of(taps.pixel[1]), taps.weight[1]});
      });
      starts_.push_back(terms_.size());
    }
  }

  [[nodiscard]] std::span<const Term> of(int bin) const {
    const size_t* const start = &starts_[bin - first_bin_];
    return {terms_.data() + start[0], terms_.data() + start[1]};
  }

 private:
  // Sample positions are monotonic, so a repeated pixel is among the last three terms.
  void add(const Term& term) {
    if (term.weight == 0) return;
    const size_t recent = std::min<size_t>(terms_.size() - starts_.back(), 3);
    for (Term& earlier : std::span(terms_).last(recent)) {
      if (earlier.offset == term.offset) {
        earlier.weight += term.weight;
        return;
      }
    }
    terms_.push_back(term);
  }

  int first_bin_ = 0;
  std::vector<Term> terms_;
  std::vector<size_t> starts_;
};

// roi_align's weights are separable: bins = rows_ * map * transpose(columns_) for each channel.
template <typename Real>
class RoiAlignBins {
 public:
  void forward(const RoiAlign<Real>& pooler, const Window<Real>& map, Window<Real>& bins) {
    with_pixel_type(map, [&]<typename Pixel>(std::type_identity<Pixel>) {
      if (!compute_weights(pooler, map, bins.extent())) return bins.clear();
      for_each_bin(bins, [&](int row, int column) {
        Pixel sum;
        for (const auto& y : rows_.of(row)) {
          Pixel row_sum;
          for (const auto& x : columns_.of(column)) {
            row_sum.add(Pixel(map.data() + y.offset + x.offset), x.weight);
          }
          sum.add(row_sum, y.weight);
        }
        sum.store(bins.at(row, column));
      });
    });
  }

  void backward(const RoiAlign<Real>& pooler, const Window<Real>& bins, Window<Real>& map) {
    with_pixel_type(map, [&]<typename Pixel>(std::type_identity<Pixel>) {
      if (!compute_weights(pooler, map, bins.extent())) return;
      Real* const pixels = map.data();
      for_each_bin(bins, [&](int row, int column) {
        const Pixel gradient(bins.at(row, column));
        for (const auto y : rows_.of(row)) {
          for (const auto x : columns_.of(column)) {
            gradient.add_to(pixels + y.offset + x.offset, y.weight * x.weight);
          }
        }
      });
    });
  }

 private:
  // Returns false if the bins are off the map.
  bool compute_weights(const RoiAlign<Real>& pooler, const Window<Real>& map, const Extent& bins) {
    const auto geometry = pooler.geometry(bins.batch_index);
    if (geometry.y.pixels_of(bins.rows).size() == 0) return false;
    if (geometry.x.pixels_of(bins.columns).size() == 0) return false;
    rows_.assign(geometry.y, bins.rows, [&](int y) { return map.row_offset(y); });
    columns_.assign(geometry.x, bins.columns, [&](int x) { return map.column_offset(x); });
    return true;
  }

  AxisWeights<Real> rows_;
  AxisWeights<Real> columns_;
};

template <typename Real>
void max_pool_forward(const RoiPool& pooler, Real lowest, const Window<Real>& map,
                      Window<Real>& bins, Window<int32_t>& argmax) {
  with_pixel_type(map, [&]<typename Pixel>(std::type_identity<Pixel>) {
    using Indices = Simd<int32_t, Pixel::Vec::kLanes>;
    const auto geometry = pooler.geometry(bins.extent().batch_index);
    for_each_bin(bins, [&](int row, int column) {
      const Span rows = geometry.y.pixels_of(row);
      const Span columns = geometry.x.pixels_of(column);
      Pixel best;
      Indices best_index[Pixel::kCount];
      Pixel::for_each_vector([&](int i, int /*channel*/) {
        best.vectors[i] = rows.size() > 0 && columns.size() > 0 ? lowest : 0;
        best_index[i] = -1;
      });
      for (int y = rows.begin; y < rows.end; ++y) {
        for (int x = columns.begin; x < columns.end; ++x) {
          const Pixel values(map.at(y, x));
          const Indices index = y * pooler.width + x;
          Pixel::for_each_vector([&](int i, int /*channel*/) {
            best_index[i] = if_greater(values.vectors[i], best.vectors[i], index, best_index[i]);
            best.vectors[i] = max(values.vectors[i], best.vectors[i]);
          });
        }
      }
      best.store(bins.at(row, column));
      int32_t* const indices = argmax.at(row, column);
      Pixel::for_each_vector([&](int i, int channel) { best_index[i].store(indices + channel); });
    });
  });
}

// `map` is a whole image.
template <typename Real>
void max_pool_backward(const RoiPool& pooler, const Window<Real>& bins,
                       const Window<int32_t>& argmax, Window<Real>& map) {
  const auto pixels = static_cast<uint32_t>(pooler.height * pooler.width);
  const int64_t block = map.block();
  for_each_bin(bins, [&](int row, int column) {
    const Real* const gradient = bins.at(row, column);
    const int32_t* const indices = argmax.at(row, column);
    for (int channel = 0; channel < block; ++channel) {
      const auto pixel = static_cast<uint32_t>(indices[channel]);
      if (pixel < pixels) map.data()[pixel * block + channel] += gradient[channel];
    }
  });
}

// Calls use(the tap's index in row-major order, y, x, weight), unless the point is off the map.
template <typename Real, typename Use>
void for_each_tap(const CropPoint<Real>& point, const Use& use) {
  if (!point.on_map()) return;
  const Taps<Real>& y = point.y.taps;
  const Taps<Real>& x = point.x.taps;
#pragma GCC unroll 4
  for (int tap = 0; tap < 4; ++tap) {
    use(tap, y.pixel[tap / 2], x.pixel[tap % 2], y.weight[tap / 2] * x.weight[tap % 2]);
  }
}

template <typename Real>
void crop_forward(const RoiCrop<Real>& pooler, const Window<Real>& map, Window<Real>& bins) {
  with_pixel_type(map, [&]<typename Pixel>(std::type_identity<Pixel>) {
    for_each_bin(bins, [&](int row, int column) {
      Pixel sum;
      for_each_tap(
          pooler.point(bins.extent().batch_index, row, column),
          [&](int /*tap*/, int y, int x, Real weight) { sum.add(Pixel(map.at(y, x)), weight); });
      sum.store(bins.at(row, column));
    });
  });
}

// Kept out of the hot loop, since it may allocate.
template <typename Real>
[[gnu::noinline]] void probe_taps(const CropPoint<Real>& point, const Real* gradient,
                                  Window<Real>& map, PartialSums<Real>& partial_sums) {
  for_each_tap(point, [&](int /*tap*/, int y, int x, Real weight) {
    for (int i = 0; i < map.block(); ++i) partial_sums.check(weight * gradient[i], map.at(y, x)[i]);
  });
}

// A grid can put many points on one pixel and spread the rest widely, which TwoLevelSum's estimate
// misses. So one bin in 1,024 is a probe (partial_sums.h). A golden-ratio sequence picks the
// probes, so that no regular grid can avoid them.
template <typename Real>
void crop_backward(const RoiCrop<Real>& pooler, const Window<Real>& bins, Window<Real>& map,
                   PartialSums<Real>& partial_sums) {
  constexpr uint32_t kProbeBelow = uint32_t{1} << 22;
  const int roi = bins.extent().batch_index;
  with_pixel_type(map, [&]<typename Pixel>(std::type_identity<Pixel>) {
    uint32_t phase = hash32(hash32(roi + 1) + bins.extent().rows.begin);
    for_each_bin(bins, [&](int row, int column) {
      const Pixel gradient(bins.at(row, column));
      for_each_tap(pooler.point(roi, row, column), [&](int /*tap*/, int y, int x, Real weight) {
        if (weight != 0) gradient.add_to(map.at(y, x), weight);
      });
      phase += kGoldenRatio;
      if (phase < kProbeBelow) [[unlikely]] {
        probe_taps(pooler.point(roi, row, column), bins.at(row, column), map, partial_sums);
      }
    });
  });
}

// The gradient of the grid sums over all channels. The first block of channels starts each sum, and
// the others add to it.
template <typename Real>
void crop_grid_backward(const RoiCrop<Real>& pooler, const Window<Real>& map,
                        const Window<Real>& bins, const View<Real, 4>& grad_grid) {
  with_pixel_type(map, [&]<typename Pixel>(std::type_identity<Pixel>) {
    const int roi = bins.extent().batch_index;
    for_each_bin(bins, [&](int row, int column) {
      const CropPoint<Real> point = pooler.point(roi, row, column);
      const Pixel gradient(bins.at(row, column));
      Real dots[4] = {};
      for_each_tap(point, [&](int tap, int y, int x, Real /*weight*/) {
        dots[tap] = gradient.dot(Pixel(map.at(y, x)));
      });
      for (int axis = 0; axis < 2; ++axis) {
        Real& sum = grad_grid(roi, row, column, axis);
        if (bins.extent().channel == 0) sum = 0;
        if (point.on_map()) sum += point.gradient(axis, dots);
      }
    });
  });
}

}  // namespace encoding_ops::kernels::detection::cpu
