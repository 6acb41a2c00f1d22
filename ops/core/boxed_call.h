// An operator with its arguments, for code that serves every operator.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/core/torch_compat.h"

namespace encoding_ops::ops {

using torch::jit::Stack;

// Composites are operators too, of the same names and arguments (operator.h).
inline constexpr const char* kCompositeNamespace = "encoding_aten";

// A tensor for each value, undefined where it is none, and one for each member of a list.
inline Tensors tensors_in(at::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensorList()) {
      std::ranges::move(value.toTensorVector(), std::back_inserter(tensors));
    } else {
      tensors.push_back(value.isTensor() ? value.toTensor() : Tensor());
    }
  }
  return tensors;
}

// Puts change(tensor) in the place of each defined tensor in a value.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  Tensors tensors = tensors_in(value);
  for (Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = change(tensor);
  }
  if (value.isTensorList()) return tensors;
  return value.isTensor() ? tensors.front() : value;
}

struct BoxedCall {
  c10::OperatorHandle op;
  Stack arguments;

  // Takes the arguments off a boxed kernel's stack.
  static BoxedCall pop(const c10::OperatorHandle& op, Stack& stack) {
    return {op, torch::jit::pop(stack, op.schema().arguments().size())};
  }

  [[nodiscard]] std::string_view name() const {
    const std::string_view qualified = op.operator_name().name;
    return qualified.substr(qualified.rfind(':') + 1);
  }

  [[nodiscard]] std::optional<size_t> find(std::string_view argument) const {
    return op.schema().argumentIndexWithName(argument);
  }
  [[nodiscard]] size_t index(std::string_view argument) const {
    const std::optional<size_t> found = find(argument);
    if (!found) C10_THROW_ERROR(Error, c10::str(name(), " has no argument ", argument));
    return *found;
  }
  c10::IValue& operator[](std::string_view argument) { return arguments[index(argument)]; }

  [[nodiscard]] Tensors tensors() const { return tensors_in(arguments); }

  // The same call on other tensors, which are numbered as in tensors().
  [[nodiscard]] BoxedCall with(const Tensors& tensors) const {
    BoxedCall other = *this;
    auto next = tensors.begin();
    for (c10::IValue& value : other.arguments) {
      const auto count = static_cast<int>(value.isTensorList() ? value.toListRef().size() : 1);
      if (value.isTensorList()) value = Tensors(next, next + count);
      if (value.isTensor()) value = *next;
      next += count;
    }
    return other;
  }

  // Another operator, on those arguments of this one that have the names of its own.
  [[nodiscard]] BoxedCall of(const c10::OperatorHandle& other) const {
    BoxedCall call{other, {}};
    for (const c10::Argument& argument : other.schema().arguments()) {
      call.arguments.push_back(arguments[index(argument.name())]);
    }
    return call;
  }

  [[nodiscard]] std::optional<BoxedCall> composite() const {
    const auto found =
        c10::Dispatcher::singleton().findSchema({c10::str(kCompositeNamespace, "::", name()), ""});
    return found ? std::optional(of(*found)) : std::nullopt;
  }

  [[nodiscard]] Stack run() const {
    const WithoutAutocast as_given;
    Stack stack = arguments;
    op.callBoxed(stack);
    return stack;
  }
};

}  // namespace encoding_ops::ops
