// What an operator's forward() leaves for its backward(), and what backward() fills in.
#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

template <typename T>
concept TensorLike = std::is_same_v<T, Tensor> || std::is_same_v<T, OptionalTensor>;

using SavedValues = decltype(torch::autograd::AutogradContext::saved_data);

// The contents of a tape, until a node of the graph takes them over.
struct Recording {
  Tensors tensors;  // the node saves them with a version check
  SavedValues values;
  Tensor dirty;
  Tensor non_differentiable;
  bool fills_in_zeros = true;
};

template <typename... Values>
class Tape {
 public:
  // With no recording, nothing is saved.
  explicit Tape(Recording* recording) : recording_(recording) {}

  void save(const Values&... values) const {
    if (recording_ == nullptr) return;
    recording_->tensors.reserve((size_t{TensorLike<Values>} + ... + 0));
    char key = kFirstKey;
    (save_one(values, key), ...);
  }

  // An output that got no gradient then brings an undefined one, instead of a tensor of zeros.
  void skip_zero_gradients() const {
    if (recording_ != nullptr) recording_->fills_in_zeros = false;
  }

  void mark_dirty(const Tensor& tensor) const {
    if (recording_ != nullptr) recording_->dirty = tensor;
  }

  void mark_non_differentiable(const Tensor& output) const {
    if (recording_ != nullptr) recording_->non_differentiable = output;
  }

  static std::tuple<Values...> load(const Tensors& tensors, const SavedValues& values) {
    auto next = tensors.begin();
    char key = kFirstKey;
    return std::tuple<Values...>{load_one<Values>(next, values, key)...};  // braces keep the order
  }

 private:
  static constexpr char kFirstKey = 'a';

  // False and None are left out, since torch's map of values is slow to grow.
  template <typename Value>
  static bool is_omitted(const Value& value) {
    if constexpr (std::is_same_v<Value, bool>) return !value;
    if constexpr (requires { value.has_value(); }) return !value.has_value();
    return false;
  }

  template <typename Value>
  void save_one(const Value& value, char& key) const {
    if constexpr (TensorLike<Value>) {
      recording_->tensors.push_back(OptionalTensor(value).value_or(Tensor()));
    } else if (const std::string name(1, key++); !is_omitted(value)) {
      recording_->values[name] = value;
    }
  }

  template <typename Value>
  static Value load_one(Tensors::const_iterator& next, const SavedValues& values, char& key) {
    if constexpr (TensorLike<Value>) {
      const Tensor& tensor = *next++;
      return tensor.defined() ? Value(tensor) : Value();
    } else if constexpr (std::is_same_v<Value, std::vector<c10::SymInt>>) {
      return values.at(std::string(1, key++)).toSymIntVector();
    } else {
      const auto found = values.find(std::string(1, key++));
      return found == values.end() ? Value() : found->second.template to<Value>();
    }
  }

  Recording* recording_;
};

// The gradients of one backward call. Arguments are numbered as in the schema, except that each
// tensor of a list takes a number.
class Gradients {
 public:
  using ArgumentSet = std::bitset<63>;

  Gradients(const Tensors& of_outputs, size_t arguments, ArgumentSet wanted)
      : of_outputs_(of_outputs), of_arguments_(arguments), wanted_(wanted) {}

  [[nodiscard]] const Tensors& of_outputs() const { return of_outputs_; }
  [[nodiscard]] const Tensor& of_output(size_t index = 0) const { return of_outputs_.at(index); }
  [[nodiscard]] ArgumentSet wanted() const { return wanted_; }
  [[nodiscard]] bool wanted(size_t argument) const { return wanted_[argument]; }
  Tensor& operator[](size_t argument) { return of_arguments_.at(argument); }

  Tensors release() && { return std::move(of_arguments_); }

 private:
  const Tensors& of_outputs_;
  Tensors of_arguments_;
  ArgumentSet wanted_;
};

}  // namespace encoding_ops::ops
