// Autograd kernels from two plain functions. An operator that has a gradient adds
//
//   using Saved = Tape<Tensor, double>;                    what backward needs
//   static Result forward(Saved tape, arguments...);       calls tape.save(...) and an operator
//   static void backward(Gradients& gradients, const Tensor& saved, double also_saved);
//
// to its definition (operator.h). The compiler checks what is saved against what backward takes.
#pragma once

#include <algorithm>
#include <bit>
#include <bitset>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ops/core/backend.h"

namespace encoding_ops::ops {

template <typename T>
concept TensorLike = std::is_same_v<T, Tensor> || std::is_same_v<T, OptionalTensor>;

template <typename... Values>
class Tape {
 public:
  // With no context, nothing is saved.
  explicit Tape(torch::autograd::AutogradContext* context) : context_(context) {}

  // Tensors are saved with a version check, the rest as IValues.
  void save(const Values&... values) const {
    if (context_ == nullptr) return;
    torch::autograd::variable_list tensors;
    char key = kFirstKey;
    (save_one(values, tensors, key), ...);
    context_->save_for_backward(std::move(tensors));
  }

  // An output that got no gradient then brings an undefined one, instead of a tensor of zeros.
  void skip_zero_gradients() const {
    if (context_ != nullptr) context_->set_materialize_grads(false);
  }

  void mark_dirty(const Tensor& tensor) const {
    if (context_ != nullptr) context_->mark_dirty({tensor});
  }

  void mark_non_differentiable(const Tensor& output) const {
    if (context_ != nullptr) context_->mark_non_differentiable({output});
  }

  [[nodiscard]] std::tuple<Values...> load() const {
    const torch::autograd::variable_list tensors = context_->get_saved_variables();
    auto next = tensors.begin();
    char key = kFirstKey;
    return std::tuple<Values...>{load_one<Values>(next, key)...};  // braces keep the order
  }

 private:
  static constexpr char kFirstKey = 'a';

  template <typename Value>
  void save_one(const Value& value, torch::autograd::variable_list& tensors, char& key) const {
    if constexpr (TensorLike<Value>) {
      tensors.push_back(OptionalTensor(value).value_or(Tensor()));
    } else {
      context_->saved_data[std::string(1, key++)] = value;
    }
  }

  template <typename Value>
  Value load_one(torch::autograd::variable_list::const_iterator& next, char& key) const {
    if constexpr (TensorLike<Value>) {
      const Tensor& tensor = *next++;
      return tensor.defined() ? Value(tensor) : Value();
    } else if constexpr (std::is_same_v<Value, std::vector<c10::SymInt>>) {
      return context_->saved_data.at(std::string(1, key++)).toSymIntVector();
    } else {
      return context_->saved_data.at(std::string(1, key++)).template to<Value>();
    }
  }

  torch::autograd::AutogradContext* context_;
};

// The gradients of one backward call. Arguments are numbered as in the schema, except that each
// tensor of a list takes a number.
class Gradients {
 public:
  using ArgumentSet = std::bitset<63>;

  Gradients(const torch::autograd::variable_list& of_outputs, size_t arguments, ArgumentSet wanted)
      : of_outputs_(of_outputs), of_arguments_(arguments), wanted_(wanted) {}

  [[nodiscard]] const Tensor& of_output(size_t index = 0) const { return of_outputs_.at(index); }
  [[nodiscard]] bool wanted(size_t argument) const { return wanted_[argument]; }
  Tensor& operator[](size_t argument) { return of_arguments_.at(argument); }

  torch::autograd::variable_list release() && { return std::move(of_arguments_); }

 private:
  const torch::autograd::variable_list& of_outputs_;
  torch::autograd::variable_list of_arguments_;
  ArgumentSet wanted_;
};

// For a kernel that has written to an argument: whatever saved the old value must now raise.
inline void announce_change(const OptionalTensor& tensor) {
  if (tensor && tensor->defined()) torch::autograd::impl::bump_version(*tensor);
}

// Whether autograd will record a call with these tensors.
template <TensorLike... Tensors>
bool records_gradient(const Tensors&... tensors) {
  const auto requires_grad = [](const OptionalTensor& tensor) {
    return tensor && tensor->defined() && tensor->requires_grad();
  };
  return c10::GradMode::is_enabled() && (requires_grad(tensors) || ...);
}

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
  using Outputs = std::conditional_t<kOneOutput, Tensor, torch::autograd::variable_list>;

  // The kernel for the Autograd key.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes SymInt by value
  static Result kernel(Args... args) {
    // Python turns None into an undefined tensor, which apply() trips over. run() names it.
    if ((is_missing(args) || ...)) Op::template run<Meta>(args...);
    // Inference needs no node, which would cost as much as a small kernel. apply() refuses
    // tangents.
    if (!c10::GradMode::is_enabled() && !(has_tangent(args) || ...)) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      return Op::forward(typename Op::Saved(nullptr), args...);
    }
    // NOLINTNEXTLINE(misc-const-correctness): moved from below
    Outputs outputs = GradientOf<Op>::apply(args..., c10::GradMode::is_enabled());
    if constexpr (std::is_reference_v<Result>) {
      return std::get<0>(std::tie(args...));  // in place
    } else if constexpr (kOneOutput) {
      return outputs;
    } else {
      return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        return Result{std::move(outputs[kIndex])...};
      }(std::make_index_sequence<std::tuple_size_v<Result>>{});
    }
  }

  static Outputs forward(torch::autograd::AutogradContext* context, const Args&... args,
                         bool grad_mode) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    // apply() turned gradients off. torch.compile would take an in-place operator for one called
    // under no_grad, and silently leave it out of the backward graph.
    const c10::AutoGradMode as_the_caller_had_it(grad_mode);
    Result result = Op::forward(typename Op::Saved(context), args...);

    // torch numbers only the tensors that are present, so remember which those are. The operator
    // has refused any list that is too long for this.
    Gradients::ArgumentSet tensors;
    size_t count = 0;
    (note(args, tensors, count), ...);
    context->saved_data[kTensorsKey] = static_cast<int64_t>(tensors.set(count).to_ullong());

    if constexpr (kOneOutput) {
      return result;
    } else {
      return std::apply([](auto&... outputs) { return Outputs{std::move(outputs)...}; }, result);
    }
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const auto tensors = static_cast<uint64_t>(context->saved_data.at(kTensorsKey).toInt());
    const size_t count = std::bit_width(tensors) - 1;
    Gradients::ArgumentSet wanted(tensors - std::bit_floor(tensors));
    for (size_t argument = 0, edge = 0; argument < count; ++argument) {
      if (wanted[argument]) wanted[argument] = context->needs_input_grad(edge++);
    }
    Gradients gradients(incoming, count + 1, wanted);  // one more for grad_mode
    const auto saved = typename Op::Saved(context).load();
    // With nothing to record, the operators' Autograd kernels would only cost time.
    std::optional<at::AutoDispatchBelowAutograd> below_autograd;
    if (!c10::GradMode::is_enabled() && !has_tangent(at::TensorList(incoming)))
      below_autograd.emplace();
    std::apply([&](const auto&... values) { Op::backward(gradients, values...); }, saved);
    return std::move(gradients).release();
  }

 private:
  // A bit for each argument, and one more to mark their end.
  static constexpr const char* kTensorsKey = "tensors";

  template <typename Value>
  static bool is_missing(const Value& value) {
    if constexpr (std::is_same_v<Value, Tensor>) return !value.defined();
    if constexpr (std::is_same_v<Value, at::TensorList>) {
      return std::ranges::any_of(value, is_missing<Tensor>);
    }
    return false;
  }

  template <typename Value>
  static bool has_tangent(const Value& value) {
    if constexpr (std::is_same_v<Value, Tensor>) {
      return value.defined() && value._fw_grad(/*level=*/0).defined();
    }
    if constexpr (std::is_same_v<Value, OptionalTensor>) return value && has_tangent(*value);
    if constexpr (std::is_same_v<Value, at::TensorList>) {
      return std::ranges::any_of(value, has_tangent<Tensor>);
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
