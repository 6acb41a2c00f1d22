// The operators that move an image along a flow: `flow_warp`, `filter_interpolation` and
// `softsplat`.
#include "kernels/interpolation/warping.h"

#include <cmath>
#include <string>

#include "encoding_ops/interpolation.h"
#include "kernels/interpolation/splat.h"
#include "ops/interpolation/composites.h"
#include "ops/interpolation/maps.h"

namespace encoding_ops::ops {
namespace {

using interpolation::SplatMode;

void check_image_and_flow(const Checks& check, const Tensor& input, const Tensor& flow) {
  check_feature_map(check, "input", input);
  check("flow", flow).mixes_with(input).shape(with_channels(input, 2));
}

Tensor empty_image_like(const Tensor& input) {
  return empty_output(input.sym_sizes(), input.options(), input.suggest_memory_format());
}

// The checked arguments of `filter_interpolation`, or without a filter of `flow_warp`.
class Warp {
 public:
  Warp(const Tensor& input, const Tensor& flow, const OptionalTensor& filter)
      : input_(input),
        flow_(flow),
        filter_(filter),
        check_(filter ? "filter_interpolation" : "flow_warp") {
    check_image_and_flow(check_, input, flow);
    if (!filter) return;
    check_feature_map(check_, "filter", *filter);
    check_("filter", *filter).mixes_with(input).shape(with_channels(input, filter->sym_size(1)));
    const int64_t taps = known_taps(*filter);
    const int64_t side = std::llround(std::sqrt(static_cast<double>(taps)));
    check_.require(taps > 0 && side * side == taps, "filter",
                   "of K * K channels, for some K of at least 1", "shape ", filter->sym_sizes());
  }

  template <typename Backend>
  [[nodiscard]] Tensor forward() const {
    Tensor output = empty_image_like(input_);
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return output;
      launch_for<Backend>(input_, [&]<typename Real>(const auto& context) {
        interpolation::warp(context, inputs<Real>(), any_map<Real>(output));
      });
    }
    return output;
  }

  template <typename Backend>
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output,
                                                            std::array<bool, 3> wanted) const {
    check_("grad_output", grad_output).like(input_);
    const Tensor grad_input = gradient_like(input_, wanted[0]);
    const Tensor grad_flow = gradient_like(flow_, wanted[1]);
    const Tensor grad_filter = gradient_like(filter_, wanted[2]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(input_.numel() == 0, grad_input, grad_flow, grad_filter)) {
        launch_for<Backend>(input_, [&]<typename Real>(const auto& context) {
          interpolation::warp_backward(context, inputs<Real>(),
                                       {.of_output = any_map<const Real>(grad_output),
                                        .of_input = any_map<Real>(grad_input),
                                        .of_flow = any_map<Real>(grad_flow),
                                        .of_filter = any_map<Real>(grad_filter)});
        });
      }
    }
    return {grad_input, grad_flow, grad_filter};
  }

 private:
  template <typename Real>
  [[nodiscard]] interpolation::WarpInputs<Real> inputs() const {
    return {any_map<const Real>(input_), any_map<const Real>(flow_), any_map<const Real>(filter_)};
  }

  const Tensor& input_;
  const Tensor& flow_;
  OptionalTensor filter_;
  Checks check_;
};

struct FlowWarpBackward {
  static constexpr std::string_view kSchema =
      "_flow_warp_backward(Tensor grad_output, Tensor input, Tensor flow, bool[2] wanted) "
      "-> (Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& grad_output, const Tensor& input,
                                        const Tensor& flow, std::array<bool, 2> wanted) {
    const auto [grad_input, grad_flow, no_filter] =
        Warp(input, flow, std::nullopt).backward<Backend>(grad_output, {wanted[0], wanted[1]});
    return {grad_input, grad_flow};
  }
};

struct FlowWarp {
  static constexpr std::string_view kSchema = "flow_warp(Tensor input, Tensor flow) -> Tensor";
  using Backward = FlowWarpBackward;
  static constexpr auto kComposite = &composite::flow_warp;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput, kFlow };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& flow) {
    return Warp(input, flow, std::nullopt).forward<Backend>();
  }

  using Saved = Tape<Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& flow) {
    tape.save(input, flow);
    return call<FlowWarp>(input, flow);
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& flow) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kFlow)};
    std::tie(gradients[kInput], gradients[kFlow]) =
        call<FlowWarpBackward>(gradients.of_output(), input, flow, wanted);
  }
};

struct FilterInterpolationBackward {
  static constexpr std::string_view kSchema =
      "_filter_interpolation_backward(Tensor grad_output, Tensor input, Tensor flow, "
      "Tensor filter, bool[3] wanted) -> (Tensor, Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor> run(const Tensor& grad_output, const Tensor& input,
                                                const Tensor& flow, const Tensor& filter,
                                                std::array<bool, 3> wanted) {
    return Warp(input, flow, filter).backward<Backend>(grad_output, wanted);
  }
};

struct FilterInterpolation {
  static constexpr std::string_view kSchema =
      "filter_interpolation(Tensor input, Tensor flow, Tensor filter) -> Tensor";
  using Backward = FilterInterpolationBackward;
  static constexpr auto kComposite = &composite::filter_interpolation;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput, kFlow, kFilter };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& flow, const Tensor& filter) {
    return Warp(input, flow, filter).forward<Backend>();
  }

  using Saved = Tape<Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& flow, const Tensor& filter) {
    tape.save(input, flow, filter);
    return call<FilterInterpolation>(input, flow, filter);
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& flow,
                       const Tensor& filter) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kFlow),
                            gradients.wanted(kFilter)};
    std::tie(gradients[kInput], gradients[kFlow], gradients[kFilter]) =
        call<FilterInterpolationBackward>(gradients.of_output(), input, flow, filter, wanted);
  }
};

// The checked arguments of `softsplat`.
struct Splat {
  static constexpr Checks kCheck{"softsplat"};

  const Tensor& input;
  const Tensor& flow;
  const OptionalTensor& metric;
  SplatMode mode;

  Splat(const Tensor& input, const Tensor& flow, const OptionalTensor& metric,
        std::string_view mode_name)
      : input(input), flow(flow), metric(metric), mode(parse_mode(mode_name)) {
    check_image_and_flow(kCheck, input, flow);
    if (mode == SplatMode::kLinear || mode == SplatMode::kSoft) {
      if (!present(metric))
        kCheck.fail("metric", c10::str("a tensor in mode '", mode_name, "'"), "None");
    } else if (present(metric)) {
      kCheck.fail("metric", c10::str("None in mode '", mode_name, "'"), "a tensor");
    }
    kCheck("metric", metric).mixes_with(input).shape(with_channels(input, 1));
  }

  static SplatMode parse_mode(std::string_view name) {
    if (name == "sum") return SplatMode::kSum;
    if (name == "avg") return SplatMode::kAverage;
    if (name == "linear") return SplatMode::kLinear;
    if (name == "soft") return SplatMode::kSoft;
    kCheck.fail("mode", "'sum', 'avg', 'linear' or 'soft'", "'", name, "'");
  }

  [[nodiscard]] bool has_totals() const { return mode != SplatMode::kSum; }
  [[nodiscard]] auto totals_sizes() const {
    return with_channels(input, mode == SplatMode::kSoft ? 2 : 1);
  }

  template <typename Real>
  [[nodiscard]] interpolation::SplatInputs<Real> inputs() const {
    return {any_map<const Real>(input), any_map<const Real>(flow), any_map<const Real>(metric),
            mode};
  }
};

// In mode "sum" there are no totals.
struct SoftsplatWithTotals {
  static constexpr std::string_view kSchema =
      "_softsplat(Tensor input, Tensor flow, Tensor? metric, str mode) "
      "-> (Tensor output, Tensor totals)";
  static constexpr auto kComposite = &composite::softsplat;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input, const Tensor& flow,
                                        const OptionalTensor& metric, std::string_view mode) {
    const Splat splat(input, flow, metric, mode);
    const Tensor output = empty_image_like(input);
    const Tensor totals =
        splat.has_totals() ? empty_output(splat.totals_sizes(), compute_options(input)) : Tensor();
    if constexpr (kComputes<Backend>) {
      if (need_kernel(input.numel() == 0, output, totals)) {
        launch_for<Backend>(input, [&]<typename Real>(const auto& context) {
          interpolation::splat(context, splat.inputs<Real>(), any_map<Real>(output),
                               view<Real, 4>(totals));
        });
      }
    }
    return {output, totals};
  }
};

struct SoftsplatBackward {
  static constexpr std::string_view kSchema =
      "_softsplat_backward(Tensor grad_output, Tensor input, Tensor flow, Tensor? metric, "
      "Tensor? totals, str mode, bool[3] wanted) -> (Tensor, Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor> run(const Tensor& grad_output, const Tensor& input,
                                                const Tensor& flow, const OptionalTensor& metric,
                                                const OptionalTensor& totals, std::string_view mode,
                                                std::array<bool, 3> wanted) {
    const Splat splat(input, flow, metric, mode);
    Splat::kCheck("grad_output", grad_output).like(input);
    const Tensor given_totals = splat.has_totals() ? totals.value_or(Tensor()) : Tensor();
    if (splat.has_totals()) {
      Splat::kCheck("totals", given_totals)
          .device_of(input)
          .dtype(compute_dtype(input))
          .shape(splat.totals_sizes());
    }

    const Tensor grad_input = gradient_like(input, wanted[0]);
    const Tensor grad_flow = gradient_like(flow, wanted[1]);
    const Tensor grad_metric = gradient_like(metric, wanted[2]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(input.numel() == 0, grad_input, grad_flow, grad_metric)) {
        const Tensor dense_totals = splat.has_totals() ? given_totals.contiguous() : Tensor();
        launch_for<Backend>(input, [&]<typename Real>(const auto& context) {
          interpolation::splat_backward(context, splat.inputs<Real>(),
                                        view<const Real, 4>(dense_totals),
                                        {.of_output = any_map<const Real>(grad_output),
                                         .of_input = any_map<Real>(grad_input),
                                         .of_flow = any_map<Real>(grad_flow),
                                         .of_metric = any_map<Real>(grad_metric)});
        });
      }
    }
    return {grad_input, grad_flow, grad_metric};
  }
};

struct Softsplat {
  static constexpr std::string_view kSchema =
      R"(softsplat(Tensor input, Tensor flow, Tensor? metric=None, str mode="sum") -> Tensor)";
  using Backward = SoftsplatBackward;
  static constexpr auto kComposite = &composite::softsplat;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput, kFlow, kMetric };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& flow, const OptionalTensor& metric,
                    std::string_view mode) {
    return std::get<0>(SoftsplatWithTotals::run<Backend>(input, flow, metric, mode));
  }

  using Saved = Tape<Tensor, Tensor, OptionalTensor, OptionalTensor, std::string>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& flow,
                        const OptionalTensor& metric, std::string_view mode) {
    auto [output, totals] = call<SoftsplatWithTotals>(input, flow, metric, mode);
    tape.save(input, flow, metric, totals, std::string(mode));
    return output;
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& flow,
                       const OptionalTensor& metric, const OptionalTensor& totals,
                       const std::string& mode) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kFlow),
                            gradients.wanted(kMetric)};
    std::tie(gradients[kInput], gradients[kFlow], gradients[kMetric]) =
        call<SoftsplatBackward>(gradients.of_output(), input, flow, metric, totals, mode, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<FlowWarp, FilterInterpolation, Softsplat, SoftsplatWithTotals>(library);
}

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::flow_warp(const at::Tensor& input, const at::Tensor& flow) {
  return ops::call<ops::FlowWarp>(input, flow);
}

at::Tensor encoding_ops::filter_interpolation(const at::Tensor& input, const at::Tensor& flow,
                                              const at::Tensor& filter) {
  return ops::call<ops::FilterInterpolation>(input, flow, filter);
}

at::Tensor encoding_ops::softsplat(const at::Tensor& input, const at::Tensor& flow,
                                   const std::optional<at::Tensor>& metric, std::string_view mode) {
  return ops::call<ops::Softsplat>(input, flow, metric, mode);
}
