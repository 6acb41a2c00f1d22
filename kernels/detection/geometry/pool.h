// The bins of roi_pool, each the maximum of a rectangle of pixels. Their edges depend on rounding,
// so they are computed in float32 for every dtype.
#pragma once

#include "kernels/detection/geometry/roi.h"

namespace encoding_ops::kernels::detection {

// The initial value of a maximum. Only a larger pixel can replace it.
template <typename T>
inline constexpr Compute<T> kLowestFinite = std::numeric_limits<T>::lowest();
template <>
inline constexpr float kLowestFinite<Half> = -0x1.ffcp15F;
template <>
inline constexpr float kLowestFinite<BFloat16> = -0x1.fep127F;

// One axis of a roi that spans `from` to `to`, on a map of `size` pixels.
class BinnedAxis {
 public:
  BinnedAxis() = default;
  ENCODING_HOST_DEVICE BinnedAxis(float from, float to, int size, int bins)
      : start_(static_cast<int>(std::round(from))), size_(size) {
    const int length = static_cast<int>(std::round(to)) - start_ + 1;
    bin_size_ = static_cast<float>(length > 1 ? length : 1) / static_cast<float>(bins);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Span pixels_of(Span bins) const {
    const auto begin = static_cast<int>(std::floor(static_cast<float>(bins.begin) * bin_size_));
    const auto end = static_cast<int>(std::ceil(static_cast<float>(bins.end) * bin_size_));
    return {clamp(start_ + begin, 0, size_), clamp(start_ + end, 0, size_)};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Span pixels_of(int bin) const {
    return pixels_of(Span{bin, bin + 1});
  }

  // Conservative: the result may be slightly larger than the exact range.
  [[nodiscard]] ENCODING_HOST_DEVICE Span bins_near(Span pixels, int bins) const {
    const float margin = 0x1p-6F + bin_size_ * static_cast<float>(bins) * 0x1p-20F;
    return cells_between(static_cast<float>(pixels.begin - start_) - margin,
                         static_cast<float>(pixels.end - start_) + margin, bin_size_, bins);
  }

  // Adds 1 to weights[i] if pixel first + i is in the bin.
  template <typename Real, int kCount>
  ENCODING_HOST_DEVICE void add_weights(int bin, int first, Real (&weights)[kCount]) const {
    const Span pixels = pixels_of(bin);
    ENCODING_UNROLL
    for (int i = 0; i < kCount; ++i) weights[i] += pixels.contains(first + i) ? 1 : 0;
  }

 private:
  int start_ = 0;
  int size_ = 0;
  float bin_size_ = 0;
};

struct RoiPool {
  static constexpr int level_count = 1;  // NOLINT(readability-identifier-naming): as in RoiAlign

  View<const float, 2> rois;
  int images = 0;
  int rows = 0;  // of bins
  int columns = 0;
  int height = 0;
  int width = 0;
  float scale = 0;

  [[nodiscard]] ENCODING_HOST_DEVICE RoiGeometry<BinnedAxis> geometry(int index) const {
    const auto roi = Roi<float>::at(rois, index).scaled(scale);
    const int image = roi.image_index(images);
    if (image < 0) return {};
    return {image, 0, {roi.y1, roi.y2, height, rows}, {roi.x1, roi.x2, width, columns}};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Footprint footprint(int roi, Span bin_rows) const {
    return footprint_of_roi(*this, roi, bin_rows, {0, columns});
  }
};

}  // namespace encoding_ops::kernels::detection
