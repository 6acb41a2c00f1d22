// The operators on separable filters: `separable_conv` and `separable_conv_flow`.
#include "kernels/interpolation/separable.h"

#include "encoding_ops/interpolation.h"
#include "kernels/interpolation/centroid.h"
#include "ops/interpolation/composites.h"
#include "ops/interpolation/maps.h"

namespace encoding_ops::ops {
namespace {

// The inner operators report errors under the name that the user called.
constexpr Checks kCheckConv("separable_conv");
constexpr Checks kCheckFlow("separable_conv_flow");

// `first` is the operator's first argument.
void check_filters(const Checks& check, const Tensor& vertical, const Tensor& horizontal,
                   const Tensor& first) {
  check_feature_map(check, "vertical", vertical);
  check("vertical", vertical).mixes_with(first);
  check.require(known_taps(vertical) > 0, "vertical", "of at least one channel", "shape ",
                vertical.sym_sizes());
  check("horizontal", horizontal).mixes_with(first).shape(vertical.sym_sizes());
}

void check_conv(const Tensor& input, const Tensor& vertical, const Tensor& horizontal) {
  check_feature_map(kCheckConv, "input", input);
  check_filters(kCheckConv, vertical, horizontal, input);
  const c10::SymInt margin = vertical.sym_size(1) - 1;
  kCheckConv("input", input)
      .shape({vertical.sym_size(0), input.sym_size(1), vertical.sym_size(2) + margin,
              vertical.sym_size(3) + margin});
}

template <typename Real>
interpolation::SeparableInputs<Real> conv_inputs(const Tensor& input, const Tensor& vertical,
                                                 const Tensor& horizontal) {
  return {any_map<const Real>(input), any_map<const Real>(vertical),
          any_map<const Real>(horizontal)};
}

struct SeparableConvBackward {
  static constexpr std::string_view kSchema =
      "_separable_conv_backward(Tensor grad_output, Tensor input, Tensor vertical, "
      "Tensor horizontal, bool[3] wanted) -> (Tensor, Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor> run(const Tensor& grad_output, const Tensor& input,
                                                const Tensor& vertical, const Tensor& horizontal,
                                                std::array<bool, 3> wanted) {
    check_conv(input, vertical, horizontal);
    kCheckConv("grad_output", grad_output)
        .device_of(input)
        .dtype(input.scalar_type())
        .shape(with_channels(vertical, input.sym_size(1)));

    const Tensor grad_input = gradient_like(input, wanted[0]);
    const Tensor grad_vertical = gradient_like(vertical, wanted[1]);
    const Tensor grad_horizontal = gradient_like(horizontal, wanted[2]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(grad_output.numel() == 0, grad_input, grad_vertical, grad_horizontal)) {
        launch_for<Backend>(input, [&]<typename Real>(const auto& context) {
          interpolation::convolve_backward(context, conv_inputs<Real>(input, vertical, horizontal),
                                           {.of_output = any_map<const Real>(grad_output),
                                            .of_input = any_map<Real>(grad_input),
                                            .of_vertical = any_map<Real>(grad_vertical),
                                            .of_horizontal = any_map<Real>(grad_horizontal)});
        });
      }
    }
    return {grad_input, grad_vertical, grad_horizontal};
  }
};

struct SeparableConv {
  static constexpr std::string_view kSchema =
      "separable_conv(Tensor input, Tensor vertical, Tensor horizontal) -> Tensor";
  using Backward = SeparableConvBackward;
  static constexpr size_t kLinearArguments = 3;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput, kVertical, kHorizontal };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& vertical, const Tensor& horizontal) {
    check_conv(input, vertical, horizontal);
    Tensor output = empty_output(with_channels(vertical, input.sym_size(1)), input.options(),
                                 input.suggest_memory_format());
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return output;
      launch_for<Backend>(input, [&]<typename Real>(const auto& context) {
        interpolation::convolve(context, conv_inputs<Real>(input, vertical, horizontal),
                                any_map<Real>(output));
      });
    }
    return output;
  }

  using Saved = Tape<Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& vertical,
                        const Tensor& horizontal) {
    tape.save(input, vertical, horizontal);
    return call<SeparableConv>(input, vertical, horizontal);
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& vertical,
                       const Tensor& horizontal) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kVertical),
                            gradients.wanted(kHorizontal)};
    std::tie(gradients[kInput], gradients[kVertical], gradients[kHorizontal]) =
        call<SeparableConvBackward>(gradients.of_output(), input, vertical, horizontal, wanted);
  }
};

constexpr int kMoments = 4;

// The result of `separable_conv_flow`, and if asked for, the moments.
template <typename Backend>
std::tuple<Tensor, Tensor> centroids(const Tensor& vertical, const Tensor& horizontal,
                                     bool with_moments) {
  check_filters(kCheckFlow, vertical, horizontal, vertical);
  const Tensor output = empty_output(with_channels(vertical, 2), vertical.options());
  const Tensor moments =
      with_moments ? empty_output(with_channels(vertical, kMoments), compute_options(vertical))
                   : Tensor();
  if constexpr (kComputes<Backend>) {
    if (output.numel() == 0) return {output, moments};
    launch_for<Backend>(vertical, [&]<typename Real>(const auto& context) {
      interpolation::find_centroids<Real>(
          context, {{any_map<const Real>(horizontal), any_map<const Real>(vertical)}},
          any_map<Real>(output), any_map<Real>(moments));
    });
  }
  return {output, moments};
}

struct SeparableConvFlowWithMoments {
  static constexpr std::string_view kSchema =
      "_separable_conv_flow(Tensor vertical, Tensor horizontal) -> (Tensor output, Tensor moments)";
  static constexpr auto kComposite = &composite::separable_conv_flow;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& vertical, const Tensor& horizontal) {
    return centroids<Backend>(vertical, horizontal, /*with_moments=*/true);
  }
};

// The filters give their gradients a shape, a dtype and a format. Their values are not read.
struct SeparableConvFlowBackward {
  static constexpr std::string_view kSchema =
      "_separable_conv_flow_backward(Tensor grad_output, Tensor vertical, Tensor horizontal, "
      "Tensor moments, bool[2] wanted) -> (Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& grad_output, const Tensor& vertical,
                                        const Tensor& horizontal, const Tensor& moments,
                                        std::array<bool, 2> wanted) {
    check_filters(kCheckFlow, vertical, horizontal, vertical);
    kCheckFlow("grad_output", grad_output)
        .device_of(vertical)
        .dtype(vertical.scalar_type())
        .shape(with_channels(vertical, 2));
    kCheckFlow("moments", moments)
        .device_of(vertical)
        .dtype(compute_dtype(vertical))
        .shape(with_channels(vertical, kMoments));

    const Tensor grad_vertical = gradient_like(vertical, wanted[0]);
    const Tensor grad_horizontal = gradient_like(horizontal, wanted[1]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(vertical.numel() == 0, grad_vertical, grad_horizontal)) {
        launch_for<Backend>(vertical, [&]<typename Real>(const auto& context) {
          interpolation::find_centroids_backward<Real>(
              context, any_map<const Real>(grad_output), any_map<const Real>(moments),
              {{any_map<Real>(grad_horizontal), any_map<Real>(grad_vertical)}});
        });
      }
    }
    return {grad_vertical, grad_horizontal};
  }
};

struct SeparableConvFlow {
  static constexpr std::string_view kSchema =
      "separable_conv_flow(Tensor vertical, Tensor horizontal) -> Tensor";
  using Backward = SeparableConvFlowBackward;
  static constexpr auto kComposite = &composite::separable_conv_flow;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kVertical, kHorizontal };

  template <typename Backend>
  static Tensor run(const Tensor& vertical, const Tensor& horizontal) {
    return std::get<0>(centroids<Backend>(vertical, horizontal, /*with_moments=*/false));
  }

  using Saved = Tape<Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& vertical, const Tensor& horizontal) {
    if (!records_gradient(vertical, horizontal))
      return call<SeparableConvFlow>(vertical, horizontal);
    auto [output, moments] = call<SeparableConvFlowWithMoments>(vertical, horizontal);
    tape.save(vertical, horizontal, moments);
    return output;
  }

  static void backward(Gradients& gradients, const Tensor& vertical, const Tensor& horizontal,
                       const Tensor& moments) {
    const std::array wanted{gradients.wanted(kVertical), gradients.wanted(kHorizontal)};
    std::tie(gradients[kVertical], gradients[kHorizontal]) = call<SeparableConvFlowBackward>(
        gradients.of_output(), vertical, horizontal, moments, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<SeparableConv, SeparableConvFlow, SeparableConvFlowWithMoments>(library);
}

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::separable_conv(const at::Tensor& input, const at::Tensor& vertical,
                                        const at::Tensor& horizontal) {
  return ops::call<ops::SeparableConv>(input, vertical, horizontal);
}

at::Tensor encoding_ops::separable_conv_flow(const at::Tensor& vertical,
                                             const at::Tensor& horizontal) {
  return ops::call<ops::SeparableConvFlow>(vertical, horizontal);
}
