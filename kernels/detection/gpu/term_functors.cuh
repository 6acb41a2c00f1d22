// The terms that one thread of the scatter adds to the gradient, for each pooler. scatter.cuh
// defines the interface. Consecutive terms for one pixel are summed in registers first, because
// atomics on one address serialise.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

// One channel of some consecutive bins of one column of a roi.
struct BinRun {
  int roi;
  int channel;
  Span rows;
  int column;
  int part;  // `parts` threads have the same bins, and divide the rows of pixels under them
  int parts;
};

// The weights of a few adjacent pixels of a row.
template <typename Real>
struct RowWeights {
  static constexpr int kCount = 4;

  Span pixels;
  Real weights[kCount] = {};  // zero beyond `pixels`
};

// The sums of two adjacent pixels, which slide along an axis with the samples. use(pixel, sum) is
// called for each pixel that leaves the window with a sum other than zero.
template <typename Real>
class TapWindow {
 public:
  template <typename Use>
  __device__ __forceinline__ void add(const Taps<Real>& taps, Real value, const Use& use) {
    const int step = taps.pixel[0] - first_;
    slide(step == 0 || step == 1 ? step : 2, use);
    first_ = taps.pixel[0];
    Real weights[2] = {};
    taps.add_to(weights, first_);
    // A NaN must not reach a pixel of zero weight.
    if (weights[0] != 0) sums_[0] += weights[0] * value;
    if (weights[1] != 0) sums_[1] += weights[1] * value;
  }

  template <typename Use>
  __device__ __forceinline__ void flush(const Use& use) {
    slide(2, use);
  }

 private:
  template <typename Use>
  __device__ __forceinline__ void slide(int pixels, const Use& use) {
#pragma unroll 1
    for (int i = 0; i < pixels; ++i) {
      if (sums_[0] != 0) use(first_ + i, sums_[0]);
      sums_[0] = sums_[1];
      sums_[1] = 0;
    }
  }

  int first_ = 0;
  Real sums_[2] = {};
};

// The weights are separable. So the thread takes the weights of four adjacent columns of pixels at
// a time, and slides down them, summing the run along y. A bin of n x n samples a pixel apart has
// little more than n^2 terms, for its 4 n^2 taps.
template <typename Real>
struct RoiAlignTerms {
  static constexpr int kMinRowsPerPart = 4;

  RoiAlign<Real> pooler;

  [[nodiscard]] int max_parts() const {
    if (pooler.lattice == Lattice::kCorners) return 1;
    int height = 0;
    for (const auto& level : pooler.levels) height = std::max(height, level.height);
    return static_cast<int>(ceil_div(height, kMinRowsPerPart));
  }

  template <typename GradientOf, typename PlaneOf>
  __device__ __forceinline__ void for_each(const BinRun& run, const GradientOf& gradient_of,
                                           const PlaneOf& plane_of) const {
    const auto geometry = pooler.geometry(run.roi);
    const Span all_rows = geometry.y.pixels_of(run.rows);
    const int height = max((all_rows.size() + run.parts - 1) / run.parts, kMinRowsPerPart);
    const int top = all_rows.begin + run.part * height;
    const Span rows{top, min(top + height, all_rows.end)};
    if (rows.size() == 0) return;

    Span bins = run.rows;
    if (run.parts > 1) bins = bins.intersection(geometry.y.bins_near(rows, pooler.rows));

    const auto plane = plane_of(geometry.image, geometry.level);
    const int width = pooler.levels[geometry.level].width;
    Span samples = geometry.x.samples_near(run.column);
    while (samples.size() > 0) {
      const RowWeights<Real> along_x = take_samples(geometry.x, run.column, samples);
      if (along_x.pixels.size() == 0) break;
      const auto add_row = [&](int y, Real value) {
        if (rows.contains(y)) plane.add_row(y * width, along_x, value);
      };
      TapWindow<Real> along_y;
#pragma unroll 1
      for (int row = bins.begin; row < bins.end; ++row) {
        const Real gradient = gradient_of(row);
        geometry.y.for_each_sample(
            row, rows, [&](const Taps<Real>& taps) { along_y.add(taps, gradient, add_row); });
      }
      along_y.flush(add_row);
    }
  }

 private:
  // Takes samples of a bin from the front of `samples`, for as long as their taps fit in the
  // result.
  __device__ __forceinline__ static RowWeights<Real> take_samples(const SampledAxis<Real>& axis,
                                                                  int bin, Span& samples) {
    RowWeights<Real> row;
    Span& pixels = row.pixels;
#pragma unroll 1
    for (; samples.begin < samples.end; ++samples.begin) {
      bool fits = true;
      axis.if_on_map(bin, samples.begin, [&](const Taps<Real>& taps) {
        if (pixels.size() == 0) pixels.begin = taps.pixel[0];
        fits = taps.pixel[0] >= pixels.begin && taps.pixel[1] < pixels.begin + row.kCount;
        if (!fits) return;
        taps.add_to(row.weights, pixels.begin);
        pixels.end = max(pixels.end, taps.pixel[1] + 1);
      });
      if (!fits) break;
    }
    return row;
  }
};

// Points are merged for as long as they stay between the same two columns of pixels.
template <typename Real>
struct RoiCropTerms {
  RoiCrop<Real> pooler;

  [[nodiscard]] static int max_parts() { return 1; }

  template <typename GradientOf, typename PlaneOf>
  __device__ __forceinline__ void for_each(const BinRun& run, const GradientOf& gradient_of,
                                           const PlaneOf& plane_of) const {
    const auto plane = plane_of(pooler.image_of(run.roi), 0);
    int left = 0;
    TapWindow<Real> columns[2];
    const auto add_to_column = [&](int i) {
      return [&, i](int y, Real term) { plane.add(y * pooler.width + left + i, term); };
    };
    const auto flush = [&] {
      columns[0].flush(add_to_column(0));
      columns[1].flush(add_to_column(1));
    };
#pragma unroll 1
    for (int row = run.rows.begin; row < run.rows.end; ++row) {
      const Real gradient = gradient_of(row);
      const CropPoint<Real> point = pooler.point(run.roi, row, run.column);
      if (!point.on_map()) continue;
      if (point.x.taps.pixel[0] != left) flush();
      left = point.x.taps.pixel[0];
      Real weights[2] = {};
      point.x.taps.add_to(weights, left);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (weights[i] != 0) columns[i].add(point.y.taps, weights[i] * gradient, add_to_column(i));
      }
    }
    flush();
  }
};

struct RoiPoolTerms {
  RoiPool pooler;
  View<const int32_t, 4> argmax;

  [[nodiscard]] static int max_parts() { return 1; }

  template <typename GradientOf, typename PlaneOf>
  __device__ __forceinline__ void for_each(const BinRun& run, const GradientOf& gradient_of,
                                           const PlaneOf& plane_of) const {
    const auto plane = plane_of(pooler.geometry(run.roi).image, 0);
    int pixel = -1;
    decltype(gradient_of(0)) sum = 0;
    const auto flush = [&] {
      if (pixel >= 0 && pixel < pooler.height * pooler.width && sum != 0) plane.add(pixel, sum);
      sum = 0;
    };
#pragma unroll 1
    for (int row = run.rows.begin; row < run.rows.end; ++row) {
      const auto gradient = gradient_of(row);
      const int next = argmax(run.roi, run.channel, row, run.column);
      if (next != pixel) flush();
      pixel = next;
      sum += gradient;
    }
    flush();
  }
};

}  // namespace encoding_ops::kernels::detection
