#include "ops/core/checks.h"

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <string>

#include "ops/core/views.h"

namespace encoding_ops::ops {
namespace {

std::string dtype_name(at::ScalarType dtype) { return c10::str(c10::getDtypeNames(dtype).first); }

}  // namespace

TensorCheck Checks::operator()(std::string_view name, const Tensor& tensor) const {
  require(tensor.defined(), name, "a tensor", "None");
  countable(name, tensor.sym_sizes());
  return {op_, name, &tensor};
}

TensorCheck Checks::operator()(std::string_view name, const OptionalTensor& tensor) const {
  return tensor && tensor->defined() ? (*this)(name, *tensor) : TensorCheck(op_, name, nullptr);
}

void Checks::countable(std::string_view name, c10::SymIntArrayRef sizes) const {
  double elements = 1;
  for (const c10::SymInt& size : sizes) {
    elements *= static_cast<double>(std::max<int64_t>(size.maybe_as_int().value_or(1), 1));
  }
  require(elements < 0x1p48, name, "of fewer than 2^48 elements, with a size of 0 counted as 1",
          "shape ", sizes);
}

TensorCheck& TensorCheck::floating() {
  if (tensor_ == nullptr) return *this;
  const at::ScalarType type = tensor_->scalar_type();
  if (type != at::kFloat && type != at::kDouble && type != at::kHalf && type != at::kBFloat16) {
    Checks(op_).fail(name_, "float16, bfloat16, float32 or float64", dtype_name(type));
  }
  return *this;
}

TensorCheck& TensorCheck::indices() {
  if (tensor_ == nullptr) return *this;
  const at::ScalarType type = tensor_->scalar_type();
  if (type != at::kInt && type != at::kLong) {
    Checks(op_).fail(name_, "int32 or int64", dtype_name(type));
  }
  return *this;
}

TensorCheck& TensorCheck::rank(int64_t expected) {
  if (tensor_ != nullptr && tensor_->dim() != expected) {
    Checks(op_).fail(name_, c10::str("of ", expected, " dimensions"), "shape ",
                     tensor_->sym_sizes());
  }
  return *this;
}

TensorCheck& TensorCheck::min_rank(int64_t rank) {
  if (tensor_ != nullptr && tensor_->dim() < rank) {
    Checks(op_).fail(name_, c10::str("of at least ", rank, " dimensions"), "shape ",
                     tensor_->sym_sizes());
  }
  return *this;
}

TensorCheck& TensorCheck::shape(c10::SymIntArrayRef sizes) {
  if (tensor_ == nullptr) return *this;
  const c10::SymIntArrayRef actual = tensor_->sym_sizes();
  const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) { return expect(a.sym_eq(b)); };
  if (!std::ranges::equal(actual, sizes, equal)) {
    Checks(op_).fail(name_, c10::str("of shape ", sizes), actual);
  }
  return *this;
}

TensorCheck& TensorCheck::dtype(at::ScalarType expected) {
  if (tensor_ != nullptr && tensor_->scalar_type() != expected) {
    Checks(op_).fail(name_, dtype_name(expected), dtype_name(tensor_->scalar_type()));
  }
  return *this;
}

TensorCheck& TensorCheck::device_of(const Tensor& other) {
  if (tensor_ != nullptr && tensor_->device() != other.device()) {
    Checks(op_).fail(name_, c10::str("on device ", other.device()), tensor_->device());
  }
  return *this;
}

TensorCheck& TensorCheck::like(const Tensor& other) {
  return device_of(other).dtype(other.scalar_type()).shape(other.sym_sizes());
}

TensorCheck& TensorCheck::parameter_for(const Tensor& data) {
  if (tensor_ == nullptr || tensor_->scalar_type() == data.scalar_type()) return device_of(data);
  const at::ScalarType wide = compute_dtype(data);
  if (wide != data.scalar_type() && tensor_->scalar_type() != wide) {
    Checks(op_).fail(name_, dtype_name(data.scalar_type()) + " or " + dtype_name(wide),
                     dtype_name(tensor_->scalar_type()));
  }
  return dtype(wide).device_of(data);
}

TensorCheck& TensorCheck::mixes_with(const Tensor& other) {
  floating().device_of(other);
  if (other.scalar_type() == at::kDouble) return dtype(at::kDouble);
  if (tensor_ != nullptr && tensor_->scalar_type() == at::kDouble) {
    Checks(op_).fail(name_, "float16, bfloat16 or float32", "float64");
  }
  return *this;
}

TensorCheck& TensorCheck::autograd_may_overwrite(bool recording) {
  if (tensor_ == nullptr) return *this;
  try {
    torch::autograd::check_inplace(*tensor_, recording);
  } catch (const c10::Error& error) {
    Checks(op_).fail(name_, "changeable in place", "this refusal: ", error.msg());
  }
  return *this;
}

TensorCheck& TensorCheck::writable() {
  if (tensor_ == nullptr) return *this;
  Checks(op_).require(!tensor_->is_inference() || c10::InferenceMode::is_enabled(), name_,
                      "changeable in place", "an inference tensor outside inference mode");
  if (tensor_->numel() > 0 && at::has_internal_overlap(*tensor_) == at::MemOverlap::Yes) {
    Checks(op_).fail(name_, "free of overlapping elements", "strides ", tensor_->strides());
  }
  return *this;
}

TensorCheck& TensorCheck::apart_from(std::string_view other_name, const OptionalTensor& other) {
  if (tensor_ == nullptr || !other || !other->defined()) return *this;
  const at::MemOverlapStatus status = at::get_overlap_status(*tensor_, *other);
  if (status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial) {
    Checks(op_).fail(name_, c10::str("apart from ", other_name), "tensors that share memory");
  }
  return *this;
}

}  // namespace encoding_ops::ops
