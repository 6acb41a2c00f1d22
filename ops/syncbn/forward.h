// Batch normalization on each backend: check, allocate, exchange and launch.
#pragma once

#include <tuple>

#include "ops/core/autograd.h"
#include "ops/syncbn/layer.h"

namespace encoding_ops::ops::syncbn {

// This rank's part of the batch statistics.
template <typename Backend>
Tensor local_totals(const Checks& check, const Tensor& input) {
  check("input", input).floating().min_rank(2);
  Tensor totals = empty_totals(input);
  if constexpr (kComputes<Backend>) {
    const Backend backend(input);
    const ChannelLayout layout(input);
    const Tensor x = layout.dense(input);
    dispatch_floating(input, [&]<typename T>() {
      kernels::syncbn::ForwardParams<T> params;
      params.input = layout.view<const T>(x);
      set_phase(params.layer, Phase::kBeforeExchange, totals);
      kernels::syncbn::forward(backend.context(), params);
    });
  }
  return totals;
}

struct Forward {
  Layer layer;
  const OptionalTensor& running_mean;
  const OptionalTensor& running_var;
  const OptionalTensor& residual;
  double eps;
  double momentum = 0;
  bool unbiased = true;
  bool overwrites = layer.in_place;  // the output is the input
  // With this, the call is a step of torch's own layer. It counts the batch, and as there, autograd
  // does not hear of the update.
  Tensor num_batches_tracked = {};

  // Returns the output and the (2, C) statistics for backward.
  template <typename Backend>
  [[nodiscard]] std::tuple<Tensor, Tensor> run() const {
    const Tensor& input = layer.input;
    check_arguments();
    const Activation activation = layer.checked_activation();

    const ChannelLayout layout(input);
    Tensor output = overwrites ? input : layout.empty_like(input);
    Tensor statistics = empty_statistics({2, input.sym_size(1)}, input);
    if constexpr (kComputes<Backend>) {
      const std::optional<ProcessGroup> group = layer.resolve_group();
      check_memory();
      Tensor totals = layer.given_totals();
      const bool alone = !group && !totals.defined();
      if (layer.training && alone && input.numel() > 0 && input.numel() == input.size(1)) {
        layer.check.fail("input", "of more than 1 value per channel in training", "shape ",
                         input.sizes());
      }
      const Backend backend(input);
      const Tensor x = layout.dense(input);
      const Tensor r = layout.dense(residual);
      const Tensor& y = overwrites ? x : output;
      if (group && layer.must_exchange(*group)) {
        totals = local_totals<Backend>(layer.check, x);
        all_reduce_sum_(totals, group->name);
      }
      layer.check_exchange(totals, group, Direction::kForward);
      dispatch_floating(input, [&]<typename T>() {
        using Real = kernels::Compute<T>;
        kernels::syncbn::ForwardParams<T> params{.layer = layer.for_kernel<T>(activation),
                                                 .output = layout.view<T>(y),
                                                 .input = layout.view<const T>(x),
                                                 .residual = layout.view<const T>(r),
                                                 .statistics = view<Real, 2>(statistics),
                                                 .running_mean = mixed_view<T, 1>(running_mean),
                                                 .running_var = mixed_view<T, 1>(running_var),
                                                 .momentum = static_cast<Real>(momentum),
                                                 .eps = static_cast<Real>(eps),
                                                 .unbiased = unbiased};
        if (num_batches_tracked.defined())
          params.num_batches_tracked = data<int64_t>(num_batches_tracked);
        set_phase(params.layer, totals.defined() ? Phase::kAfterExchange : Phase::kWhole, totals,
                  group);
        kernels::syncbn::forward(backend.context(), params);
      });
      if (!y.is_same(output)) output.copy_(y);
      if (overwrites) announce_change(input);
      if (layer.training && !num_batches_tracked.defined()) {
        announce_change(running_mean);
        announce_change(running_var);
      }
    }
    return {output, statistics};
  }

 private:
  void check_arguments() const {
    const Checks& check = layer.check;
    layer.check_tensors();
    layer.check_per_channel("running_mean", running_mean);
    layer.check_per_channel("running_var", running_var);
    check.require(present(running_mean) == present(running_var), "running_mean and running_var",
                  "both given or both None", "only one");
    check.require(layer.training || present(running_mean), "running_mean and running_var",
                  "given when training=False", "None");
    check("residual", residual).like(layer.input);
    check.require(eps >= 0, "eps", "at least 0", eps);
  }

  void check_memory() const {
    const auto check_written = [&](std::string_view name, const OptionalTensor& tensor) {
      return layer.check(name, tensor)
          .writable()
          .apart_from("weight", layer.weight)
          .apart_from("bias", layer.bias)
          .apart_from("residual", residual);
    };
    const OptionalTensor input = layer.input;
    if (overwrites) {
      check_written("input", input)
          .apart_from("running_mean", running_mean)
          .apart_from("running_var", running_var);
    }
    if (layer.training) {
      check_written("running_mean", running_mean).apart_from("input", input);
      check_written("running_var", running_var)
          .apart_from("input", input)
          .apart_from("running_mean", running_mean);
    }
  }
};

}  // namespace encoding_ops::ops::syncbn
