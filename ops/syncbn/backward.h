// The gradients of batch normalization on each backend.
#pragma once

#include <array>
#include <tuple>

#include "ops/syncbn/layer.h"

namespace encoding_ops::ops::syncbn {

// Whether it pays to store the residual's gradient first, as gpu/residual_pass.cuh does. That takes
// a second launch. It saves an addition if there are two gradients, and else only rereading what
// does not fit on the chip.
inline bool suits_residual_first(const Tensor& input, bool has_two_gradients) {
  constexpr size_t kMegabyte = 1 << 20;
  constexpr int64_t kMinNchwLength = 128;  // shorter rows have a faster kernel of their own
  return input.is_cuda() && input.nbytes() >= (has_two_gradients ? 4 : 40) * kMegabyte &&
         (input.stride(1) == 1 || input.stride(1) >= kMinNchwLength);
}

struct Backward {
  Layer layer;
  const Tensor& grad_output;
  const Tensor& statistics;
  const OptionalTensor& output;
  const OptionalTensor& residual;
  std::array<bool, 4> wanted;
  Tensor shortcut_gradient = {};  // if defined, a second term of grad_output (shortcut.h)

  // The gradients of input, weight, bias and residual; those not wanted are undefined.
  template <typename Backend>
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor, Tensor> run() const {
    layer.check.require(!present(layer.totals) || (layer.training && !wanted[1] && !wanted[2]),
                        "totals", "None in evaluation and for the gradients of weight and bias",
                        "a tensor");
    const Results results = allocate();
    if constexpr (kComputes<Backend>) {
      // Only the input's gradient depends on the other ranks.
      const std::optional<ProcessGroup> group = wanted[0] ? layer.resolve_group() : std::nullopt;
      const bool exchanges = group && layer.must_exchange(*group);
      const Tensor totals = exchanges ? empty_totals(layer.input) : layer.given_totals();
      with_launcher<Backend>(results, totals, group, [&](const auto& launch) {
        if (group && exchanges) {
          launch(Phase::kBeforeExchange);
          all_reduce_sum_(totals, group->name);
        }
        layer.check_exchange(totals, group, Direction::kBackward);
        launch(totals.defined() ? Phase::kAfterExchange : Phase::kWhole);
      });
    }
    return {results.input, results.weight, results.bias, results.residual};
  }

  // What comes before the exchange: this rank's totals, and the gradients of weight and bias.
  template <typename Backend>
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor> run_local() const {
    const Results results = allocate();
    const Tensor totals = empty_totals(layer.input);
    if constexpr (kComputes<Backend>) {
      with_launcher<Backend>(results, totals, std::nullopt,
                             [](const auto& launch) { launch(Phase::kBeforeExchange); });
    }
    return {totals, results.weight, results.bias};
  }

 private:
  struct Results {
    Tensor input;
    Tensor weight;
    Tensor bias;
    Tensor residual;
  };

  [[nodiscard]] Results allocate() const {
    check_arguments(layer.checked_activation());
    const ChannelLayout layout(layer.input);
    const auto per_channel = [&](const OptionalTensor& like) {
      return at::empty_symint({layer.input.sym_size(1)}, like.value_or(Tensor()).options());
    };
    return {.input = wanted[0] ? layout.empty_like(layer.input) : Tensor(),
            .weight = wanted[1] ? per_channel(layer.weight) : Tensor(),
            .bias = wanted[2] ? per_channel(layer.bias) : Tensor(),
            .residual = wanted[3] ? layout.empty_like(layer.input) : Tensor()};
  }

  // Calls body(launch), where launch(phase) runs the kernel.
  template <typename Backend, typename Body>
  void with_launcher(const Results& results, const Tensor& totals,
                     const std::optional<ProcessGroup>& group, const Body& body) const {
    const Backend backend(layer.input);
    const ChannelLayout layout(layer.input);
    const Tensor x = layout.dense(layer.input);
    const bool residual_first = layer.training && layer.activation == "relu" &&
                                !present(layer.totals) && present(output) && wanted[0] &&
                                wanted[3] && suits_residual_first(x, shortcut_gradient.defined());
    const bool adds_here = shortcut_gradient.defined() && !residual_first;
    const Tensor dy = layout.dense(adds_here ? grad_output.add(shortcut_gradient) : grad_output);
    const Tensor shortcut = adds_here ? Tensor() : layout.dense(shortcut_gradient);
    const Tensor y = layout.dense(output);
    const Tensor r = layout.dense(residual);
    dispatch_floating(x, [&]<typename T>() {
      kernels::syncbn::BackwardParams<T> params{
          .layer = layer.for_kernel<T>(layer.checked_activation()),
          .grad_output = layout.view<const T>(dy),
          .input = layout.view<const T>(x),
          .output = layout.view<const T>(y),
          .residual = layout.view<const T>(r),
          .statistics = view<const kernels::Compute<T>, 2>(statistics),
          .grad_input = layout.view<T>(results.input),
          .grad_residual = layout.view<T>(results.residual),
          .grad_weight = mixed_view<T, 1>(results.weight),
          .grad_bias = mixed_view<T, 1>(results.bias),
          .residual_first = residual_first,
          .shortcut_gradient = layout.view<const T>(shortcut)};
      body([&](Phase phase) {
        set_phase(params.layer, phase, totals, group);
        kernels::syncbn::backward(backend.context(), params);
      });
    });
  }

  void check_arguments(const Activation& activation) const {
    const Checks& check = layer.check;
    const Tensor& input = layer.input;
    layer.check_tensors();
    check("grad_output", grad_output).like(input);
    check("statistics", statistics)
        .device_of(input)
        .dtype(compute_dtype(input))
        .shape({2, input.sym_size(1)});
    check("output", output).like(input);
    check("residual", residual).like(input);
    check.require(
        !present(output) || (!present(residual) && activation.output_gives_derivative()), "output",
        "None with a residual, or where it does not give the activation's derivative", "a tensor");
    check.require(!wanted[1] || present(layer.weight), "weight", "given for its gradient", "None");
    check.require(!wanted[2] || present(layer.bias), "bias", "given for its gradient", "None");
  }
};

}  // namespace encoding_ops::ops::syncbn
