// The arithmetic of roi_align and roi_sample on one band (schedule.h), between a window of the map
// and a window of the band's bins. The band's footprint is not empty.
#pragma once

#include <span>
#include <vector>

#include "kernels/detection/cpu/pixel.h"

namespace encoding_ops::kernels::detection::cpu {

// The weights of some bins along one axis, as a sparse bins x pixels matrix in CSR form. Taps on
// the same pixel are merged, so a bin reads each pixel once, however many samples touch it.
template <typename Real>
class AxisWeights {
 public:
  struct Term {
    int64_t offset;  // in the map's window
    Real weight;
  };

  // A pixel's offset is (pixel - first_pixel) * pitch.
  void assign(const SampledAxis<Real>& axis, Span bins, int first_pixel, int64_t pitch) {
    first_bin_ = bins.begin;
    starts_.resize(bins.size() + 1);
    if (axis.samples_per_bin() == 1) return assign_single_samples(axis, bins, first_pixel, pitch);
    size_t end = 0;
    for (int bin = bins.begin; bin < bins.end; ++bin) {
      const size_t start = end;
      // Sample positions are monotonic, so a repeated pixel is among the last three terms.
      const auto add = [&](int64_t offset, Real weight) {
        if (weight == 0) return;
        for (size_t i = end; i > start && i + 3 > end; --i) {
          if (terms_[i - 1].offset == offset) {
            terms_[i - 1].weight += weight;
            return;
          }
        }
        terms_[end++] = {offset, weight};
      };
      axis.for_each_sample(bin, [&](const Taps<Real>& taps) {
        if (end + 2 > terms_.size()) [[unlikely]]
          grow();
        unrolled<2>([&](int i) { add((taps.pixel[i] - first_pixel) * pitch, taps.weight[i]); });
      });
      starts_[bin - first_bin_ + 1] = end;
    }
  }

  [[nodiscard]] std::span<const Term> of(int bin) const {
    const size_t* const start = &starts_[bin - first_bin_];
    return {terms_.data() + start[0], terms_.data() + start[1]};
  }

 private:
  // Nothing needs merging here: where both taps are one pixel, the second has no weight.
  void assign_single_samples(const SampledAxis<Real>& axis, Span bins, int first_pixel,
                             int64_t pitch) {
    while (terms_.size() < size_t{2} * bins.size()) grow();
    size_t end = 0;
    for (int bin = bins.begin; bin < bins.end; ++bin) {
      axis.if_on_map(bin, 0, [&](const Taps<Real>& taps) {
        unrolled<2>([&](int i) {
          terms_[end] = {(taps.pixel[i] - first_pixel) * pitch, taps.weight[i]};
          end += taps.weight[i] != 0;
        });
      });
      starts_[bin - first_bin_ + 1] = end;
    }
  }

  [[gnu::noinline]] void grow() { terms_.resize(2 * terms_.size() + 64); }

  int first_bin_ = 0;
  std::vector<Term> terms_;
  std::vector<size_t> starts_;
};

// roi_align's weights are separable: bins = rows_ * map * transpose(columns_) for each channel.
template <typename Real>
class RoiAlignBins {
 public:
  void forward(const RoiAlign<Real>& pooler, const Window<Real>& map, Window<Real>& bins) {
    compute_weights(pooler, map, bins.extent());
    with_access(map, [&]<typename Access>(const Access access) {
      using Pixel = Access::Pixel;
      const Real* const pixels = map.data();
      for_each_bin(bins, [&](auto rows, auto columns, Real* bin) {
        Pixel sum;
        for (const auto& y : rows) {
          Pixel row_sum;
          for (const auto& x : columns) {
            row_sum.add(access.load(pixels + y.offset + x.offset), x.weight);
          }
          sum.add(row_sum, y.weight);
        }
        sum.store(bin);
      });
    });
  }

  void backward(const RoiAlign<Real>& pooler, const Window<Real>& bins, Window<Real>& map) {
    compute_weights(pooler, map, bins.extent());
    with_access(map, [&]<typename Access>(const Access access) {
      Real* const pixels = map.data();
      for_each_bin(bins, [&](auto rows, auto columns, const Real* bin) {
        const typename Access::Pixel gradient(bin);
        for (const auto y : rows) {
          for (const auto x : columns) {
            add_to(access, pixels + y.offset + x.offset, gradient, y.weight * x.weight);
          }
        }
      });
    });
  }

 private:
  [[gnu::noinline]] void compute_weights(const RoiAlign<Real>& pooler, const Window<Real>& map,
                                         const Extent& bins) {
    for_best_instruction_set<Real>(map.context(), [&](auto /*vector*/) {
      const auto geometry = pooler.geometry(bins.batch_index);
      rows_.assign(geometry.y, bins.rows, map.extent().rows.begin, map.row_pitch());
      columns_.assign(geometry.x, bins.columns, map.extent().columns.begin, map.pixel_pitch());
    });
  }

  // Calls use(the terms of its rows, those of its columns, its values) for each bin.
  template <typename Bins, typename Use>
  void for_each_bin(Bins& bins, const Use& use) const {
    const Extent extent = bins.extent();
    const int block = bins.block();
    auto* bin = bins.data();
    for (int row = extent.rows.begin; row < extent.rows.end; ++row) {
      const auto rows = rows_.of(row);
      for (int column = 0; column < extent.columns.end; ++column, bin += block) {
        use(rows, columns_.of(column), bin);
      }
    }
  }

  AxisWeights<Real> rows_;
  AxisWeights<Real> columns_;
};

}  // namespace encoding_ops::kernels::detection::cpu
