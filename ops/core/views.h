// From tensors to the kernels' types: dtype dispatch and views.
#pragma once

#include <type_traits>

#include "kernels/core/any_view.h"
#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

template <typename T>
inline constexpr at::ScalarType kDtype = c10::CppTypeToScalarType<T>::value;
template <>
inline constexpr at::ScalarType kDtype<kernels::Half> = at::kHalf;
template <>
inline constexpr at::ScalarType kDtype<kernels::BFloat16> = at::kBFloat16;

inline at::ScalarType compute_dtype(const Tensor& data) {
  return data.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Calls body.operator()<T>() with the element type of a tensor that passed floating().
template <typename Body>
void dispatch_floating(const Tensor& tensor, const Body& body) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return body.template operator()<float>();
    case at::kDouble:
      return body.template operator()<double>();
    case at::kHalf:
      return body.template operator()<kernels::Half>();
    case at::kBFloat16:
      return body.template operator()<kernels::BFloat16>();
    default:
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", tensor.scalar_type());
  }
}

// The same with the tensor's compute type.
template <typename Body>
void dispatch_real(const Tensor& tensor, const Body& body) {
  if (tensor.scalar_type() == at::kDouble) return body.template operator()<double>();
  body.template operator()<float>();
}

// With a const T this does not unshare a copy-on-write tensor.
template <typename T>
T* data(const Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.scalar_type() == kDtype<std::remove_const_t<T>>);
  if constexpr (std::is_const_v<T>) {
    return static_cast<T*>(tensor.const_data_ptr());
  } else {
    return static_cast<T*>(tensor.mutable_data_ptr());
  }
}

// An undefined tensor gives an absent view.
template <typename T, int kRank>
kernels::View<T, kRank> view(const Tensor& tensor) {
  kernels::View<T, kRank> result;
  if (!tensor.defined()) return result;
  TORCH_INTERNAL_ASSERT(tensor.dim() == kRank);
  result.data = data<T>(tensor);
  std::ranges::copy(tensor.sizes(), result.sizes);
  std::ranges::copy(tensor.strides(), result.strides);
  return result;
}

// For a tensor that passed parameter_for().
template <typename T, int kRank>
kernels::MixedView<T, kRank> mixed_view(const OptionalTensor& tensor) {
  using Wide =
      std::conditional_t<std::is_const_v<T>, const kernels::Compute<T>, kernels::Compute<T>>;
  if (!tensor || !tensor->defined()) return {};
  if (tensor->scalar_type() == kDtype<kernels::Compute<T>>) {
    return kernels::MixedView<T, kRank>(view<Wide, kRank>(*tensor));
  }
  return kernels::MixedView<T, kRank>(view<T, kRank>(*tensor));
}

// For a tensor that is absent, or whose compute type is Real.
template <typename Real, int kRank>
kernels::AnyView<Real, kRank> any_view(const OptionalTensor& tensor) {
  kernels::AnyView<Real, kRank> result;
  if (!tensor || !tensor->defined()) return result;
  dispatch_floating(*tensor, [&]<typename T>() {
    if constexpr (std::is_same_v<kernels::Compute<T>, std::remove_const_t<Real>>) {
      result = view<std::conditional_t<std::is_const_v<Real>, const T, T>, kRank>(*tensor);
    } else {
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", tensor->scalar_type());
    }
  });
  return result;
}

template <typename Real>
kernels::AnyMap<Real> any_map(const OptionalTensor& tensor) {
  return any_view<Real, 4>(tensor);
}

}  // namespace encoding_ops::ops
