// `flow_projection`, `depth_flow_projection` and `min_depth_flow_projection`.
#include "kernels/interpolation/projection.h"

#include "encoding_ops/interpolation.h"
#include "ops/interpolation/composites.h"
#include "ops/interpolation/maps.h"

namespace encoding_ops::ops {
namespace {

// The checked arguments of any of the three.
struct Projection {
  const Tensor& flow;
  const OptionalTensor& inv_depth;
  bool nearest;
  bool fill_holes;
  Checks check{public_name()};

  Projection(const Tensor& flow, const OptionalTensor& inv_depth, bool nearest, bool fill_holes)
      : flow(flow), inv_depth(inv_depth), nearest(nearest), fill_holes(fill_holes) {
    check_feature_map(check, "flow", flow);
    check("flow", flow).shape(with_channels(flow, 2));
    check.require(inv_depth || !nearest, "inv_depth", "a tensor", "None");
    if (inv_depth) check("inv_depth", *inv_depth).mixes_with(flow).shape(with_channels(flow, 1));
  }

  // The inner operators report errors under the name that the user called.
  [[nodiscard]] std::string_view public_name() const {
    if (nearest) return "min_depth_flow_projection";
    return inv_depth ? "depth_flow_projection" : "flow_projection";
  }

  [[nodiscard]] at::ScalarType support_dtype() const {
    return nearest ? at::kInt : compute_dtype(flow);
  }

  // Calls launch.operator()<Support>(context, ProjectionInputs<Real>).
  template <typename Backend, typename Launch>
  void launch(const Launch& launch) const {
    launch_for<Backend>(flow, [&]<typename Real>(const auto& context) {
      const interpolation::ProjectionInputs<Real> inputs{
          any_map<const Real>(flow), any_map<const Real>(inv_depth), fill_holes};
      nearest ? launch.template operator()<int32_t>(context, inputs)
              : launch.template operator()<Real>(context, inputs);
    });
  }
};

struct ProjectFlowBackward;

// Its output is in the compute dtype, which the gradient of inv_depth needs.
struct ProjectFlow {
  static constexpr std::string_view kSchema =
      "_project_flow(Tensor flow, Tensor? inv_depth, bool nearest, bool fill_holes) "
      "-> (Tensor output, Tensor support)";
  using Backward = ProjectFlowBackward;
  static constexpr auto kComposite = &composite::project_flow;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& flow, const OptionalTensor& inv_depth,
                                        bool nearest, bool fill_holes) {
    const Projection projection(flow, inv_depth, nearest, fill_holes);
    const Tensor output =
        empty_output(flow.sym_sizes(), compute_options(flow), flow.suggest_memory_format());
    const Tensor support =
        empty_output(with_channels(flow, 1), flow.options().dtype(projection.support_dtype()));
    if constexpr (kComputes<Backend>) {
      if (flow.numel() == 0) return {output, support};
      projection.launch<Backend>([&]<typename Support, typename Real>(
                                     const auto& context,
                                     const interpolation::ProjectionInputs<Real>& inputs) {
        interpolation::project(context, inputs, view<Real, 4>(output), view<Support, 4>(support));
      });
    }
    return {output, support};
  }
};

struct ProjectFlowBackward {
  static constexpr std::string_view kSchema =
      "_project_flow_backward(Tensor grad_output, Tensor flow, Tensor? inv_depth, Tensor? output, "
      "Tensor support, bool nearest, bool fill_holes, bool[2] wanted) -> (Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& grad_output, const Tensor& flow,
                                        const OptionalTensor& inv_depth,
                                        const OptionalTensor& output, const Tensor& support,
                                        bool nearest, bool fill_holes, std::array<bool, 2> wanted) {
    const Projection projection(flow, inv_depth, nearest, fill_holes);
    const Checks& check = projection.check;
    check("grad_output", grad_output).like(flow);
    check("output", output).device_of(flow).dtype(compute_dtype(flow)).shape(flow.sym_sizes());
    check("support", support)
        .device_of(flow)
        .dtype(projection.support_dtype())
        .shape(with_channels(flow, 1));
    const bool weights_matter = wanted[1] && inv_depth && !nearest;
    check.require(present(output) || !weights_matter, "output", "a tensor", "None");

    const Tensor grad_flow = gradient_like(flow, wanted[0]);
    const Tensor grad_inv_depth = gradient_like(inv_depth, wanted[1]);
    if constexpr (kComputes<Backend>) {
      if (nearest && wanted[1]) grad_inv_depth.zero_();
      const Tensor of_weights = weights_matter ? grad_inv_depth : Tensor();
      if (need_kernel(flow.numel() == 0, grad_flow, of_weights)) {
        const Tensor dense_support = support.contiguous();
        projection.launch<Backend>(
            [&]<typename Support, typename Real>(
                const auto& context, const interpolation::ProjectionInputs<Real>& inputs) {
              interpolation::project_backward(context, inputs,
                                              view<const Real, 4>(output.value_or(Tensor())),
                                              view<const Support, 4>(dense_support),
                                              {.of_output = any_map<const Real>(grad_output),
                                               .of_flow = any_map<Real>(grad_flow),
                                               .of_inv_depth = any_map<Real>(of_weights)});
            });
      }
    }
    return {grad_flow, grad_inv_depth};
  }
};

// Below autograd, torch forbids a to() that returns its argument.
Tensor in_dtype_of(const Tensor& flow, const Tensor& output) {
  return output.scalar_type() == flow.scalar_type() ? output : output.to(flow.scalar_type());
}

// The public operators, but for their arguments.
template <bool kNearest>
struct Projecting {
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kFlow, kInvDepth };

  template <typename Backend>
  static Tensor project(const Tensor& flow, const OptionalTensor& inv_depth, bool fill_holes) {
    const auto [output, support] = ProjectFlow::run<Backend>(flow, inv_depth, kNearest, fill_holes);
    return in_dtype_of(flow, output);
  }

  using Saved = Tape<Tensor, OptionalTensor, OptionalTensor, Tensor, bool>;

  static Tensor record(Saved tape, const Tensor& flow, const OptionalTensor& inv_depth,
                       bool fill_holes) {
    const auto [output, support] = call<ProjectFlow>(flow, inv_depth, kNearest, fill_holes);
    const bool needs_output = !kNearest && records_gradient(inv_depth);
    tape.save(flow, inv_depth, needs_output ? OptionalTensor(output) : std::nullopt, support,
              fill_holes);
    return in_dtype_of(flow, output);
  }

  static void backward(Gradients& gradients, const Tensor& flow, const OptionalTensor& inv_depth,
                       const OptionalTensor& output, const Tensor& support, bool fill_holes) {
    const std::array wanted{gradients.wanted(kFlow), gradients.wanted(kInvDepth)};
    std::tie(gradients[kFlow], gradients[kInvDepth]) = call<ProjectFlowBackward>(
        gradients.of_output(), flow, inv_depth, output, support, kNearest, fill_holes, wanted);
  }
};

struct FlowProjection : Projecting<false> {
  static constexpr std::string_view kSchema =
      "flow_projection(Tensor flow, bool fill_holes=False) -> Tensor";
  static constexpr auto kComposite = &composite::flow_projection;

  template <typename Backend>
  static Tensor run(const Tensor& flow, bool fill_holes) {
    return project<Backend>(flow, std::nullopt, fill_holes);
  }

  static Tensor forward(Saved tape, const Tensor& flow, bool fill_holes) {
    return record(tape, flow, std::nullopt, fill_holes);
  }
};

template <bool kNearest>
struct DepthProjection : Projecting<kNearest> {
  using Base = Projecting<kNearest>;
  static constexpr std::string_view kSchema =
      kNearest
          ? "min_depth_flow_projection(Tensor flow, Tensor inv_depth, bool fill_holes=False) -> "
            "Tensor"
          : "depth_flow_projection(Tensor flow, Tensor inv_depth, bool fill_holes=False) -> Tensor";
  static constexpr auto kComposite = &composite::depth_projection<kNearest>;

  template <typename Backend>
  static Tensor run(const Tensor& flow, const Tensor& inv_depth, bool fill_holes) {
    return Base::template project<Backend>(flow, inv_depth, fill_holes);
  }

  static Tensor forward(Base::Saved tape, const Tensor& flow, const Tensor& inv_depth,
                        bool fill_holes) {
    return Base::record(tape, flow, inv_depth, fill_holes);
  }
};

using DepthFlowProjection = DepthProjection<false>;
using MinDepthFlowProjection = DepthProjection<true>;

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<FlowProjection, DepthFlowProjection, MinDepthFlowProjection, ProjectFlow>(library);
}

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::flow_projection(const at::Tensor& flow, bool fill_holes) {
  return ops::call<ops::FlowProjection>(flow, fill_holes);
}

at::Tensor encoding_ops::depth_flow_projection(const at::Tensor& flow, const at::Tensor& inv_depth,
                                               bool fill_holes) {
  return ops::call<ops::DepthFlowProjection>(flow, inv_depth, fill_holes);
}

at::Tensor encoding_ops::min_depth_flow_projection(const at::Tensor& flow,
                                                   const at::Tensor& inv_depth, bool fill_holes) {
  return ops::call<ops::MinDepthFlowProjection>(flow, inv_depth, fill_holes);
}
