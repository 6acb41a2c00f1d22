// Where roi_align, multiscale_roi_align and roi_sample put their samples.
#pragma once

#include "kernels/detection/geometry/roi.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kMaxLevels = 8;
inline constexpr int kMaxSamplingRatio = 1024;

enum class Lattice : uint8_t {
  kBins,         // roi_align
  kAlignedBins,  // roi_align with aligned=True
  kCorners,      // roi_sample
};

template <typename Real>
class SampledAxis {
 public:
  SampledAxis() = default;
  ENCODING_HOST_DEVICE SampledAxis(Real from, Real to, int size, int bins, Lattice lattice,
                                   int sampling_ratio)
      : origin_(from), size_(size), extrapolates_(lattice == Lattice::kCorners) {
    const Real length = to - from;
    if (extrapolates_) {
      bin_ = std::fmax(length + 1, Real{0}) / static_cast<Real>(bins - 1);
      samples_ = 1;
      share_ = 1;
    } else {
      if (lattice == Lattice::kAlignedBins) origin_ -= Real{0.5};
      bin_ = (lattice == Lattice::kBins && length < 1 ? 1 : length) / static_cast<Real>(bins);
      samples_ = sampling_ratio > 0 ? sampling_ratio : static_cast<int>(std::ceil(bin_));
      if (samples_ > 0) {
        share_ = 1 / static_cast<Real>(samples_);
        step_ = bin_ / static_cast<Real>(samples_);
      }
    }
    slack_ = Real{0x1p-6} + (std::fabs(from) + std::fabs(to)) * Real{0x1p-20};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int samples_per_bin() const {
    return samples_ > 0 ? samples_ : 0;
  }

  // Calls use(Taps), unless the sample is off the map.
  template <typename Use>
  ENCODING_HOST_DEVICE void if_on_map(int bin, int sample, const Use& use) const {
    const Real position = std::fma(static_cast<Real>(sample) + Real{0.5}, step_, start_of(bin));
    if (is_on_map(position)) use(taps_at(position));
  }

  // Calls use(Taps) for the samples of a bin that lie on the map and may touch `pixels`.
  template <typename Use>
  ENCODING_HOST_DEVICE void for_each_sample(int bin, Span pixels, const Use& use) const {
    // An adaptive bin may hold a million samples, nearly all off the map.
    const Span samples =
        samples_ > 4 ? cells_near(pixels, start_of(bin), step_, samples_) : Span{0, samples_};
    ENCODING_UNROLL_BY(1)
    for (int sample = samples.begin; sample < samples.end; ++sample) if_on_map(bin, sample, use);
  }

  template <typename Use>
  ENCODING_HOST_DEVICE void for_each_sample(int bin, const Use& use) const {
    for_each_sample(bin, {0, size_}, use);
  }

  // Adds a bin's weights on the pixels from `first` on.
  template <int kCount>
  ENCODING_HOST_DEVICE void add_weights(int bin, int first, Real (&weights)[kCount]) const {
    for_each_sample(bin, {first, first + kCount},
                    [&](const Taps<Real>& taps) { taps.add_to(weights, first); });
  }

  // These two may include a few too many.
  [[nodiscard]] ENCODING_HOST_DEVICE Span bins_near(Span pixels, int bins) const {
    return cells_near(pixels, origin_, bin_, bins);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Span pixels_of(Span bins) const {
    const Real first = origin_ + bin_ * static_cast<Real>(bins.begin);
    const Real last = origin_ + bin_ * static_cast<Real>(bins.end);
    const Real low = std::fmin(first, last) - slack_;
    const Real high = std::fmax(first, last) + slack_;
    if (samples_ <= 0 || high < -1 || low > static_cast<Real>(size_)) return {};
    return {locate(low, 0, last_cell()).cell, clamp(locate(high, 0, size_).cell + 2, 0, size_)};
  }

 private:
  // Positions are fused by hand, so that every kernel agrees on the samples at the very edge.
  [[nodiscard]] ENCODING_HOST_DEVICE Real start_of(int bin) const {
    return std::fma(static_cast<Real>(bin), bin_, origin_);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int last_cell() const {
    return size_ - (extrapolates_ ? 2 : 1);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool is_on_map(Real position) const {
    const auto size = static_cast<Real>(size_);
    return extrapolates_ ? position >= 0 && position < size : position >= -1 && position <= size;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Taps<Real> taps_at(Real position) const {
    const Real clamped = std::fmin(std::fmax(position, Real{0}),
                                   static_cast<Real>(extrapolates_ ? size_ : size_ - 1));
    const int cell = clamp(static_cast<int>(clamped), 0, last_cell());
    const Real fraction = clamped - static_cast<Real>(cell);
    return {{cell, cell + 1 < size_ ? cell + 1 : cell},
            {(1 - fraction) * share_, fraction * share_}};
  }

  // The cells, counted from `start`, in which a sample may touch `pixels`.
  [[nodiscard]] ENCODING_HOST_DEVICE Span cells_near(Span pixels, Real start, Real step,
                                                     int count) const {
    const int high = pixels.end > last_cell() ? size_ : pixels.end;
    return cells_between(static_cast<Real>(pixels.begin - 1) - start - slack_,
                         static_cast<Real>(high) - start + slack_, step, count);
  }

  Real origin_ = 0;
  Real bin_ = 0;
  Real step_ = 0;   // between the samples of a bin
  Real share_ = 0;  // of one sample in its bin
  Real slack_ = 0;  // more than the rounding error of any position
  int samples_ = 0;
  int size_ = 0;
  bool extrapolates_ = false;
};

template <typename Real>
struct RoiAlign {
  struct Level {
    int height = 0;  // 0 leaves this level's rois out
    int width = 0;
    Real scale = 0;
    Real least_area = 0;  // of the unscaled rois that go here or to a coarser level
  };

  View<const Real, 2> rois;
  int images = 0;
  int rows = 0;  // of bins
  int columns = 0;
  Lattice lattice = Lattice::kBins;
  int sampling_ratio = 0;
  int level_count = 0;
  Level levels[kMaxLevels];

  [[nodiscard]] ENCODING_HOST_DEVICE Region<SampledAxis<Real>> region(int index) const {
    const auto given = Roi<Real>::at(rois, index);
    const Real area = (given.x2 - given.x1) * (given.y2 - given.y1);
    int chosen = 0;
    while (chosen + 1 < level_count && area >= levels[chosen + 1].least_area) ++chosen;
    const Level& level = levels[chosen];
    const Roi<Real> roi = given.scaled(level.scale);
    const int image = roi.image_among(images);
    const bool has_level = level_count == 1 || area >= 0;
    if (image < 0 || !has_level || level.height == 0) return {};
    return {image,
            chosen,
            {roi.y1, roi.y2, level.height, rows, lattice, sampling_ratio},
            {roi.x1, roi.x2, level.width, columns, lattice, sampling_ratio}};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Footprint footprint(int roi, Span some_rows) const {
    return footprint_of_roi(*this, roi, some_rows);
  }
};

}  // namespace encoding_ops::kernels::detection
