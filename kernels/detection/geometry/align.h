// Where roi_align, multiscale_roi_align and roi_sample put their samples.
//
// A bin is the mean of a regular grid of bilinear samples. Both the grid and the weights are
// separable, so each axis is described on its own:
//
//   position(bin, sample) = origin + bin * bin_size + (sample + 0.5) * bin_size / samples
//
// roi_sample has one sample for each bin, at origin + bin * bin_size, and extrapolates beyond the
// centre of the last pixel.
#pragma once

#include "kernels/detection/geometry/roi.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kMaxLevels = 8;
inline constexpr int kMaxSamplingRatio = 1024;

enum class Lattice : uint8_t {
  kBins,         // roi_align
  kAlignedBins,  // roi_align with aligned=True
  kCorners,      // roi_sample: the samples are the corners of a grid's cells
};

// One axis of a roi that spans `from` to `to`, on a map of `size` pixels.
template <typename Real>
class SampledAxis {
 public:
  SampledAxis() = default;
  ENCODING_HOST_DEVICE SampledAxis(Real from, Real to, int size, int bins, Lattice lattice,
                                   int sampling_ratio)
      : origin_(from), size_(size), extrapolates_(lattice == Lattice::kCorners) {
    const Real length = to - from;
    if (extrapolates_) {
      bin_size_ = greater_of(length + 1, Real{0}) / static_cast<Real>(bins - 1);
      samples_ = 1;
      sample_weight_ = 1;
    } else {
      if (lattice == Lattice::kAlignedBins) origin_ -= Real{0.5};
      bin_size_ = (lattice == Lattice::kBins && length < 1 ? 1 : length) / static_cast<Real>(bins);
      samples_ = sampling_ratio > 0 ? sampling_ratio : static_cast<int>(std::ceil(bin_size_));
      if (samples_ > 0) {
        sample_weight_ = 1 / static_cast<Real>(samples_);
        step_ = bin_size_ / static_cast<Real>(samples_);
      }
    }
    margin_ = Real{0x1p-6} + (std::fabs(from) + std::fabs(to)) * Real{0x1p-20};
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

  // A range of a bin's samples that includes all those that touch `pixels`. With an adaptive ratio
  // a bin may hold a million samples, nearly all off the map.
  [[nodiscard]] ENCODING_HOST_DEVICE Span samples_near(int bin, Span pixels) const {
    return samples_ > 4 ? cells_near(pixels, start_of(bin), step_, samples_) : Span{0, samples_};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Span samples_near(int bin) const {
    return samples_near(bin, {0, size_});
  }

  // Calls use(Taps) for the samples of a bin that lie on the map and may touch `pixels`.
  template <typename Use>
  ENCODING_HOST_DEVICE void for_each_sample(int bin, Span pixels, const Use& use) const {
    const Span samples = samples_near(bin, pixels);
    ENCODING_UNROLL_BY(1)
    for (int sample = samples.begin; sample < samples.end; ++sample) if_on_map(bin, sample, use);
  }

  template <typename Use>
  ENCODING_HOST_DEVICE void for_each_sample(int bin, const Use& use) const {
    for_each_sample(bin, {0, size_}, use);
  }

  // Adds the bin's weight on pixel first + i to weights[i].
  template <int kCount>
  ENCODING_HOST_DEVICE void add_weights(int bin, int first, Real (&weights)[kCount]) const {
    for_each_sample(bin, {first, first + kCount},
                    [&](const Taps<Real>& taps) { taps.add_to(weights, first); });
  }

  // These two are conservative: the result may be slightly larger than the exact range.
  [[nodiscard]] ENCODING_HOST_DEVICE Span bins_near(Span pixels, int bins) const {
    return cells_near(pixels, origin_, bin_size_, bins);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Span pixels_of(Span bins) const {
    const Real first = origin_ + bin_size_ * static_cast<Real>(bins.begin);
    const Real last = origin_ + bin_size_ * static_cast<Real>(bins.end);
    const Real low = lesser_of(first, last) - margin_;
    const Real high = greater_of(first, last) + margin_;
    if (samples_ <= 0 || high < -1 || low > static_cast<Real>(size_)) return {};
    return {locate(low, 0, last_cell()).cell, clamp(locate(high, 0, size_).cell + 2, 0, size_)};
  }

 private:
  // Positions use explicit FMAs, so that all kernels round them alike and agree on whether a sample
  // at the edge is on the map.
  [[nodiscard]] ENCODING_HOST_DEVICE Real start_of(int bin) const {
    return std::fma(static_cast<Real>(bin), bin_size_, origin_);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int last_cell() const {
    return size_ - (extrapolates_ ? 2 : 1);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool is_on_map(Real position) const {
    const auto size = static_cast<Real>(size_);
    return extrapolates_ ? position >= 0 && position < size : position >= -1 && position <= size;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Taps<Real> taps_at(Real position) const {
    const Real clamped = lesser_of(greater_of(position, Real{0}),
                                   static_cast<Real>(extrapolates_ ? size_ : size_ - 1));
    const int cell = clamp(static_cast<int>(clamped), 0, last_cell());
    const Real fraction = clamped - static_cast<Real>(cell);
    return {{cell, cell + 1 < size_ ? cell + 1 : cell},
            {(1 - fraction) * sample_weight_, fraction * sample_weight_}};
  }

  // Of `count` cells (bins or samples) of width `step` from `start`, those that may touch `pixels`.
  [[nodiscard]] ENCODING_HOST_DEVICE Span cells_near(Span pixels, Real start, Real step,
                                                     int count) const {
    const int high = pixels.end > last_cell() ? size_ : pixels.end;
    return cells_between(static_cast<Real>(pixels.begin - 1) - start - margin_,
                         static_cast<Real>(high) - start + margin_, step, count);
  }

  Real origin_ = 0;
  Real bin_size_ = 0;
  Real step_ = 0;           // between the samples of a bin
  Real sample_weight_ = 0;  // 1 / samples_
  Real margin_ = 0;         // exceeds the rounding error of any position
  int samples_ = 0;
  int size_ = 0;
  bool extrapolates_ = false;
};

template <typename Real>
struct RoiAlign {
  struct Level {
    int height = 0;  // 0 makes the rois of this level void
    int width = 0;
    Real scale = 0;
    Real min_area = 0;  // an unscaled roi this large goes to this level or a coarser one
  };

  View<const Real, 2> rois;
  int images = 0;
  int rows = 0;  // of bins
  int columns = 0;
  Lattice lattice = Lattice::kBins;
  int sampling_ratio = 0;
  int level_count = 0;
  Level levels[kMaxLevels];

  [[nodiscard]] ENCODING_HOST_DEVICE RoiGeometry<SampledAxis<Real>> geometry(int index) const {
    const auto unscaled = Roi<Real>::at(rois, index);
    const Real area = (unscaled.x2 - unscaled.x1) * (unscaled.y2 - unscaled.y1);
    int level_index = 0;
    while (level_index + 1 < level_count && area >= levels[level_index + 1].min_area) ++level_index;
    const Level& level = levels[level_index];
    const Roi<Real> roi = unscaled.scaled(level.scale);
    const int image = roi.image_index(images);
    const bool has_level = level_count == 1 || area >= 0;
    if (image < 0 || !has_level || level.height == 0) return {};
    return {image,
            level_index,
            {roi.y1, roi.y2, level.height, rows, lattice, sampling_ratio},
            {roi.x1, roi.x2, level.width, columns, lattice, sampling_ratio}};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Footprint footprint(int roi, Span bin_rows) const {
    return footprint_of_roi(*this, roi, bin_rows, {0, columns});
  }
};

}  // namespace encoding_ops::kernels::detection
