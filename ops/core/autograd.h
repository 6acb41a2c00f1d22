// Autograd kernels from two plain functions. An operator that has a gradient adds
//
//   using Saved = Tape<Tensor, double>;                    what backward needs
//   static Result forward(Saved tape, arguments...);       calls tape.save(...) and an operator
//   static void backward(Gradients& gradients, const Tensor& saved, double also_saved);
//
// to its definition (operator.h). The compiler checks what is saved against what backward takes.
//
// A plain call is recorded by a torch::autograd::Function, which compiled autograd can trace. A
// call under torch.func or in forward mode runs the same two functions through derivatives.h.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ops/core/call.h"
#include "ops/core/derivatives.h"

namespace encoding_ops::ops {

// For a kernel that has written to an argument: whatever saved the old value must now raise.
inline void announce_change(const OptionalTensor& tensor) {
  if (tensor && tensor->defined()) torch::autograd::impl::bump_version(*tensor);
}

// Whether autograd will record a call with these tensors.
template <TensorLike... Tensors>
bool records_gradient(const Tensors&... tensors) {
  return c10::GradMode::is_enabled() && (requires_grad(tensors) || ...);
}

template <typename Op>
constexpr size_t linear_arguments() {
  if constexpr (requires { Op::kLinearArguments; }) return Op::kLinearArguments;
  return 0;
}

template <typename Op>
concept HasComposite = requires { Op::kComposite; };

template <typename Op, typename Signature = SignatureOf<Op>>
struct Differentiable;

// Its name is what profilers and autograd's errors show, so it leaves the signature out.
template <typename Op>
struct GradientOf : torch::autograd::Function<GradientOf<Op>>, Differentiable<Op> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): torch's name
};

template <typename Op, typename Result, typename... Args>
struct Differentiable<Op, Result(Args...)> {
  static constexpr bool kOneOutput = TensorLike<std::remove_cvref_t<Result>>;
  static constexpr bool kListOutput = std::is_same_v<Result, Tensors>;
  using Outputs = std::conditional_t<kOneOutput, Tensor, Tensors>;

  // The kernel for the Autograd key.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes SymInt by value
  static Result kernel(Args... args) {
    // Python turns None into an undefined tensor, which apply() trips over. run() names it.
    if ((is_missing(args) || ...)) Op::template run<Meta>(args...);
    if (is_transformed(args...)) return transformed(args...);
    // Inference needs no node, which would cost as much as a small kernel.
    if (!c10::GradMode::is_enabled()) return run_forward(nullptr, args...);
    // NOLINTNEXTLINE(misc-const-correctness): moved from below
    Outputs outputs = GradientOf<Op>::apply(args...);
    if constexpr (std::is_reference_v<Result>) {
      return std::get<0>(std::tie(args...));  // in place
    } else if constexpr (kOneOutput || kListOutput) {
      return outputs;
    } else {
      return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        return Result{std::move(outputs[kIndex])...};
      }(std::make_index_sequence<std::tuple_size_v<Result>>{});
    }
  }

  static Outputs forward(torch::autograd::AutogradContext* context, const Args&... args) {
    // apply() turned gradients off. torch.compile would take an in-place operator for one called
    // under no_grad, and silently leave it out of the backward graph.
    const c10::AutoGradMode as_the_caller_had_it(true);
    Recording recording;
    Outputs outputs = as_outputs(run_forward(&recording, args...));

    context->save_for_backward(std::move(recording.tensors));
    context->saved_data = std::move(recording.values);
    context->set_materialize_grads(recording.fills_in_zeros);
    if (recording.dirty.defined()) context->mark_dirty({recording.dirty});
    if (recording.non_differentiable.defined())
      context->mark_non_differentiable({recording.non_differentiable});
    // torch numbers only the tensors that are present, so remember which those are. The operator
    // has refused any list that is too long for this.
    Gradients::ArgumentSet tensors;
    size_t count = 0;
    (note(args, tensors, count), ...);
    context->saved_data[kTensorsKey] = static_cast<int64_t>(tensors.set(count).to_ullong());
    return outputs;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& incoming) {
    const auto tensors = static_cast<uint64_t>(context->saved_data.at(kTensorsKey).toInt());
    const size_t count = std::bit_width(tensors) - 1;
    Gradients::ArgumentSet wanted(tensors - std::bit_floor(tensors));
    for (size_t argument = 0, edge = 0; argument < count; ++argument) {
      if (wanted[argument]) wanted[argument] = context->needs_input_grad(edge++);
    }
    Gradients gradients(incoming, count, wanted);
    const Tensors saved = context->get_saved_variables();
    // With nothing to record, the operators' Autograd kernels would only cost time.
    std::optional<at::AutoDispatchBelowAutograd> below_autograd;
    if (!c10::GradMode::is_enabled() &&
        !is_transformed(at::TensorList(incoming), at::TensorList(saved)))
      below_autograd.emplace();
    run_backward(gradients, saved, context->saved_data);
    return std::move(gradients).release();
  }

 private:
  // A bit for each argument, and one more to mark their end.
  static constexpr const char* kTensorsKey = "tensors";

  static Result run_forward(Recording* recording, const Args&... args) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return Op::forward(typename Op::Saved(recording), args...);
  }

  static void run_backward(Gradients& gradients, const Tensors& tensors,
                           const SavedValues& values) {
    std::apply([&](const auto&... saved) { Op::backward(gradients, saved...); },
               Op::Saved::load(tensors, values));
  }

  [[gnu::cold]] static Result transformed(const Args&... args) {
    if constexpr (requires { &Op::through_copy; }) {
      return Op::through_copy(args...);
    } else if constexpr (!HasComposite<Op> && linear_arguments<Op>() == 0) {
      refuse_transform(kNameOf<Op>);
    } else {
      Recording recording;
      Result result = run_forward(&recording, args...);
      attach_derivatives({handle<Op>(), {c10::IValue(args)...}}, Tensors{as_outputs(result)},
                         linear_arguments<Op>(), std::move(recording), &run_backward);
      return result;
    }
  }

  static Outputs as_outputs(std::remove_cvref_t<Result> result) {
    if constexpr (kOneOutput || kListOutput) {
      return result;
    } else {
      return std::apply([](auto&... outputs) { return Outputs{std::move(outputs)...}; }, result);
    }
  }

  template <typename Value>
  static bool is_missing(const Value& value) {
    if constexpr (std::is_same_v<Value, Tensor>) return !value.defined();
    if constexpr (std::is_same_v<Value, at::TensorList>) {
      return std::ranges::any_of(value, is_missing<Tensor>);
    }
    return false;
  }

  template <typename Value>
  static void note(const Value& value, Gradients::ArgumentSet& tensors, size_t& count) {
    if constexpr (std::is_same_v<Value, at::TensorList>) {
      for (const Tensor& tensor : value) note(tensor, tensors, count);
    } else if constexpr (std::is_same_v<Value, OptionalTensor>) {
      tensors.set(count++, present(value));
    } else {
      tensors.set(count++, std::is_same_v<Value, Tensor>);
    }
  }
};

}  // namespace encoding_ops::ops
