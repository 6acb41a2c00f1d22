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
#include "ops/core/process_group.h"
#include "ops/core/torch_compat.h"
#include "ops/syncbn/layout.h"

namespace encoding_ops::ops::syncbn {

using kernels::syncbn::Direction;
using kernels::syncbn::Phase;
using Activation = kernels::syncbn::Activation<double>;
using GroupName = std::optional<std::string_view>;
using Slope = std::optional<double>;

// The inner operators report errors under the name that the user called.
inline constexpr Checks kCheck("syncbn_forward");
inline constexpr Checks kCheckInPlace("syncbn_forward_");

inline Activation parse_activation(const Checks& check, std::string_view name,
                                   std::optional<double> slope) {
  using enum kernels::syncbn::ActivationKind;
  if (name == "none") return {kNone};
  if (name == "relu") return {kRelu};
  if (name == "leaky_relu") return {kLeakyRelu, slope.value_or(0.01)};
  if (name == "elu") return {kElu, slope.value_or(1)};
  if (name == "silu") return {kSilu};
  if (name == "relu6") return {kRelu6};
  if (name == "hardswish") return {kHardswish};
  if (name == "gelu") return {kGelu};
  check.fail("activation", "none, relu, leaky_relu, elu, silu, relu6, hardswish or gelu", '"', name,
             '"');
}

inline constexpr std::string_view kDefaultGroup = "default";

inline std::optional<ProcessGroup> find_group(const Checks& check, GroupName name) {
  if (!name) return std::nullopt;
  if (*name == kDefaultGroup) return default_process_group();
  std::optional<ProcessGroup> group = find_process_group(std::string(*name));
  check.require(group.has_value(), "group", "the name of a process group", '"', *name, '"');
  return group;
}

// The buffer that ranks add up. Its size does not depend on their number.
inline c10::SymInt totals_size(const Tensor& input) {
  const int64_t words = input.scalar_type() == at::kDouble
                            ? kernels::syncbn::Exchange<double>::kWordsPerChannel
                            : kernels::syncbn::Exchange<float>::kWordsPerChannel;
  return input.sym_size(1) * words + kernels::syncbn::kHeaderWords;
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

  [[nodiscard]] std::optional<ProcessGroup> resolve_group() const {
    return training ? find_group(check, group) : std::nullopt;
  }

  [[nodiscard]] bool must_exchange(const ProcessGroup& ranks) const {
    return ranks.size > 1 && !present(totals);
  }

  // Raises if the ranks did not all go in this direction. Where that would make the host wait for
  // the GPU, the kernel gives NaN instead.
  void check_exchange(const Tensor& summed, const std::optional<ProcessGroup>& ranks,
                      Direction direction) const {
    if (!ranks || !summed.defined() || input.size(1) == 0) return;
    if (!summed.is_cpu() && !ranks->sums_on_host) return;
    const auto tag = summed.select(0, kernels::syncbn::kTagWord).item<double>();
    check.require(tag == tag_of(direction), "every rank",
                  direction == Direction::kForward ? "in forward" : "in backward",
                  "one in the other pass. All ranks must run the same forward and backward "
                  "passes, and agree on whether the input requires a gradient.");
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
void set_phase(kernels::syncbn::Layer<T>& layer, Phase phase, const Tensor& totals,
               const std::optional<ProcessGroup>& ranks = std::nullopt) {
  layer.phase = phase;
  if (!totals.defined()) return;
  // After an error on the host, the caller may bring the ranks back in step.
  const bool remembers = phase == Phase::kAfterExchange && ranks && !ranks->sums_on_host;
  layer.exchange = {data<double>(totals), remembers ? ranks->id : 0};
}

}  // namespace encoding_ops::ops::syncbn
