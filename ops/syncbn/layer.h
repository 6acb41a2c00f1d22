// The arguments that batch normalization's forward and backward share.
//
// A group is looked up here, below every tracer, so a saved graph holds neither the world size nor
// whether a default group existed when it was made. A caller that did the exchange itself passes
// `totals` instead.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kernels/syncbn/syncbn.h"
#include "ops/core/backend.h"
#include "ops/core/checks.h"
#include "ops/core/torch_compat.h"
#include "ops/syncbn/layout.h"

namespace encoding_ops::ops::syncbn {

using kernels::syncbn::Stage;
using Activation = kernels::syncbn::Activation<double>;
using GroupName = std::optional<std::string_view>;

inline Activation parse_activation(const Checks& check, std::string_view name,
                                   std::optional<double> slope) {
  using enum kernels::syncbn::ActivationKind;
  if (name == "none") return {kNone};
  if (name == "relu") return {kRelu};
  if (name == "leaky_relu") return {kLeakyRelu, slope.value_or(0.01)};
  if (name == "elu") return {kElu, slope.value_or(1)};
  if (name == "silu") return {kSilu};
  check.fail("activation", "none, relu, leaky_relu, elu or silu", '"', name, '"');
}

inline constexpr std::string_view kDefaultGroup = "default";

// The name that torch knows the group by, or none for this process alone.
inline std::optional<std::string> find_group(const Checks& check, GroupName group) {
  if (!group) return std::nullopt;
  const bool is_default = *group == kDefaultGroup;
  std::string name(is_default ? "0" : *group);  // torch numbers groups as it makes them
  if (process_group_exists(name)) return name;
  check.require(is_default, "group", "the name of a process group", '"', *group, '"');
  return std::nullopt;
}

// The buffer that ranks add up. Its size does not depend on their number.
inline c10::SymInt totals_size(const Tensor& input) {
  const int64_t words = input.scalar_type() == at::kDouble
                            ? kernels::syncbn::Exchange<double>::kWordsPerChannel
                            : kernels::syncbn::Exchange<float>::kWordsPerChannel;
  return input.sym_size(1) * words + 1;
}

inline Tensor empty_totals(const Tensor& input) {
  return at::empty_symint({totals_size(input)}, input.options().dtype(at::kDouble));
}

// It lives for one call.
struct Layer {
  Checks check;
  const Tensor& input;
  const OptionalTensor& weight;
  const OptionalTensor& bias;
  bool training;
  std::string_view activation;
  std::optional<double> slope;
  GroupName group = std::nullopt;
  bool in_place = false;
  OptionalTensor totals = std::nullopt;

  void check_per_channel(std::string_view name, const OptionalTensor& tensor) const {
    check(name, tensor).shape({input.sym_size(1)}).parameter_for(input);
  }

  [[nodiscard]] Activation checked_activation() const {
    const Activation parsed = parse_activation(check, activation, slope);
    if (in_place && !parsed.invertible()) {
      check.fail("activation", "none, or leaky_relu or elu with slope > 0, to work in place",
                 activation, slope ? c10::str(" with slope ", *slope) : "");
    }
    return parsed;
  }

  void check_tensors() const {
    check("input", input).floating().min_rank(2);
    check_per_channel("weight", weight);
    check_per_channel("bias", bias);
    check("totals", totals).device_of(input).dtype(at::kDouble).shape({totals_size(input)});
  }

  [[nodiscard]] Tensor given_totals() const {
    return totals && totals->defined() ? totals->contiguous() : Tensor();
  }

  // The group that is still to be exchanged with, if any.
  [[nodiscard]] std::optional<std::string> resolve_group() const {
    return training && !present(totals) ? find_group(check, group) : std::nullopt;
  }

  template <typename T>
  [[nodiscard]] kernels::syncbn::Layer<T> for_kernel(const Activation& parsed) const {
    return {.weight = mixed_view<const T, 1>(weight),
            .bias = mixed_view<const T, 1>(bias),
            .activation = {parsed.kind, static_cast<kernels::Compute<T>>(parsed.slope)},
            .training = training,
            .in_place = in_place};
  }
};

template <typename T>
void set_stage(kernels::syncbn::Layer<T>& layer, Stage stage, const Tensor& totals) {
  layer.stage = stage;
  if (totals.defined()) layer.exchange = decltype(layer.exchange)(data<double>(totals));
}

}  // namespace encoding_ops::ops::syncbn
