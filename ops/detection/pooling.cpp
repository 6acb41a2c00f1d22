// roi_pool and roi_crop, and the registration of all poolers.
#include "encoding_ops/detection.h"
#include "ops/core/gradients.h"
#include "ops/detection/align.h"
#include "ops/detection/composites.h"

namespace encoding_ops::ops {
namespace {

constexpr Checks kCheckPool("roi_pool");
constexpr Checks kCheckCrop("roi_crop");

struct RoiPoolBackward {
  static constexpr std::string_view kSchema =
      "_roi_pool_backward(Tensor grad_output, Tensor rois, Tensor argmax, SymInt[] input_size, "
      "bool channels_last, float spatial_scale) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_pooler_backward;

  template <typename Backend>
  static Tensor run(const Tensor& grad_output, const Tensor& rois, const Tensor& argmax,
                    c10::SymIntArrayRef input_size, bool channels_last, double spatial_scale) {
    const Bins bins = Bins::of_gradient(kCheckPool, rois, grad_output);
    kCheckPool("argmax", argmax).dtype(at::kInt).device_of(rois).shape(grad_output.sym_sizes());
    check_positive(kCheckPool, "spatial_scale", spatial_scale);
    Tensor gradient =
        empty_map_gradient(kCheckPool, "input_size", input_size, grad_output, channels_last, 1);
    if constexpr (kComputes<Backend>) {
      if (!need_kernel(grad_output.numel() == 0 || gradient.numel() == 0, gradient))
        return gradient;
      const Backend backend(grad_output);
      dispatch_floating(grad_output, [&]<typename T>() {
        detection::roi_pool_backward<T>(
            backend.context(), max_pooler(bins, gradient, spatial_scale),
            view<const T, 4>(grad_output), view<const int32_t, 4>(argmax), view<T, 4>(gradient));
      });
    }
    return gradient;
  }

  using Saved = Tape<Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& grad_output, const Tensor& rois,
                        const Tensor& argmax, c10::SymIntArrayRef input_size, bool channels_last,
                        double spatial_scale) {
    tape.save(rois, argmax);
    return call<RoiPoolBackward>(grad_output, rois, argmax, input_size, channels_last,
                                 spatial_scale);
  }

  static void backward(Gradients& gradients, const Tensor& rois, const Tensor& argmax) {
    if (!gradients.wanted(0)) return;
    gradients[0] = composite::read_maxima(gradients.of_output(), rois, argmax);
  }
};

// A derivative holds the chosen pixels fixed, so the kernel may as well choose them.
Tensor composite_roi_pool(const Tensor& input, const Tensor& rois, double spatial_scale,
                          const SymInt& pooled_height, const SymInt& pooled_width);

struct RoiPool {
  static constexpr std::string_view kSchema =
      "roi_pool(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
      "SymInt pooled_width) -> (Tensor output, Tensor argmax)";
  static constexpr auto kComposite = &composite_roi_pool;
  static constexpr VmapRule kVmap = fold_pooler;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input, const Tensor& rois,
                                        double spatial_scale, SymInt pooled_height,
                                        SymInt pooled_width) {
    check_map(kCheckPool, "input", input);
    check_positive(kCheckPool, "spatial_scale", spatial_scale);
    const Bins bins(kCheckPool, rois, input, std::move(pooled_height), std::move(pooled_width));
    const Tensor output = bins.empty_output_for(input, input.scalar_type());
    const Tensor argmax = bins.empty_output_for(input, at::kInt);
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0 || input.numel() == 0) return {output.zero_(), argmax.fill_(-1)};
      const Backend backend(input);
      dispatch_floating(input, [&]<typename T>() {
        detection::roi_pool<T>(backend.context(), max_pooler(bins, input, spatial_scale),
                               view<const T, 4>(input), view<T, 4>(output),
                               view<int32_t, 4>(argmax));
      });
    }
    return {output, argmax};
  }

  using Saved = Tape<Tensor, Tensor, std::vector<SymInt>, bool, double>;

  static std::tuple<Tensor, Tensor> forward(Saved tape, const Tensor& input, const Tensor& rois,
                                            double spatial_scale, SymInt pooled_height,
                                            SymInt pooled_width) {
    auto results = call<RoiPool>(input, rois, spatial_scale, std::move(pooled_height),
                                 std::move(pooled_width));
    tape.save(rois, std::get<1>(results), input_size_of(input), is_channels_last(input),
              spatial_scale);
    tape.skip_zero_gradients();  // argmax's would be as large as the output
    return results;
  }

  static void backward(Gradients& gradients, const Tensor& rois, const Tensor& argmax,
                       const std::vector<SymInt>& input_size, bool channels_last,
                       double spatial_scale) {
    if (!gradients.wanted(0) || !gradients.of_output().defined()) return;
    gradients[0] = call<RoiPoolBackward>(gradients.of_output(), rois, argmax, input_size,
                                         channels_last, spatial_scale);
  }
};

Tensor composite_roi_pool(const Tensor& input, const Tensor& rois, double spatial_scale,
                          const SymInt& pooled_height, const SymInt& pooled_width) {
  const auto [output, argmax] =
      call<RoiPool>(input.detach(), rois.detach(), spatial_scale, pooled_height, pooled_width);
  return composite::read_maxima(input, rois, argmax);
}

// Returns the output's sizes.
Sizes check_crop(const Tensor& input, const Tensor& grid) {
  check_map(kCheckCrop, "input", input);
  kCheckCrop("grid", grid)
      .floating()
      .device_of(input)
      .rank(4)
      .shape({grid.sym_size(0), grid.sym_size(1), grid.sym_size(2), 2});
  const auto grids = grid.sym_size(0).maybe_as_int();
  const auto images = input.sym_size(0).maybe_as_int();
  if (grids && images && (*images == 0 ? *grids : *grids % *images) != 0) {
    kCheckCrop.fail("grid", c10::str("a multiple of ", *images, " grids, the batch size"), "shape ",
                    grid.sym_sizes());
  }
  Sizes sizes{grid.sym_size(0), input.sym_size(1), grid.sym_size(1), grid.sym_size(2)};
  check_bin_count(kCheckCrop, "grid", sizes);
  return sizes;
}

// Calls launch(context, pooler, map).
template <typename Backend, typename Launch>
void launch_crop(const Tensor& input, const Tensor& given_grid, const Launch& launch) {
  const Backend backend(input);
  const Tensor grid = given_grid.to(compute_dtype(input));
  dispatch_floating(input, [&]<typename T>() {
    using Real = kernels::Compute<T>;
    const detection::RoiCrop<Real> pooler{
        .grid = view<const Real, 4>(grid),
        .grids_per_image = static_cast<int>(grid.size(0) / input.size(0)),
        .rows = static_cast<int>(grid.size(1)),
        .columns = static_cast<int>(grid.size(2)),
        .height = static_cast<int>(input.size(2)),
        .width = static_cast<int>(input.size(3))};
    launch(backend.context(), pooler, view<const T, 4>(input));
  });
}

struct RoiCropBackward {
  static constexpr std::string_view kSchema =
      "_roi_crop_backward(Tensor grad_output, Tensor input, Tensor grid, bool[2] wanted) "
      "-> (Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& grad_output, const Tensor& input,
                                        const Tensor& grid, std::array<bool, 2> wanted) {
    const Sizes sizes = check_crop(input, grid);
    kCheckCrop("grad_output", grad_output).device_of(input).dtype(input.scalar_type()).shape(sizes);

    const Tensor grad_input = gradient_like(input, wanted[0]);
    Tensor grad_grid = empty_gradient(grid, wanted[1]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(grad_output.numel() == 0, grad_input, grad_grid)) {
        if (wanted[1]) grad_grid = grad_grid.to(compute_dtype(input));
        launch_crop<Backend>(input, grid,
                             [&]<typename T>(const auto& context, const auto& pooler,
                                             const kernels::View<const T, 4>& map) {
                               detection::roi_crop_backward<T>(
                                   context, pooler, map,
                                   {.of_output = view<const T, 4>(grad_output),
                                    .of_map = view<T, 4>(grad_input),
                                    .of_grid = view<kernels::Compute<T>, 4>(grad_grid)});
                             });
        if (wanted[1]) grad_grid = grad_grid.to(grid.scalar_type());
      }
    }
    return {grad_input, grad_grid};
  }
};

struct RoiCrop {
  static constexpr std::string_view kSchema = "roi_crop(Tensor input, Tensor grid) -> Tensor";
  using Backward = RoiCropBackward;
  static constexpr auto kComposite = &composite::roi_crop;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput, kGrid };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& grid) {
    const Sizes sizes = check_crop(input, grid);
    Tensor output = empty_output(sizes, input.options(), input.suggest_memory_format());
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return output;
      launch_crop<Backend>(input, grid,
                           [&]<typename T>(const auto& context, const auto& pooler,
                                           const kernels::View<const T, 4>& map) {
                             detection::roi_crop<T>(context, pooler, map, view<T, 4>(output));
                           });
    }
    return output;
  }

  using Saved = Tape<Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& grid) {
    tape.save(input, grid);
    return call<RoiCrop>(input, grid);
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& grid) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kGrid)};
    std::tie(gradients[kInput], gradients[kGrid]) =
        call<RoiCropBackward>(gradients.of_output(), input, grid, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<RoiAlign, MultiscaleRoiAlign, RoiAlignBackward, RoiSample, RoiSampleBackward, RoiPool,
         RoiPoolBackward, RoiCrop>(library);
}

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::roi_align(const at::Tensor& input, const at::Tensor& rois,
                                   double spatial_scale, int64_t pooled_height,
                                   int64_t pooled_width, int64_t sampling_ratio, bool aligned) {
  return ops::call<ops::RoiAlign>(input, rois, spatial_scale, pooled_height, pooled_width,
                                  sampling_ratio, aligned);
}

at::Tensor encoding_ops::multiscale_roi_align(at::TensorList features, const at::Tensor& rois,
                                              at::ArrayRef<double> spatial_scales,
                                              int64_t pooled_height, int64_t pooled_width,
                                              int64_t sampling_ratio, bool aligned,
                                              double canonical_scale, int64_t canonical_level) {
  return ops::call<ops::MultiscaleRoiAlign>(features, rois, spatial_scales, pooled_height,
                                            pooled_width, sampling_ratio, aligned, canonical_scale,
                                            canonical_level);
}

at::Tensor encoding_ops::roi_sample(const at::Tensor& input, const at::Tensor& rois,
                                    double spatial_scale, int64_t pooled_height,
                                    int64_t pooled_width) {
  return ops::call<ops::RoiSample>(input, rois, spatial_scale, pooled_height, pooled_width);
}

std::tuple<at::Tensor, at::Tensor> encoding_ops::roi_pool(const at::Tensor& input,
                                                          const at::Tensor& rois,
                                                          double spatial_scale,
                                                          int64_t pooled_height,
                                                          int64_t pooled_width) {
  return ops::call<ops::RoiPool>(input, rois, spatial_scale, pooled_height, pooled_width);
}

at::Tensor encoding_ops::roi_crop(const at::Tensor& input, const at::Tensor& grid) {
  return ops::call<ops::RoiCrop>(input, grid);
}
