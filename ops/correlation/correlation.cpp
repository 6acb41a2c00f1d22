// The operators `correlation` and `flownet_correlation`: two ways to describe one cost volume.
#include "kernels/correlation/correlation.h"

#include <array>
#include <vector>

#include "encoding_ops/correlation.h"
#include "ops/core/gradients.h"
#include "ops/core/operator.h"
#include "ops/correlation/feature_map.h"

namespace encoding_ops::ops {
namespace {

namespace correlation = kernels::correlation;
using kernels::kMaxSide;
using Ints = at::IntArrayRef;
using Wanted = std::array<bool, 2>;
using TwoGradients = std::tuple<Tensor, Tensor>;

// Checked settings, in the terms that both operators share.
struct Settings {
  Checks check;
  std::array<correlation::Axis, 2> axes;  // without their sizes
  std::array<int64_t, 2> least_size;      // that gives one output; padding can make it negative
  int64_t mean_over = 0;                  // terms per channel, or 0 for a sum
  bool flat_patch = false;                // displacements are one dimension of the output
};

Settings sampler_settings(Ints kernel_size, Ints patch_size, Ints stride, Ints padding,
                          Ints dilation, Ints dilation_patch) {
  Settings settings{Checks("correlation"), {}, {}};
  const auto check_pair = [&](std::string_view name, Ints values, int64_t least) {
    settings.check.require(values.size() == 2, name, "one integer or two", values);
    for (const int64_t value : values) check_range(settings.check, name, value, least, kMaxSide);
  };
  check_pair("kernel_size", kernel_size, 1);
  check_pair("patch_size", patch_size, 1);
  check_pair("stride", stride, 1);
  check_pair("padding", padding, 0);
  check_pair("dilation", dilation, 0);
  check_pair("dilation_patch", dilation_patch, 0);

  for (size_t i = 0; i < 2; ++i) {
    // A single tap has no spacing, and spatial_correlation_sampler takes 0 for it.
    if (kernel_size[i] > 1) check_range(settings.check, "dilation", dilation[i], 1, kMaxSide);
    if (patch_size[i] > 1)
      check_range(settings.check, "dilation_patch", dilation_patch[i], 1, kMaxSide);
    settings.check.require(dilation_patch[i] * (patch_size[i] - 1) < kMaxSide, "patch_size",
                           "narrower than 2^29 pixels once dilated", patch_size,
                           " with dilation_patch ", dilation_patch);
    settings.axes[i] = {.kernel = kernel_size[i],
                        .patch = patch_size[i],
                        .stride = stride[i],
                        .padding = padding[i],
                        .dilation = std::max<int64_t>(dilation[i], 1),
                        .patch_dilation = std::max<int64_t>(dilation_patch[i], 1)};
    settings.least_size[i] = dilation[i] * (kernel_size[i] - 1) + 1 - 2 * padding[i];
  }
  return settings;
}

Settings flownet_settings(int64_t pad_size, int64_t kernel_size, int64_t max_displacement,
                          int64_t stride1, int64_t stride2) {
  constexpr Checks kCheck("flownet_correlation");
  constexpr int64_t kMost = kMaxSide / 2;  // so that the padding and the patch's extent fit too
  check_range(kCheck, "pad_size", pad_size, 0, kMost);
  check_range(kCheck, "kernel_size", kernel_size, 1, kMost);
  check_range(kCheck, "max_displacement", max_displacement, 0, kMost);
  check_range(kCheck, "stride1", stride1, 1, kMost);
  check_range(kCheck, "stride2", stride2, 1, kMost);

  // As in FlowNet2, an even kernel loses a tap but not its divisor, and the first window is centred
  // on max_displacement - pad_size whatever its radius.
  const int64_t radius = (kernel_size - 1) / 2;
  const correlation::Axis axis{.kernel = 2 * radius + 1,
                               .patch = 2 * (max_displacement / stride2) + 1,
                               .stride = stride1,
                               .padding = pad_size + radius - max_displacement,
                               .patch_dilation = stride2};
  const int64_t least_size = 2 * (max_displacement + radius - pad_size) + 1;
  return {.check = kCheck,
          .axes = {axis, axis},
          .least_size = {least_size, least_size},
          .mean_over = kernel_size * kernel_size,
          .flat_patch = true};
}

// Checked inputs, and both passes over them.
class CostVolume {
 public:
  CostVolume(const Tensor& input1, const Tensor& input2, const Settings& settings)
      : input1_(input1), input2_(input2), settings_(settings) {
    const Checks& check = settings.check;
    check_feature_map(check, "input1", input1);
    check("input2", input2).like(input1);
    if (settings.mean_over != 0) {
      check.require(expect(input1.sym_size(1).sym_gt(0)), "input1", "of at least one channel",
                    "shape ", input1.sym_sizes());
    }

    const auto& [y, x] = settings.axes;
    output_sizes_ = {input1.sym_size(0), y.patch * x.patch};
    if (!settings.flat_patch) output_sizes_ = {input1.sym_size(0), y.patch, x.patch};
    output_sizes_.append({output_size(0), output_size(1)});
    check_frame(check, "the output", output_sizes_);
    check.countable("the output", output_sizes_);
  }

  template <typename Backend>
  [[nodiscard]] Tensor forward() const {
    Tensor output = empty_output(output_sizes_, input1_.options());
    if constexpr (kComputes<Backend>) {
      if (input1_.numel() == 0) return output.zero_();
      const Backend backend(input1_);
      const EvenlySpaced first(input1_);
      const EvenlySpaced second(input2_);
      dispatch_floating(input1_, [&]<typename T>() {
        correlation::correlate<T>(backend.context(), {.geometry = geometry(),
                                                      .first = first.view<const T>(),
                                                      .second = second.view<const T>(),
                                                      .output = output_view<T>(output)});
      });
    }
    return output;
  }

  template <typename Backend>
  [[nodiscard]] TwoGradients backward(const Tensor& grad_output, Wanted wanted) const {
    settings_.check("grad_output", grad_output)
        .device_of(input1_)
        .dtype(input1_.scalar_type())
        .shape(output_sizes_);
    const Tensor grad_first = empty_gradient(input1_, wanted[0]);
    const Tensor grad_second = empty_gradient(input2_, wanted[1]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(input1_.numel() == 0, grad_first, grad_second)) {
        const Backend backend(input1_);
        const EvenlySpaced first(input1_);
        const EvenlySpaced second(input2_);
        dispatch_floating(input1_, [&]<typename T>() {
          correlation::correlate_backward<T>(backend.context(),
                                             {.geometry = geometry(),
                                              .grad_output = output_view<const T>(grad_output),
                                              .first = first.view<const T>(),
                                              .second = second.view<const T>(),
                                              .grad_first = view<T, 4>(grad_first),
                                              .grad_second = view<T, 4>(grad_second)});
        });
      }
    }
    return {grad_first, grad_second};
  }

 private:
  [[nodiscard]] c10::SymInt output_size(int axis) const {
    const auto& [height, width] = settings_.least_size;
    const c10::SymInt room = input1_.sym_size(2 + axis) - settings_.least_size[axis];
    if (!expect(room.sym_ge(0))) {
      settings_.check.fail("input1",
                           c10::str("at least ", std::max<int64_t>(height, 0), " high and ",
                                    std::max<int64_t>(width, 0), " wide for these settings"),
                           "shape ", input1_.sym_sizes());
    }
    return room / settings_.axes[axis].stride + 1;
  }

  [[nodiscard]] correlation::Geometry geometry() const {
    const auto sized = [&](int axis) {
      correlation::Axis result = settings_.axes[axis];
      result.size = input1_.size(2 + axis);
      result.outputs = output_size(axis).expect_int();
      return result;
    };
    const double terms =
        static_cast<double>(settings_.mean_over) * static_cast<double>(input1_.size(1));
    return {.y = sized(0), .x = sized(1), .scale = settings_.mean_over == 0 ? 1 : 1 / terms};
  }

  template <typename T>
  [[nodiscard]] kernels::View<T, 5> output_view(const Tensor& tensor) const {
    if (!settings_.flat_patch) return view<T, 5>(tensor);
    const auto [data, sizes, strides] = view<T, 4>(tensor);
    const auto& [y, x] = settings_.axes;
    return {data,
            {sizes[0], y.patch, x.patch, sizes[2], sizes[3]},
            {strides[0], x.patch * strides[1], strides[1], strides[2], strides[3]}};
  }

  const Tensor& input1_;
  const Tensor& input2_;
  Settings settings_;
  c10::SymDimVector output_sizes_;
};

template <typename Backward, typename... Saved>
void set_gradients(Gradients& gradients, const Saved&... saved) {
  std::tie(gradients[0], gradients[1]) = call<Backward>(
      gradients.of_output(), saved..., Wanted{gradients.wanted(0), gradients.wanted(1)});
}

struct CorrelationBackward {
  static constexpr std::string_view kSchema =
      "_correlation_backward(Tensor grad_output, Tensor input1, Tensor input2, "
      "int[2] kernel_size, int[2] patch_size, int[2] stride, int[2] padding, int[2] dilation, "
      "int[2] dilation_patch, bool[2] wanted) -> (Tensor, Tensor)";

  template <typename Backend>
  static TwoGradients run(const Tensor& grad_output, const Tensor& input1, const Tensor& input2,
                          Ints kernel_size, Ints patch_size, Ints stride, Ints padding,
                          Ints dilation, Ints dilation_patch, Wanted wanted) {
    const Settings settings =
        sampler_settings(kernel_size, patch_size, stride, padding, dilation, dilation_patch);
    return CostVolume(input1, input2, settings).backward<Backend>(grad_output, wanted);
  }
};

struct Correlation {
  static constexpr std::string_view kSchema =
      "correlation(Tensor input1, Tensor input2, int[2] kernel_size=1, int[2] patch_size=1, "
      "int[2] stride=1, int[2] padding=0, int[2] dilation=1, int[2] dilation_patch=1) -> Tensor";
  using Backward = CorrelationBackward;
  static constexpr size_t kLinearArguments = 2;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static Tensor run(const Tensor& input1, const Tensor& input2, Ints kernel_size, Ints patch_size,
                    Ints stride, Ints padding, Ints dilation, Ints dilation_patch) {
    const Settings settings =
        sampler_settings(kernel_size, patch_size, stride, padding, dilation, dilation_patch);
    return CostVolume(input1, input2, settings).forward<Backend>();
  }

  using List = std::vector<int64_t>;
  using Saved = Tape<Tensor, Tensor, List, List, List, List, List, List>;

  static Tensor forward(Saved tape, const Tensor& input1, const Tensor& input2, Ints kernel_size,
                        Ints patch_size, Ints stride, Ints padding, Ints dilation,
                        Ints dilation_patch) {
    tape.save(input1, input2, kernel_size.vec(), patch_size.vec(), stride.vec(), padding.vec(),
              dilation.vec(), dilation_patch.vec());
    return call<Correlation>(input1, input2, kernel_size, patch_size, stride, padding, dilation,
                             dilation_patch);
  }

  static void backward(Gradients& gradients, const auto&... saved) {
    set_gradients<Backward>(gradients, saved...);
  }

  static Tensor autocast(const Tensor& input1, const Tensor& input2, Ints kernel_size,
                         Ints patch_size, Ints stride, Ints padding, Ints dilation,
                         Ints dilation_patch) {
    return call<Correlation>(promoted(input1, input2), promoted(input2, input1), kernel_size,
                             patch_size, stride, padding, dilation, dilation_patch);
  }
};

struct FlowNetCorrelationBackward {
  static constexpr std::string_view kSchema =
      "_flownet_correlation_backward(Tensor grad_output, Tensor input1, Tensor input2, "
      "int pad_size, int kernel_size, int max_displacement, int stride1, int stride2, "
      "bool[2] wanted) -> (Tensor, Tensor)";

  template <typename Backend>
  static TwoGradients run(const Tensor& grad_output, const Tensor& input1, const Tensor& input2,
                          int64_t pad_size, int64_t kernel_size, int64_t max_displacement,
                          int64_t stride1, int64_t stride2, Wanted wanted) {
    const Settings settings =
        flownet_settings(pad_size, kernel_size, max_displacement, stride1, stride2);
    return CostVolume(input1, input2, settings).backward<Backend>(grad_output, wanted);
  }
};

struct FlowNetCorrelation {
  static constexpr std::string_view kSchema =
      "flownet_correlation(Tensor input1, Tensor input2, int pad_size, int kernel_size, "
      "int max_displacement, int stride1, int stride2) -> Tensor";
  using Backward = FlowNetCorrelationBackward;
  static constexpr size_t kLinearArguments = 2;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static Tensor run(const Tensor& input1, const Tensor& input2, int64_t pad_size,
                    int64_t kernel_size, int64_t max_displacement, int64_t stride1,
                    int64_t stride2) {
    const Settings settings =
        flownet_settings(pad_size, kernel_size, max_displacement, stride1, stride2);
    return CostVolume(input1, input2, settings).forward<Backend>();
  }

  using Saved = Tape<Tensor, Tensor, int64_t, int64_t, int64_t, int64_t, int64_t>;

  static Tensor forward(Saved tape, const Tensor& input1, const Tensor& input2, int64_t pad_size,
                        int64_t kernel_size, int64_t max_displacement, int64_t stride1,
                        int64_t stride2) {
    tape.save(input1, input2, pad_size, kernel_size, max_displacement, stride1, stride2);
    return call<FlowNetCorrelation>(input1, input2, pad_size, kernel_size, max_displacement,
                                    stride1, stride2);
  }

  static void backward(Gradients& gradients, const auto&... saved) {
    set_gradients<Backward>(gradients, saved...);
  }

  static Tensor autocast(const Tensor& input1, const Tensor& input2, int64_t pad_size,
                         int64_t kernel_size, int64_t max_displacement, int64_t stride1,
                         int64_t stride2) {
    return call<FlowNetCorrelation>(promoted(input1, input2), promoted(input2, input1), pad_size,
                                    kernel_size, max_displacement, stride1, stride2);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<Correlation, FlowNetCorrelation>(library); }

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::correlation(const at::Tensor& input1, const at::Tensor& input2,
                                     const CorrelationOptions& options) {
  return ops::call<ops::Correlation>(input1, input2, options.kernel_size, options.patch_size,
                                     options.stride, options.padding, options.dilation,
                                     options.dilation_patch);
}

at::Tensor encoding_ops::flownet_correlation(const at::Tensor& input1, const at::Tensor& input2,
                                             const FlowNetCorrelationOptions& options) {
  return ops::call<ops::FlowNetCorrelation>(input1, input2, options.pad_size, options.kernel_size,
                                            options.max_displacement, options.stride1,
                                            options.stride2);
}
