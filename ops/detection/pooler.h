// Checks the arguments of the pooling operators, and describes them to the kernels. A backward
// operator has only the maps' sizes, so these classes take no more than that.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "kernels/detection/pooling.h"
#include "ops/core/allocation.h"
#include "ops/core/map_checks.h"
#include "ops/core/views.h"

namespace encoding_ops::ops {

namespace detection = kernels::detection;
using c10::SymInt;
using Sizes = std::array<SymInt, 4>;

inline int as_int(const SymInt& checked) { return static_cast<int>(checked.expect_int()); }

inline at::MemoryFormat format_of(bool channels_last) {
  return channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

inline bool is_channels_last(const Tensor& map) {
  return map.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
}

inline void check_least_side(const Checks& check, std::string_view name, c10::SymIntArrayRef sizes,
                             int64_t least_side) {
  if (!expect(sizes[2].sym_ge(least_side)) || !expect(sizes[3].sym_ge(least_side))) {
    check.fail(name, c10::str("at least ", least_side, " high and wide"), "shape ", sizes);
  }
}

// A backward operator is given these sizes as integers, so they may even be negative.
inline void check_map_sizes(const Checks& check, std::string_view name, c10::SymIntArrayRef sizes,
                            int64_t least_side) {
  check_least_side(check, name, sizes, least_side);
  check_frame(check, name, sizes);
  const int64_t images = sizes[0].maybe_as_int().value_or(0);
  check.require(images >= 0 && images <= detection::kMaxImages, name, "of 0 to 2^28 - 1 images",
                "shape ", sizes);
}

inline void check_map(const Checks& check, std::string_view name, const Tensor& map,
                      int64_t least_side = 1) {
  check_feature_map(check, name, map);
  check_map_sizes(check, name, map.sym_sizes(), least_side);
}

inline void check_bin_count(const Checks& check, std::string_view name, const Sizes& output) {
  const auto known = [](const SymInt& size) {
    return static_cast<double>(size.maybe_as_int().value_or(1));
  };
  check.require(std::max(known(output[0]), 1.0) * known(output[2]) * known(output[3]) < 0x1p31,
                name, "of fewer than 2^31 bins in all", output[0], " x ", output[2], " x ",
                output[3]);
  check.countable("the output", output);
}

inline void check_positive(const Checks& check, std::string_view name, double value) {
  check.require(value > 0 && std::isfinite(value), name, "positive and finite", value);
}

// `size` is (B, H, W).
inline Tensor empty_map_gradient(const Checks& check, std::string_view name,
                                 c10::SymIntArrayRef size, const Tensor& grad_output,
                                 bool channels_last, int64_t least_side) {
  check.require(size.size() == 3, name, "(B, H, W)", size);
  const Sizes sizes{size[0], grad_output.sym_size(1), size[1], size[2]};
  check_map_sizes(check, name, sizes, least_side);
  check.countable(name, sizes);
  return empty_output(sizes, grad_output.options(), format_of(channels_last));
}

// All that the backward pass needs of a map. The map itself may be freed.
inline std::vector<SymInt> input_size_of(const Tensor& map) {
  return {map.sym_size(0), map.sym_size(2), map.sym_size(3)};
}

// Rois, and the grid of bins that each becomes. `data` is a checked map or incoming gradient.
class Bins {
 public:
  Bins(const Checks& check, const Tensor& rois, const Tensor& data, SymInt height, SymInt width,
       int64_t least_side = 1)
      : rois_(rois) {
    check("rois", rois).floating().device_of(data).rank(2).shape({rois.sym_size(0), 5});
    check_side(check, "pooled_height", height, least_side);
    check_side(check, "pooled_width", width, least_side);
    const int64_t per_roi = height.maybe_as_int().value_or(1) * width.maybe_as_int().value_or(1);
    check.require(per_roi <= detection::kMaxBinsPerRoi, "pooled_height x pooled_width",
                  "at most 2^24", height, " x ", width);
    sizes_ = {rois.sym_size(0), data.sym_size(1), std::move(height), std::move(width)};
    check_bin_count(check, "rois", sizes_);
  }

  // For a backward operator.
  static Bins of_gradient(const Checks& check, const Tensor& rois, const Tensor& grad_output,
                          int64_t least_side = 1) {
    check_feature_map(check, "grad_output", grad_output);
    check_least_side(check, "grad_output", grad_output.sym_sizes(), least_side);
    const auto known = [&](int dim) {
      return grad_output.sym_size(dim).maybe_as_int().value_or(1);
    };
    check.require(known(2) * known(3) <= detection::kMaxBinsPerRoi, "grad_output",
                  "of at most 2^24 bins a roi", "shape ", grad_output.sym_sizes());
    Bins bins(check, rois, grad_output, grad_output.sym_size(2), grad_output.sym_size(3),
              least_side);
    check("grad_output", grad_output).shape(bins.sizes_);
    return bins;
  }

  [[nodiscard]] Tensor empty_output_for(const Tensor& map, at::ScalarType dtype) const {
    return empty_output(sizes_, map.options().dtype(dtype), map.suggest_memory_format());
  }

  // Fills in what RoiAlign and RoiPool share. The result lives no longer than this object.
  template <typename Real, typename Pooler>
  void describe(Pooler& pooler, int64_t images) const {
    rois_ = rois_.to(kDtype<Real>);
    pooler.rois = view<const Real, 2>(rois_);
    pooler.images = static_cast<int>(images);
    pooler.rows = as_int(sizes_[2]);
    pooler.columns = as_int(sizes_[3]);
  }

 private:
  static void check_side(const Checks& check, std::string_view name, const SymInt& side,
                         int64_t least) {
    if (!expect(side.sym_ge(least)) || side.maybe_as_int() > detection::kMaxBinsPerRoi) {
      check.fail(name, c10::str("from ", least, " to 2^24"), side);
    }
  }

  mutable Tensor rois_;  // converted only when a kernel is about to run
  Sizes sizes_;
};

// How roi_align and its relatives choose a level and sample it.
struct Sampling {
  at::ArrayRef<double> scales;
  detection::Lattice lattice;
  int64_t ratio;
  double canonical_scale = 1;
  int64_t canonical_level = 0;

  static detection::Lattice bins(bool aligned) {
    return aligned ? detection::Lattice::kAlignedBins : detection::Lattice::kBins;
  }

  void check_for(const Checks& check, std::string_view scales_name, size_t levels) const {
    if (scales.size() != levels) {
      check.fail(scales_name, c10::str("of length ", levels), scales.size());
    }
    for (size_t level = 0; level < levels; ++level) {
      check_positive(check, scales_name, scales[level]);
      const bool is_power = scales[level] == std::ldexp(1.0, std::ilogb(scales[level]));
      const bool is_in_order = level == 0 || scales[level] <= scales[level - 1];
      check.require(levels == 1 || (is_power && is_in_order), scales_name,
                    "powers of two, from fine to coarse", scales);
    }
    check.require(ratio <= detection::kMaxSamplingRatio, "sampling_ratio", "at most 1024", ratio);
    check_positive(check, "canonical_scale", canonical_scale);
  }

  template <typename T>
  [[nodiscard]] auto pooler(const Bins& bins, const detection::Pyramid<T>& maps,
                            int64_t images) const {
    using Real = kernels::Compute<T>;
    detection::RoiAlign<Real> result;
    bins.describe<Real>(result, images);
    result.lattice = lattice;
    result.sampling_ratio = static_cast<int>(std::max<int64_t>(ratio, 0));
    result.level_count = maps.count;
    // As in torchvision, each doubling of a roi's side moves it on by one map, whatever that map's
    // scale, and there are only as many steps as octaves between the first map and the last.
    const int finest = -std::ilogb(scales.front());
    const int steps = -std::ilogb(scales.back()) - finest;
    for (int level = 0; level < maps.count; ++level) {
      // The nudge sends a roi that is exactly on a boundary to the coarser level.
      const double octaves = finest + level - static_cast<double>(canonical_level);
      const double least_side =
          level <= steps ? canonical_scale * std::exp2(octaves - 1e-6) : HUGE_VAL;
      result.levels[level] = {.height = static_cast<int>(maps.levels[level].sizes[2]),
                              .width = static_cast<int>(maps.levels[level].sizes[3]),
                              .scale = static_cast<Real>(scales[level]),
                              .min_area = std::max(static_cast<Real>(least_side * least_side),
                                                   std::numeric_limits<Real>::min())};
    }
    return result;
  }
};

// An empty tensor stays absent.
template <typename T>
detection::Pyramid<T> pyramid(at::TensorList maps) {
  detection::Pyramid<T> result;
  result.count = static_cast<int>(maps.size());
  for (int level = 0; level < result.count; ++level) {
    if (maps[level].numel() > 0) result.levels[level] = view<T, 4>(maps[level]);
  }
  return result;
}

inline detection::RoiPool max_pooler(const Bins& bins, const Tensor& map, double spatial_scale) {
  detection::RoiPool result;
  bins.describe<float>(result, map.size(0));
  result.height = static_cast<int>(map.size(2));
  result.width = static_cast<int>(map.size(3));
  result.scale = static_cast<float>(spatial_scale);
  return result;
}

}  // namespace encoding_ops::ops
