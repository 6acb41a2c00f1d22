// The operators `syncbn_forward`, `syncbn_forward_` and `_syncbn_track`.
#include "encoding_ops/syncbn.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/syncbn/inner_operators.h"
#include "ops/syncbn/shortcut.h"

namespace encoding_ops::ops::syncbn {
namespace {

// Whether to put the all_reduce into the graph that is being traced, instead of leaving it inside
// an inner operator. Inductor keeps only the collectives that it can see in the same order on all
// ranks. "default" stays inside: it is settled when the graph runs, which a cache would not notice.
bool shows_exchange(const Tensor& input, GroupName group) {
  return group && *group != kDefaultGroup && at::isTensorSubclassLike(input) && !under_torch_func();
}

OptionalTensor shown_totals(const Checks& check, const Tensor& input, GroupName group) {
  if (!shows_exchange(input, group)) return std::nullopt;
  find_group(check, group);  // for its error
  return all_reduce_sum(call<Totals>(input), std::string(group.value_or("")));
}

Fold fold_either_mode(VmapCall& call) {
  return call.stacked["training"].toBool() ? fold_training(call) : Fold::kIntoChannels;
}

struct SyncbnForward;
struct SyncbnTrack;
using ResidualShortcut = Shortcut<SyncbnTrack, SyncbnForward>;

// The backward of all three operators.
struct SyncbnGradient {
  enum Argument : uint8_t { kInput = 0, kWeight = 1, kBias = 2, kResidual = 11 };

  using Saved = Tape<Tensor, OptionalTensor, OptionalTensor, Tensor, OptionalTensor, OptionalTensor,
                     bool, std::string, Slope, std::optional<std::string>, bool>;

  // Keeps what backward() needs after a forward that was not in place.
  static void save(Saved tape, const Tensor& input, const OptionalTensor& weight,
                   const OptionalTensor& bias, const Tensor& statistics, const Tensor& output,
                   const OptionalTensor& residual, bool training, std::string_view activation,
                   Slope slope, GroupName group) {
    // With a residual, z cannot be recomputed from the input. The output is the cheaper thing to
    // keep, since the next layer keeps it too.
    OptionalTensor kept_output;
    OptionalTensor kept_residual;
    if (present(residual) && activation != "none") {
      if (parse_activation(kCheck, activation, slope).output_gives_derivative()) {
        kept_output = output;
      } else {
        kept_residual = residual;
      }
    }
    // A frozen norm is a fixed scale, so it needs its input only to find the activation's slope.
    const bool needs_input = training || requires_grad(weight) || requires_grad(bias) ||
                             (activation != "none" && !kept_output);
    tape.save(needs_input ? input : Tensor(), weight, bias, statistics, kept_output, kept_residual,
              training, std::string(activation), slope, std::optional<std::string>(group),
              /*in_place=*/false);
  }

  static void backward(Gradients& gradients, const Tensor& kept_input, const OptionalTensor& weight,
                       const OptionalTensor& bias, const Tensor& statistics,
                       const OptionalTensor& output, const OptionalTensor& residual, bool training,
                       const std::string& activation, Slope slope,
                       const std::optional<std::string>& group, bool in_place) {
    // Without an activation, the residual's gradient is the incoming one.
    const bool passes_through = gradients.wanted(kResidual) && activation == "none";
    std::array wanted{gradients.wanted(kInput), gradients.wanted(kWeight), gradients.wanted(kBias),
                      gradients.wanted(kResidual) && !passes_through};
    Tensor dy = gradients.of_output();
    Tensor shortcut = ResidualShortcut::take();
    if (!dy.defined()) std::swap(dy, shortcut);
    if (!dy.defined()) return;
    // If the input was not kept, its values do not matter, and any tensor of its shape will do.
    const Tensor input = kept_input.defined() ? kept_input : output.value_or(dy);
    OptionalTensor totals;
    // The operators of a shown exchange have no derivatives.
    const bool is_last_order = !c10::GradMode::is_enabled() && !is_transformed(dy, input, weight);
    const bool is_plain_relu = training && output && activation == "relu" && is_last_order &&
                               !at::areAnyTensorSubclassLike({dy, input});
    const bool adds_in_kernel = shortcut.defined() && is_plain_relu &&
                                suits_residual_first(input, /*has_two_gradients=*/true);
    if (shortcut.defined() && !adds_in_kernel) {
      dy = is_plain_relu ? shortcut.add_(dy) : shortcut + dy;
    }
    if (training && wanted[0] && shows_exchange(input, group) && is_last_order) {
      std::tie(totals, gradients[kWeight], gradients[kBias]) =
          call<BackwardTotals>(dy, input, weight, bias, statistics, output, residual, activation,
                               slope, in_place, std::array{wanted[1], wanted[2]});
      totals = all_reduce_sum(totals.value_or(Tensor()), group.value_or(""));
      wanted[1] = wanted[2] = false;
    }
    const auto [grad_input, grad_weight, grad_bias, grad_residual] =
        adds_in_kernel
            ? call<ShortcutBackward>(dy, shortcut, input, weight, bias, statistics,
                                     output.value_or(Tensor()), group, wanted)
            : call<SyncbnBackward>(dy, input, weight, bias, statistics, output, residual, training,
                                   activation, slope, group, totals, in_place, wanted);
    gradients[kInput] = grad_input;
    if (wanted[1]) gradients[kWeight] = grad_weight;
    if (wanted[2]) gradients[kBias] = grad_bias;
    if (!gradients.wanted(kResidual)) return;
    if (is_plain_relu && ResidualShortcut::hand_over(grad_residual)) return;
    gradients[kResidual] = passes_through ? dy : grad_residual;
  }
};

struct SyncbnForward : SyncbnGradient {
  static constexpr std::string_view kSchema =
      "syncbn_forward(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, bool training=True, float momentum=0.1, float eps=1e-05, "
      "str activation=\"none\", float? slope=None, str? group=None, Tensor? residual=None, "
      "bool unbiased=True) -> Tensor";
  static constexpr auto kComposite = &composite::forward;
  static constexpr VmapRule kVmap = fold_either_mode;
  static constexpr bool kDecomposes = true;

  template <typename Backend>
  static Tensor run(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& running_mean, const OptionalTensor& running_var,
                    bool training, double momentum, double eps, std::string_view activation,
                    Slope slope, GroupName group, const OptionalTensor& residual, bool unbiased) {
    const Layer layer{kCheck, input, weight, bias, training, activation, slope, group};
    return std::get<0>(Forward{layer, running_mean, running_var, residual, eps, momentum, unbiased}
                           .run<Backend>());
  }

  static Tensor forward(Saved tape, const Tensor& input, const OptionalTensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, bool training, double momentum,
                        double eps, std::string_view activation, Slope slope, GroupName group,
                        const OptionalTensor& residual, bool unbiased) {
    auto [output, statistics] =
        training
            ? call<Train>(input, weight, bias, running_mean, running_var, momentum, eps, activation,
                          slope, group, shown_totals(kCheck, input, group), residual, unbiased)
            : call<Eval>(input, weight, bias, running_mean, running_var, eps, activation, slope,
                         residual);
    save(tape, input, weight, bias, statistics, output, residual, training, activation, slope,
         group);
    return output;
  }

  // A shortcut that skipped every autocast operator is still float32 when it meets the input.
  static Tensor autocast(const Tensor& input, const OptionalTensor& weight,
                         const OptionalTensor& bias, const OptionalTensor& running_mean,
                         const OptionalTensor& running_var, bool training, double momentum,
                         double eps, std::string_view activation, Slope slope, GroupName group,
                         const OptionalTensor& residual, bool unbiased) {
    OptionalTensor cast = residual;
    if (cast && cast->defined() && cast->is_floating_point()) cast = cast->to(input.scalar_type());
    return call<SyncbnForward>(input, weight, bias, running_mean, running_var, training, momentum,
                               eps, activation, slope, group, cast, unbiased);
  }
};

struct SyncbnForwardInPlace : SyncbnGradient {
  static constexpr std::string_view kSchema =
      "syncbn_forward_(Tensor(a!) input, Tensor? weight, Tensor? bias, Tensor(b!)? running_mean, "
      "Tensor(c!)? running_var, bool training=True, float momentum=0.1, float eps=1e-05, "
      "str activation=\"none\", float? slope=None, str? group=None, bool unbiased=True) "
      "-> Tensor(a!)";
  static constexpr bool kDecomposes = true;

  template <typename Backend>
  static Tensor& run(Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& running_mean, const OptionalTensor& running_var,
                     bool training, double momentum, double eps, std::string_view activation,
                     Slope slope, GroupName group, bool unbiased) {
    const Layer layer{kCheckInPlace, input, weight,           bias, training, activation,
                      slope,         group, /*in_place=*/true};
    std::ignore =
        Forward{layer, running_mean, running_var, {}, eps, momentum, unbiased}.run<Backend>();
    return input;
  }

  static Tensor& forward(Saved tape, Tensor& input, const OptionalTensor& weight,
                         const OptionalTensor& bias, const OptionalTensor& running_mean,
                         const OptionalTensor& running_var, bool training, double momentum,
                         double eps, std::string_view activation, Slope slope, GroupName group,
                         bool unbiased) {
    kCheckInPlace("input", input).autograd_may_overwrite(records_gradient(input, weight, bias));
    const Tensor statistics =
        training ? call<TrainInPlace>(input, weight, bias, running_mean, running_var, momentum, eps,
                                      activation, slope, group,
                                      shown_totals(kCheckInPlace, input, group), unbiased)
                 : call<EvalInPlace>(input, weight, bias, running_mean, running_var, eps,
                                     activation, slope);
    tape.mark_dirty(input);
    tape.save(input, weight, bias, statistics, {}, {}, training, std::string(activation), slope,
              std::optional<std::string>(group), /*in_place=*/true);
    return input;
  }
};

// A whole training step of torch's own layer, in one launch: a small model's time goes by their
// number. `optimize` calls it, and never while a graph is recorded.
struct SyncbnTrack : SyncbnGradient {
  static constexpr std::string_view kSchema =
      "_syncbn_track(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, "
      "Tensor(b!) running_var, Tensor(c!) num_batches_tracked, float momentum, float eps, "
      "str activation, float? slope, str? group, Tensor? residual) "
      "-> (Tensor output, Tensor statistics)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input, const OptionalTensor& weight,
                                        const OptionalTensor& bias, const Tensor& running_mean,
                                        const Tensor& running_var,
                                        const Tensor& num_batches_tracked, double momentum,
                                        double eps, std::string_view activation, Slope slope,
                                        GroupName group, const OptionalTensor& residual) {
    kCheck("input", input).floating();
    kCheck("num_batches_tracked", num_batches_tracked).device_of(input).dtype(at::kLong).shape({});
    const Layer layer{kCheck, input, weight, bias, /*training=*/true, activation, slope, group};
    const OptionalTensor mean = running_mean;
    const OptionalTensor var = running_var;
    Forward forward{layer, mean, var, residual, eps, momentum};
    forward.num_batches_tracked = num_batches_tracked;
    return forward.run<Backend>();
  }

  static std::tuple<Tensor, Tensor> forward(Saved tape, const Tensor& input,
                                            const OptionalTensor& weight,
                                            const OptionalTensor& bias, const Tensor& running_mean,
                                            const Tensor& running_var,
                                            const Tensor& num_batches_tracked, double momentum,
                                            double eps, std::string_view activation, Slope slope,
                                            GroupName group, const OptionalTensor& residual) {
    const auto [output, statistics] =
        call<SyncbnTrack>(input, weight, bias, running_mean, running_var, num_batches_tracked,
                          momentum, eps, activation, slope, group, residual);
    tape.mark_non_differentiable(statistics);
    tape.skip_zero_gradients();
    save(tape, input, weight, bias, statistics, output, residual, /*training=*/true, activation,
         slope, group);
    return {output, statistics};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<SyncbnForward, SyncbnForwardInPlace, SyncbnTrack, Train, Eval, TrainInPlace, EvalInPlace,
         Overwrite, SyncbnBackward, ShortcutBackward, Totals, BackwardTotals, SumOverRanks>(
      library);
}

}  // namespace encoding_ops::ops::syncbn

namespace encoding_ops {

at::Tensor syncbn_forward(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                          const std::optional<at::Tensor>& bias,
                          const std::optional<at::Tensor>& running_mean,
                          const std::optional<at::Tensor>& running_var,
                          const SyncBatchNormOptions& options,
                          const std::optional<at::Tensor>& residual) {
  return ops::call<ops::syncbn::SyncbnForward>(
      input, weight, bias, running_mean, running_var, options.training, options.momentum,
      options.eps, options.activation, options.slope, options.group, residual, options.unbiased);
}

at::Tensor& syncbn_forward_(at::Tensor& input, const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias,
                            const std::optional<at::Tensor>& running_mean,
                            const std::optional<at::Tensor>& running_var,
                            const SyncBatchNormOptions& options) {
  return ops::call<ops::syncbn::SyncbnForwardInPlace>(
      input, weight, bias, running_mean, running_var, options.training, options.momentum,
      options.eps, options.activation, options.slope, options.group, options.unbiased);
}

}  // namespace encoding_ops
