// The operators that average bilinear samples: roi_align, multiscale_roi_align and roi_sample.
#pragma once

#include "ops/core/operator.h"
#include "ops/core/torch_compat.h"
#include "ops/detection/pooler.h"
#include "ops/detection/vmap_rules.h"

namespace encoding_ops::ops {

template <typename Backend>
Tensor sample_bins(at::TensorList maps, const Bins& bins, const Sampling& sampling) {
  const Tensor& first = maps.front();
  Tensor output = bins.empty_output_for(first, first.scalar_type());
  if constexpr (kComputes<Backend>) {
    if (output.numel() == 0 || first.numel() == 0) return output.zero_();
    const Backend backend(first);
    dispatch_floating(first, [&]<typename T>() {
      const auto levels = pyramid<const T>(maps);
      detection::roi_align<T>(backend.context(), sampling.pooler(bins, levels, first.size(0)),
                              levels, view<T, 4>(output));
    });
  }
  return output;
}

// `gradients` are new, and of one batch size.
template <typename Backend>
void fill_sampled_gradients(const Tensor& grad_output, const Bins& bins, const Sampling& sampling,
                            at::TensorList gradients) {
  if constexpr (kComputes<Backend>) {
    const auto is_empty = [](const Tensor& tensor) { return tensor.numel() == 0; };
    if (is_empty(grad_output) || std::ranges::all_of(gradients, is_empty)) {
      for (const Tensor& gradient : gradients) gradient.zero_();
      return;
    }
    const Backend backend(grad_output);
    dispatch_floating(grad_output, [&]<typename T>() {
      const auto levels = pyramid<T>(gradients);
      detection::roi_align_backward<T>(backend.context(),
                                       sampling.pooler(bins, levels, gradients.front().size(0)),
                                       view<const T, 4>(grad_output), levels);
    });
  }
}

// It serves multiscale_roi_align too. `input_sizes` has (B, H, W) for each level in turn, with no
// pixels where the gradient is not wanted.
struct RoiAlignBackward {
  static constexpr std::string_view kSchema =
      "_roi_align_backward(Tensor grad_output, Tensor rois, SymInt[] input_sizes, "
      "bool channels_last, float[] spatial_scales, int sampling_ratio, bool aligned, "
      "float canonical_scale, int canonical_level) -> Tensor[]";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_pooler_backward;

  template <typename Backend>
  static std::vector<Tensor> run(const Tensor& grad_output, const Tensor& rois,
                                 c10::SymIntArrayRef input_sizes, bool channels_last,
                                 at::ArrayRef<double> spatial_scales, int64_t sampling_ratio,
                                 bool aligned, double canonical_scale, int64_t canonical_level) {
    constexpr Checks kCheck("roi_align");
    const Bins bins = Bins::of_gradient(kCheck, rois, grad_output);
    const size_t levels = input_sizes.size() / 3;
    kCheck.require(levels >= 1 && levels <= detection::kMaxLevels && input_sizes.size() % 3 == 0,
                   "input_sizes", "(B, H, W) for 1 to 8 levels", input_sizes);
    const Sampling sampling{spatial_scales, Sampling::bins(aligned), sampling_ratio,
                            canonical_scale, canonical_level};
    sampling.check_for(kCheck, "spatial_scales", levels);

    std::vector<Tensor> gradients;
    for (size_t level = 0; level < levels; ++level) {
      const c10::SymIntArrayRef size = input_sizes.slice(3 * level, 3);
      kCheck.require(expect(size[0].sym_eq(input_sizes[0])), "input_sizes", "of one batch size",
                     input_sizes);
      gradients.push_back(
          empty_map_gradient(kCheck, "input_sizes", size, grad_output, channels_last, 0));
    }
    fill_sampled_gradients<Backend>(grad_output, bins, sampling, gradients);
    return gradients;
  }

  using Saved = Tape<Tensor, std::vector<double>, SymInt, SymInt, int64_t, bool, double, int64_t>;

  static Tensors forward(Saved tape, const Tensor& grad_output, const Tensor& rois,
                         c10::SymIntArrayRef input_sizes, bool channels_last,
                         at::ArrayRef<double> spatial_scales, int64_t sampling_ratio, bool aligned,
                         double canonical_scale, int64_t canonical_level) {
    Tensors gradients =
        call<RoiAlignBackward>(grad_output, rois, input_sizes, channels_last, spatial_scales,
                               sampling_ratio, aligned, canonical_scale, canonical_level);
    tape.save(rois, spatial_scales.vec(), grad_output.sym_size(2), grad_output.sym_size(3),
              sampling_ratio, aligned, canonical_scale, canonical_level);
    return gradients;
  }

  static void backward(Gradients& gradients, const auto&... saved);
};

struct RoiAlign {
  static constexpr std::string_view kSchema =
      "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
      "SymInt pooled_width, int sampling_ratio=-1, bool aligned=False) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_pooler;

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& rois, double spatial_scale,
                    SymInt pooled_height, SymInt pooled_width, int64_t sampling_ratio,
                    bool aligned) {
    constexpr Checks kCheck("roi_align");
    check_map(kCheck, "input", input);
    const Sampling sampling{spatial_scale, Sampling::bins(aligned), sampling_ratio};
    sampling.check_for(kCheck, "spatial_scale", 1);
    return sample_bins<Backend>(
        input, {kCheck, rois, input, std::move(pooled_height), std::move(pooled_width)}, sampling);
  }

  using Saved = Tape<Tensor, std::vector<SymInt>, bool, double, int64_t, bool>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& rois, double spatial_scale,
                        SymInt pooled_height, SymInt pooled_width, int64_t sampling_ratio,
                        bool aligned) {
    Tensor output = call<RoiAlign>(input, rois, spatial_scale, std::move(pooled_height),
                                   std::move(pooled_width), sampling_ratio, aligned);
    tape.save(rois, input_size_of(input), is_channels_last(input), spatial_scale, sampling_ratio,
              aligned);
    return output;
  }

  static void backward(Gradients& gradients, const Tensor& rois,
                       const std::vector<SymInt>& input_size, bool channels_last,
                       double spatial_scale, int64_t sampling_ratio, bool aligned) {
    if (!gradients.wanted(0)) return;
    gradients[0] = call<RoiAlignBackward>(gradients.of_output(), rois, input_size, channels_last,
                                          spatial_scale, sampling_ratio, aligned, 1.0, 0)[0];
  }
};

struct MultiscaleRoiAlign {
  static constexpr std::string_view kSchema =
      "multiscale_roi_align(Tensor[] features, Tensor rois, float[] spatial_scales, "
      "SymInt pooled_height, SymInt pooled_width, int sampling_ratio=-1, bool aligned=False, "
      "float canonical_scale=224.0, int canonical_level=4) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_pooler;

  template <typename Backend>
  static Tensor run(at::TensorList features, const Tensor& rois,
                    at::ArrayRef<double> spatial_scales, SymInt pooled_height, SymInt pooled_width,
                    int64_t sampling_ratio, bool aligned, double canonical_scale,
                    int64_t canonical_level) {
    constexpr Checks kCheck("multiscale_roi_align");
    kCheck.require(!features.empty() && features.size() <= detection::kMaxLevels, "features",
                   "a list of 1 to 8 maps", features.size());
    const Tensor& first = features.front();
    for (size_t level = 0; level < features.size(); ++level) {
      const std::string name = "features[" + std::to_string(level) + "]";
      const Tensor& map = features[level];
      check_map(kCheck, name, map);
      kCheck(name, map)
          .device_of(first)
          .dtype(first.scalar_type())
          .shape({first.sym_size(0), first.sym_size(1), map.sym_size(2), map.sym_size(3)});
    }
    const Sampling sampling{spatial_scales, Sampling::bins(aligned), sampling_ratio,
                            canonical_scale, canonical_level};
    sampling.check_for(kCheck, "spatial_scales", features.size());
    return sample_bins<Backend>(
        features, {kCheck, rois, first, std::move(pooled_height), std::move(pooled_width)},
        sampling);
  }

  using Saved =
      Tape<Tensor, std::vector<SymInt>, bool, std::vector<double>, int64_t, bool, double, int64_t>;

  static Tensor forward(Saved tape, at::TensorList features, const Tensor& rois,
                        at::ArrayRef<double> spatial_scales, SymInt pooled_height,
                        SymInt pooled_width, int64_t sampling_ratio, bool aligned,
                        double canonical_scale, int64_t canonical_level) {
    Tensor output = call<MultiscaleRoiAlign>(
        features, rois, spatial_scales, std::move(pooled_height), std::move(pooled_width),
        sampling_ratio, aligned, canonical_scale, canonical_level);
    std::vector<SymInt> input_sizes;
    for (const Tensor& map : features) {
      std::ranges::move(input_size_of(map), std::back_inserter(input_sizes));
    }
    tape.save(rois, input_sizes, is_channels_last(features.front()), spatial_scales.vec(),
              sampling_ratio, aligned, canonical_scale, canonical_level);
    return output;
  }

  static void backward(Gradients& gradients, const Tensor& rois, std::vector<SymInt> input_sizes,
                       bool channels_last, const std::vector<double>& spatial_scales,
                       int64_t sampling_ratio, bool aligned, double canonical_scale,
                       int64_t canonical_level) {
    const size_t levels = spatial_scales.size();
    for (size_t level = 0; level < levels; ++level) {
      if (!gradients.wanted(level)) input_sizes[3 * level + 1] = 0;
    }
    std::vector<Tensor> results = call<RoiAlignBackward>(
        gradients.of_output(), rois, input_sizes, channels_last, spatial_scales, sampling_ratio,
        aligned, canonical_scale, canonical_level);
    for (size_t level = 0; level < levels; ++level) {
      if (gradients.wanted(level)) gradients[level] = std::move(results[level]);
    }
  }
};

// The transpose of a pooler's transpose is the pooler.
void RoiAlignBackward::backward(Gradients& gradients, const auto&... saved) {
  if (!gradients.wanted(0)) return;
  Tensors maps = gradients.of_outputs();
  for (Tensor& map : maps) {
    // A level whose gradient was not wanted has no pixels, which the pooler would refuse.
    if (true_if_known(map.sym_size(2).sym_eq(0)))
      map = map.new_zeros_symint({map.sym_size(0), map.sym_size(1), 1, 1});
  }
  gradients[0] = call<MultiscaleRoiAlign>(maps, saved...);
}

inline constexpr Checks kCheckSample("roi_sample");
inline constexpr int64_t kLeastLatticeSide = 2;

struct RoiSampleBackward {
  static constexpr std::string_view kSchema =
      "_roi_sample_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, "
      "bool channels_last, float spatial_scale) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_pooler_backward;

  template <typename Backend>
  static Tensor run(const Tensor& grad_output, const Tensor& rois, c10::SymIntArrayRef input_size,
                    bool channels_last, double spatial_scale) {
    const Bins bins = Bins::of_gradient(kCheckSample, rois, grad_output, kLeastLatticeSide);
    check_positive(kCheckSample, "spatial_scale", spatial_scale);
    Tensor gradient = empty_map_gradient(kCheckSample, "input_size", input_size, grad_output,
                                         channels_last, kLeastLatticeSide);
    fill_sampled_gradients<Backend>(grad_output, bins,
                                    {spatial_scale, detection::Lattice::kCorners, 1}, gradient);
    return gradient;
  }

  using Saved = Tape<Tensor, double, SymInt, SymInt>;

  static Tensor forward(Saved tape, const Tensor& grad_output, const Tensor& rois,
                        c10::SymIntArrayRef input_size, bool channels_last, double spatial_scale) {
    Tensor gradient =
        call<RoiSampleBackward>(grad_output, rois, input_size, channels_last, spatial_scale);
    tape.save(rois, spatial_scale, grad_output.sym_size(2), grad_output.sym_size(3));
    return gradient;
  }

  static void backward(Gradients& gradients, const auto&... saved);
};

struct RoiSample {
  static constexpr std::string_view kSchema =
      "roi_sample(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
      "SymInt pooled_width) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_pooler;

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& rois, double spatial_scale,
                    SymInt pooled_height, SymInt pooled_width) {
    check_map(kCheckSample, "input", input, kLeastLatticeSide);
    check_positive(kCheckSample, "spatial_scale", spatial_scale);
    return sample_bins<Backend>(input,
                                {kCheckSample, rois, input, std::move(pooled_height),
                                 std::move(pooled_width), kLeastLatticeSide},
                                {spatial_scale, detection::Lattice::kCorners, 1});
  }

  using Saved = Tape<Tensor, std::vector<SymInt>, bool, double>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& rois, double spatial_scale,
                        SymInt pooled_height, SymInt pooled_width) {
    Tensor output = call<RoiSample>(input, rois, spatial_scale, std::move(pooled_height),
                                    std::move(pooled_width));
    tape.save(rois, input_size_of(input), is_channels_last(input), spatial_scale);
    return output;
  }

  static void backward(Gradients& gradients, const Tensor& rois,
                       const std::vector<SymInt>& input_size, bool channels_last,
                       double spatial_scale) {
    if (!gradients.wanted(0)) return;
    gradients[0] = call<RoiSampleBackward>(gradients.of_output(), rois, input_size, channels_last,
                                           spatial_scale);
  }
};

void RoiSampleBackward::backward(Gradients& gradients, const auto&... saved) {
  if (gradients.wanted(0)) gradients[0] = call<RoiSample>(gradients.of_output(), saved...);
}

}  // namespace encoding_ops::ops
