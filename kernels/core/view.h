// How kernels see tensors: typed, strided, non-owning views with 64-bit offsets.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <type_traits>

#include "kernels/core/dtypes.h"

namespace encoding_ops::kernels {

template <int kRank, std::integral... Index>
  requires(sizeof...(Index) == kRank)
ENCODING_HOST_DEVICE int64_t offset_of(const int64_t (&strides)[kRank], Index... index) {
  int64_t offset = 0;
  int dim = 0;
  ((offset += index * strides[dim++]), ...);
  return offset;
}

// A default-constructed view stands for an absent optional tensor.
template <typename T, int kRank>
struct View {
  T* data = nullptr;
  int64_t sizes[kRank] = {};
  int64_t strides[kRank] = {};  // in elements

  ENCODING_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <typename... Index>
  ENCODING_HOST_DEVICE T& operator()(Index... index) const {
    return data[offset_of(strides, index...)];
  }

  [[nodiscard]] View<const T, kRank> as_const() const {
    View<const T, kRank> result{data};
    std::ranges::copy(sizes, result.sizes);
    std::ranges::copy(strides, result.strides);
    return result;
  }
};

// A small tensor, such as a layer's weight, that accompanies data of type T. It is stored in T or,
// under mixed precision, in the compute type. Choosing at run time keeps the number of 16-bit
// kernels down.
template <typename T, int kRank>
class MixedView {
  using Real = Compute<T>;
  using Wide = std::conditional_t<std::is_const_v<T>, const Real, Real>;

 public:
  MixedView() = default;
  template <typename Stored>
    requires(std::is_same_v<Stored, T> || std::is_same_v<Stored, Wide>)
  explicit MixedView(const View<Stored, kRank>& view) {
    std::ranges::copy(view.strides, strides_);
    if constexpr (std::is_same_v<Stored, Wide>) {
      wide_ = view.data;
    } else {
      narrow_ = view.data;
    }
  }

  ENCODING_HOST_DEVICE explicit operator bool() const { return is_wide() || is_narrow(); }
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_narrow() const {
    return !std::is_same_v<T, Wide> && narrow_ != nullptr;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t stride(int dim) const { return strides_[dim]; }

  template <std::integral... Index>
  [[nodiscard]] ENCODING_HOST_DEVICE Real get_or(Real if_absent, Index... index) const {
    if (is_wide()) return wide_[offset_of(strides_, index...)];
    return is_narrow() ? widen(narrow_[offset_of(strides_, index...)]) : if_absent;
  }

  template <std::integral... Index>
  [[nodiscard]] ENCODING_HOST_DEVICE Real get(Index... index) const {
    return get_or(0, index...);
  }

  // Does nothing if the tensor is absent.
  template <std::integral... Index>
  ENCODING_HOST_DEVICE void set(Real value, Index... index) const {
    if (is_wide()) wide_[offset_of(strides_, index...)] = value;
    if (is_narrow()) narrow_[offset_of(strides_, index...)] = narrow<T>(value);
  }

  // The view that starts at index `first` of dimension `dim`.
  [[nodiscard]] MixedView starting_at(int dim, int64_t first) const {
    MixedView result = *this;
    if (is_wide()) result.wide_ += first * strides_[dim];
    if (is_narrow()) result.narrow_ += first * strides_[dim];
    return result;
  }

  // Calls use(pointer to the element) with its stored type, so that a loop tests the type once.
  template <typename Use, std::integral... Index>
  ENCODING_HOST_DEVICE void with_pointer(const Use& use, Index... index) const {
    if (is_narrow()) {
      use(narrow_ + offset_of(strides_, index...));
    } else if (is_wide()) {
      use(wide_ + offset_of(strides_, index...));
    }
  }

 private:
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_wide() const { return wide_ != nullptr; }

  Wide* wide_ = nullptr;
  T* narrow_ = nullptr;
  int64_t strides_[kRank] = {};
};

}  // namespace encoding_ops::kernels
