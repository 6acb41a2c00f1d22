// The arithmetic of roi_pool on one band (schedule.h), between a window of the map and a window of
// the band's bins.
#pragma once

#include <vector>

#include "kernels/core/cpu/positions.h"
#include "kernels/detection/cpu/pixel.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Real>
class RoiPoolBins {
 public:
  void forward(const RoiPool& pooler, Real lowest, const Window<Real>& map, Window<Real>& bins,
               Window<int32_t>& argmax) {
    columns_.resize(pooler.columns);
    with_access(map, [&](const auto access) {
      const Extent extent = bins.extent();
      const auto geometry = pooler.geometry(extent.batch_index);
      for (int i = 0; i < pooler.columns; ++i) columns_[i] = geometry.x.pixels_of(i);
      const int block = bins.block();
      Bin bin{.map = map.pixels(),
              .width = pooler.width,
              .lowest = lowest,
              .maximum = bins.data(),
              .argmax = argmax.data()};
      for (int row = extent.rows.begin; row < extent.rows.end; ++row) {
        bin.rows = geometry.y.pixels_of(row);
        for (const Span columns : columns_) {
          bin.columns = columns;
          bin.reduce(access);
          bin.maximum += block;
          bin.argmax += block;
        }
      }
    });
  }

  // `map` is a whole image, whose pixels are evenly spaced.
  static void backward(const Window<Real>& bins, const Window<int32_t>& argmax, Window<Real>& map) {
    const auto pixels = static_cast<uint32_t>(map.extent().pixels());
    const Matrix<Real> sums{map.data(), map.pixel_pitch(), map.channel_pitch()};
    const int64_t end = bins.extent().pixels() * bins.block();
    for (int64_t bin = 0; bin < end; bin += bins.block()) {
      for (int channel = 0; channel < bins.channels(); ++channel) {
        const auto pixel = static_cast<uint32_t>(argmax.data()[bin + channel]);
        if (pixel < pixels) sums(pixel, channel) += bins.data()[bin + channel];
      }
    }
  }

 private:
  // The first of the greatest values so far in each lane, and its pixel.
  template <typename Vec>
  struct Maximum {
    Vec value;
    IntsOf<Vec> index = -1;

    void update(const Vec& values, const IntsOf<Vec>& indices) {
      index = if_greater(values, value, indices, index);
      value = max(values, value);
    }
  };

  struct Bin {
    using RowVec = Simd<Real, 16 / sizeof(Real)>;

    Addresses<Real> map;
    int width;
    Real lowest;
    Real* maximum;
    int32_t* argmax;
    Span rows = {};
    Span columns = {};

    template <typename Access>
    void reduce(const Access& access) const {
      using Pixel = Access::Pixel;
      const bool is_empty = rows.size() == 0 || columns.size() == 0;
      if constexpr (Pixel::Vec::kLanes == 1) {
        if (columns.size() >= RowVec::kLanes && map.pixel_pitch == 1 && !is_empty) {
          return reduce_along_rows();
        }
      }
      Maximum<typename Pixel::Vec> best[Pixel::kCount];
      unrolled<Pixel::kCount>([&](int i) { best[i].value = is_empty ? 0 : lowest; });
      for (int y = rows.begin; y < rows.end; ++y) {
        for (int x = columns.begin; x < columns.end; ++x) {
          const Pixel values = access.load(map.at(y, x));
          const IntsOf<typename Pixel::Vec> index = y * width + x;
          unrolled<Pixel::kCount>([&](int i) { best[i].update(values.vectors[i], index); });
        }
      }
      Pixel::for_each_vector([&](int i, int channel) {
        best[i].value.store(maximum + channel);
        best[i].index.store(argmax + channel);
      });
    }

    // For one channel, with adjacent pixels in the lanes. The last vector of a row overlaps.
    void reduce_along_rows() const {
      Maximum<RowVec> lanes{lowest};
      for (int y = rows.begin; y < rows.end; ++y) {
        const Real* const row = map.at(y, columns.begin);
        const auto first = lane_indices<RowVec>() + (y * width + columns.begin);
        cover_with_vectors<RowVec>(columns.size(), [&](int64_t x) {
          lanes.update(RowVec::load(row + x), first + static_cast<int>(x));
        });
      }
      Real value = lanes.value.get(0);
      int32_t index = lanes.index.get(0);
      for (int lane = 1; lane < RowVec::kLanes; ++lane) {
        const Real other = lanes.value.get(lane);
        if (other > value || (other == value && lanes.index.get(lane) < index)) {
          value = other;
          index = lanes.index.get(lane);
        }
      }
      *maximum = value;
      *argmax = index;
    }
  };

  std::vector<Span> columns_;  // of each bin in a row
};

}  // namespace encoding_ops::kernels::detection::cpu
