// The operators that syncbn_forward and syncbn_forward_ come down to. Exported models name them.
//
// Training and evaluation are separate because only training changes the running tensors: a
// compiled or exported evaluation graph then mutates nothing.
#pragma once

#include "ops/core/operator.h"
#include "ops/syncbn/backward.h"
#include "ops/syncbn/composites.h"
#include "ops/syncbn/forward.h"

namespace encoding_ops::ops::syncbn {

// As in torch, each sample of vmap is normalized by itself, and so needs its own running tensors.
inline Fold fold_training(VmapCall& call) {
  for (const std::string_view name : {"running_mean", "running_var"}) {
    if (!tensors_in(call.stacked[name]).front().defined()) continue;
    const size_t index = call.stacked.index(name);
    kCheck.require(call.batched[index] || !call.batched[0], name,
                   "batched like the input, to be updated under vmap",
                   "one for all samples. Use evaluation mode, or track no running statistics.");
    call.updated.set(index);
  }
  return Fold::kIntoChannels;
}

struct Train {
  static constexpr std::string_view kSchema =
      "_syncbn_train(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, float momentum, float eps, str activation, float? slope, "
      "str? group, Tensor? totals, Tensor? residual, bool unbiased) "
      "-> (Tensor output, Tensor statistics)";
  static constexpr auto kComposite = &composite::train;
  static constexpr VmapRule kVmap = fold_training;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input, const OptionalTensor& weight,
                                        const OptionalTensor& bias,
                                        const OptionalTensor& running_mean,
                                        const OptionalTensor& running_var, double momentum,
                                        double eps, std::string_view activation, Slope slope,
                                        GroupName group, const OptionalTensor& totals,
                                        const OptionalTensor& residual, bool unbiased) {
    const Layer layer{kCheck, input, weight, bias, true, activation, slope, group, false, totals};
    return Forward{layer, running_mean, running_var, residual, eps, momentum, unbiased}
        .run<Backend>();
  }
};

struct Eval {
  static constexpr std::string_view kSchema =
      "_syncbn_eval(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, float eps, str activation, float? slope, Tensor? residual) "
      "-> (Tensor output, Tensor statistics)";
  static constexpr auto kComposite = &composite::eval;
  static constexpr VmapRule kVmap = fold_into_channels;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input, const OptionalTensor& weight,
                                        const OptionalTensor& bias,
                                        const OptionalTensor& running_mean,
                                        const OptionalTensor& running_var, double eps,
                                        std::string_view activation, Slope slope,
                                        const OptionalTensor& residual) {
    const Layer layer{kCheck, input, weight, bias, /*training=*/false, activation, slope};
    return Forward{layer, running_mean, running_var, residual, eps}.run<Backend>();
  }
};

// The two in-place ones do not return their input: torch.compile cannot functionalize that.
struct TrainInPlace {
  static constexpr std::string_view kSchema =
      "_syncbn_train_inplace(Tensor(a!) input, Tensor? weight, Tensor? bias, "
      "Tensor(b!)? running_mean, Tensor(c!)? running_var, float momentum, float eps, "
      "str activation, float? slope, str? group, Tensor? totals, bool unbiased) "
      "-> Tensor statistics";

  template <typename Backend>
  static Tensor run(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& running_mean, const OptionalTensor& running_var,
                    double momentum, double eps, std::string_view activation, Slope slope,
                    GroupName group, const OptionalTensor& totals, bool unbiased) {
    const Layer layer{kCheckInPlace, input, weight, bias, true,
                      activation,    slope, group,  true, totals};
    return std::get<1>(
        Forward{layer, running_mean, running_var, {}, eps, momentum, unbiased}.run<Backend>());
  }
};

struct EvalInPlace {
  static constexpr std::string_view kSchema =
      "_syncbn_eval_inplace(Tensor(a!) input, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, float eps, str activation, float? slope) -> Tensor statistics";

  template <typename Backend>
  static Tensor run(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& running_mean, const OptionalTensor& running_var,
                    double eps, std::string_view activation, Slope slope) {
    const Layer layer{kCheckInPlace, input, weight,           bias, /*training=*/false, activation,
                      slope,         {},    /*in_place=*/true};
    return std::get<1>(Forward{layer, running_mean, running_var, {}, eps}.run<Backend>());
  }
};

// For inference on an input that nothing else needs. With no backward to follow, it can take any
// activation and a residual. `optimize` calls it, and never while a graph is recorded.
struct Overwrite {
  static constexpr std::string_view kSchema =
      "_syncbn_overwrite(Tensor(a!) input, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, float eps, str activation, float? slope, Tensor? residual) -> ()";
  static constexpr bool kDetaches = true;

  template <typename Backend>
  static void run(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& running_mean, const OptionalTensor& running_var, double eps,
                  std::string_view activation, Slope slope, const OptionalTensor& residual) {
    kCheck.require(!records_gradient(input, weight, bias, residual), "gradients",
                   "off, to overwrite the input", "on");
    const Layer layer{kCheck, input, weight, bias, /*training=*/false, activation, slope};
    Forward forward{layer, running_mean, running_var, residual, eps};
    forward.overwrites = true;
    std::ignore = forward.run<Backend>();
  }
};

struct SyncbnBackward {
  static constexpr std::string_view kSchema =
      "_syncbn_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor statistics, Tensor? output, Tensor? residual, bool training, str activation, "
      "float? slope, str? group, Tensor? totals, bool inplace, bool[4] output_mask) "
      "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias, Tensor grad_residual)";
  static constexpr auto kComposite = &composite::backward;
  static constexpr VmapRule kVmap = fold_into_channels;

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor, Tensor> run(
      const Tensor& grad_output, const Tensor& input, const OptionalTensor& weight,
      const OptionalTensor& bias, const Tensor& statistics, const OptionalTensor& output,
      const OptionalTensor& residual, bool training, std::string_view activation, Slope slope,
      GroupName group, const OptionalTensor& totals, bool in_place,
      std::array<bool, 4> output_mask) {
    const Layer layer{Checks(kNameOf<SyncbnBackward>),
                      input,
                      weight,
                      bias,
                      training,
                      activation,
                      slope,
                      group,
                      in_place,
                      totals};
    return Backward{layer, grad_output, statistics, output, residual, output_mask}.run<Backend>();
  }
};

// The same in training, after a residual and a ReLU, for a sum of two gradients (shortcut.h). It is
// never called while a graph is recorded.
struct ShortcutBackward {
  static constexpr std::string_view kSchema =
      "_syncbn_shortcut_backward(Tensor grad_output, Tensor shortcut_gradient, Tensor input, "
      "Tensor? weight, Tensor? bias, Tensor statistics, Tensor output, str? group, "
      "bool[4] output_mask) "
      "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias, Tensor grad_residual)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor, Tensor> run(
      const Tensor& grad_output, const Tensor& shortcut_gradient, const Tensor& input,
      const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& statistics,
      const Tensor& output, GroupName group, std::array<bool, 4> output_mask) {
    const Checks check(kNameOf<ShortcutBackward>);
    check("input", input).floating();
    check("shortcut_gradient", shortcut_gradient).like(input);
    check("output", output).like(input);
    const Layer layer{check, input, weight, bias, /*training=*/true, "relu", {}, group};
    return Backward{layer, grad_output, statistics, output, {}, output_mask, shortcut_gradient}
        .run<Backend>();
  }
};

struct Totals {
  static constexpr std::string_view kSchema = "_syncbn_totals(Tensor input) -> Tensor totals";

  template <typename Backend>
  static Tensor run(const Tensor& input) {
    return local_totals<Backend>(kCheck, input);
  }
};

struct BackwardTotals {
  static constexpr std::string_view kSchema =
      "_syncbn_backward_totals(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor statistics, Tensor? output, Tensor? residual, str activation, float? slope, "
      "bool inplace, bool[2] output_mask) -> (Tensor totals, Tensor grad_weight, Tensor grad_bias)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor> run(
      const Tensor& grad_output, const Tensor& input, const OptionalTensor& weight,
      const OptionalTensor& bias, const Tensor& statistics, const OptionalTensor& output,
      const OptionalTensor& residual, std::string_view activation, Slope slope, bool in_place,
      std::array<bool, 2> output_mask) {
    const Layer layer{Checks(kNameOf<BackwardTotals>),
                      input,
                      weight,
                      bias,
                      true,
                      activation,
                      slope,
                      {},
                      in_place};
    const std::array wanted{false, output_mask[0], output_mask[1], false};
    return Backward{layer, grad_output, statistics, output, residual, wanted}.run_local<Backend>();
  }
};

}  // namespace encoding_ops::ops::syncbn
