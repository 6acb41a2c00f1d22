// Argument checks. Errors name the operator, the argument, what was expected and what came.
// They work on symbolic sizes, so one set serves CPU, CUDA and Meta.
#pragma once

#include <string_view>

#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

// A size that depends on data passes, and is checked when the kernel runs.
inline bool expect(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

// Checks one tensor; if it is absent, every check passes.
class TensorCheck {
 public:
  TensorCheck(std::string_view op, std::string_view name, const Tensor* tensor)
      : op_(op), name_(name), tensor_(tensor) {}

  TensorCheck& floating();
  // int32 or int64.
  TensorCheck& indices();
  TensorCheck& rank(int64_t expected);
  TensorCheck& min_rank(int64_t rank);
  TensorCheck& shape(c10::SymIntArrayRef sizes);
  TensorCheck& dtype(at::ScalarType expected);
  TensorCheck& device_of(const Tensor& other);
  // The shape, dtype and device of `other`.
  TensorCheck& like(const Tensor& other);
  // On the device of `data`, with its dtype or its compute dtype.
  TensorCheck& parameter_for(const Tensor& data);
  // On the device of `other`, with any dtype that has the same compute dtype.
  TensorCheck& mixes_with(const Tensor& other);
  // Autograd allows an in-place change. It would only say so after the kernel had run.
  TensorCheck& autograd_may_overwrite(bool recording);
  // These two need real memory, so they are not for Meta kernels.
  TensorCheck& writable();
  TensorCheck& apart_from(std::string_view other_name, const OptionalTensor& other);

 private:
  std::string_view op_;
  std::string_view name_;
  const Tensor* tensor_;
};

class Checks {
 public:
  explicit constexpr Checks(std::string_view op) : op_(op) {}

  TensorCheck operator()(std::string_view name, const Tensor& tensor) const;
  TensorCheck operator()(std::string_view name, const OptionalTensor& tensor) const;

  // Refuses sizes that no memory could hold, and that only an empty, expanded or meta tensor can
  // have. No product of the rest overflows. Every tensor argument gets this check.
  void countable(std::string_view name, c10::SymIntArrayRef sizes) const;

  // "<op>: expected <name> to be <expected>, got <got...>"
  template <typename... Got>
  void require(bool holds, std::string_view name, std::string_view expected,
               const Got&... got) const {
    if (!holds) fail(name, expected, got...);
  }

  template <typename... Got>
  [[noreturn]] void fail(std::string_view name, std::string_view expected,
                         const Got&... got) const {
    C10_THROW_ERROR(Error,
                    c10::str(op_, ": expected ", name, " to be ", expected, ", got ", got...));
  }

 private:
  std::string_view op_;
};

}  // namespace encoding_ops::ops
