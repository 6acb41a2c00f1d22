// How kernels see tensors: typed, strided, 64-bit, and owning nothing.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/dtypes.h"

namespace encoding_ops::kernels {

// A default-constructed view stands for an absent optional tensor.
template <typename T, int kRank>
struct View {
  T* data = nullptr;
  int64_t sizes[kRank] = {};
  int64_t strides[kRank] = {};  // in elements

  ENCODING_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <typename... Index>
    requires(sizeof...(Index) == kRank)
  ENCODING_HOST_DEVICE T& operator()(Index... index) const {
    int64_t offset = 0;
    int dim = 0;
    ((offset += index * strides[dim++]), ...);
    return data[offset];
  }
};

// A parameter vector that goes with data of type T. Mixed-precision training stores it in the
// compute type instead; settling that at run time halves the number of 16-bit kernels.
template <typename T>
class ParameterView {
  using Real = Compute<T>;
  using Wide = std::conditional_t<std::is_const_v<T>, const Real, Real>;

 public:
  ParameterView() = default;
  template <typename Stored>
    requires(std::is_same_v<Stored, T> || std::is_same_v<Stored, Wide>)
  explicit ParameterView(const View<Stored, 1>& view) : stride_(view.strides[0]) {
    if constexpr (std::is_same_v<Stored, Wide>) {
      wide_ = view.data;
    } else {
      narrow_ = view.data;
    }
  }

  ENCODING_HOST_DEVICE explicit operator bool() const {
    return wide_ != nullptr || narrow_ != nullptr;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Real get(int64_t index, Real if_absent = 0) const {
    if (wide_ != nullptr) return wide_[index * stride_];
    return narrow_ != nullptr ? widen(narrow_[index * stride_]) : if_absent;
  }

  // Does nothing if the vector is absent.
  ENCODING_HOST_DEVICE void set(int64_t index, Real value) const {
    if (wide_ != nullptr) wide_[index * stride_] = value;
    if (narrow_ != nullptr) narrow_[index * stride_] = narrow<T>(value);
  }

 private:
  Wide* wide_ = nullptr;
  T* narrow_ = nullptr;
  int64_t stride_ = 0;
};

}  // namespace encoding_ops::kernels
