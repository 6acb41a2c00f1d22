// A view whose dtype is known only at run time, so that an operator whose tensors each have their
// own dtype needs no kernel per combination.
#pragma once

#include "kernels/core/view.h"

namespace encoding_ops::kernels {

// A tensor that is computed in Real. It is stored in Real or, if Real is float, in either 16-bit
// type. A default-constructed view stands for an absent tensor.
template <typename Real, int kRank>
class AnyView {
  template <typename T>
  using Element = std::conditional_t<std::is_const_v<Real>, const T, T>;
  // 32 bits wide, so that a GPU can compare it without first extracting a byte.
  enum class Storage : uint32_t {  // NOLINT(performance-enum-size)
    kAbsent,
    kReal,
    kHalf,
    kBFloat16
  };

 public:
  AnyView() = default;
  template <typename T>
    requires(std::is_same_v<Element<Compute<T>>, Real>)
  // NOLINTNEXTLINE(misc-explicit-constructor): it only erases the type
  AnyView(const View<T, kRank>& view) : data_(view.data) {
    std::ranges::copy(view.sizes, sizes_);
    std::ranges::copy(view.strides, strides_);
    if (!view) return;
    storage_ = Storage::kReal;
    if (std::is_same_v<const T, const Half>) storage_ = Storage::kHalf;
    if (std::is_same_v<const T, const BFloat16>) storage_ = Storage::kBFloat16;
  }

  ENCODING_HOST_DEVICE explicit operator bool() const { return storage_ != Storage::kAbsent; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t size(int dim) const { return sizes_[dim]; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t stride(int dim) const { return strides_[dim]; }

  // Calls use(pointer to the element) with its stored type, unless the tensor is absent.
  template <typename Use, std::integral... Index>
  ENCODING_HOST_DEVICE void with_pointer(const Use& use, Index... index) const {
    const int64_t offset = offset_of(strides_, index...);
    if (storage_ == Storage::kReal) return use(static_cast<Real*>(data_) + offset);
    if constexpr (std::is_same_v<const Real, const float>) {
      if (storage_ == Storage::kHalf) return use(static_cast<Element<Half>*>(data_) + offset);
      if (storage_ == Storage::kBFloat16) use(static_cast<Element<BFloat16>*>(data_) + offset);
    }
  }

  // Calls use(the view) with its stored type, unless the tensor is absent.
  template <typename Use>
  void with_view(const Use& use) const {
    if (storage_ == Storage::kReal) return use(as<Real>());
    if constexpr (std::is_same_v<const Real, const float>) {
      if (storage_ == Storage::kHalf) return use(as<Element<Half>>());
      if (storage_ == Storage::kBFloat16) use(as<Element<BFloat16>>());
    }
  }

  // For a tensor that is absent, or known to be stored in T.
  template <typename T>
  [[nodiscard]] View<T, kRank> as() const {
    View<T, kRank> view{static_cast<T*>(data_)};
    std::ranges::copy(sizes_, view.sizes);
    std::ranges::copy(strides_, view.strides);
    return view;
  }

 private:
  Element<void>* data_ = nullptr;
  Storage storage_ = Storage::kAbsent;
  int64_t sizes_[kRank] = {};
  int64_t strides_[kRank] = {};
};

// (B, C, H, W)
template <typename Real>
using AnyMap = AnyView<Real, 4>;

}  // namespace encoding_ops::kernels
