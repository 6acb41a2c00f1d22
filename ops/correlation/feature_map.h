// Checks (B, C, H, W) tensors, and brings them into the form that this family's kernels read.
#pragma once

#include "kernels/core/bilinear.h"
#include "ops/core/checks.h"
#include "ops/core/views.h"

namespace encoding_ops::ops {

inline void check_range(const Checks& check, std::string_view name, int64_t value, int64_t least,
                        int64_t most) {
  if (value < least || value > most)
    check.fail(name, c10::str("from ", least, " to ", most), value);
}

// The kernels count pixels in ints. Symbolic sizes pass, and are checked when the kernel runs.
inline void check_frame(const Checks& check, std::string_view name, c10::SymIntArrayRef sizes) {
  const int64_t height = sizes[sizes.size() - 2].maybe_as_int().value_or(0);
  const int64_t width = sizes.back().maybe_as_int().value_or(0);
  check.require(std::max(height, width) <= kernels::kMaxSide && height * width < int64_t{1} << 31,
                name, "of fewer than 2^31 pixels, with sides below 2^29", "shape ", sizes);
}

inline void check_feature_map(const Checks& check, std::string_view name, const Tensor& map) {
  check(name, map).floating().rank(4);
  check_frame(check, name, map.sym_sizes());
  check.require(map.sym_size(1).maybe_as_int().value_or(0) < int64_t{1} << 28, name,
                "of fewer than 2^28 channels", "shape ", map.sym_sizes());
}

// Autocast leaves tensors of several precisions about. Two maps meet in the wider of theirs.
inline Tensor promoted(const Tensor& map, const Tensor& other) {
  const auto is_floating = [](const Tensor& tensor) {
    return tensor.defined() && tensor.is_floating_point() && tensor.element_size() > 1;
  };
  if (!is_floating(map) || !is_floating(other)) return map;
  return map.to(c10::promoteTypes(map.scalar_type(), other.scalar_type()));
}

// A tensor whose pixels are evenly spaced: the given one if they are, or else a copy.
class EvenlySpaced {
 public:
  explicit EvenlySpaced(const Tensor& map)
      : map_(map.size(2) <= 1 || map.size(3) <= 1 || map.stride(2) == map.size(3) * map.stride(3)
                 ? map
                 : map.contiguous(map.suggest_memory_format())) {}

  // The stride of a dimension of size 1 is arbitrary, so it becomes that of a contiguous tensor.
  template <typename T>
  [[nodiscard]] kernels::View<T, 4> view() const {
    auto result = ops::view<T, 4>(map_);
    const auto [images, channels, height, width] = result.sizes;
    auto& strides = result.strides;
    if (width == 1) strides[3] = height == 1 ? 1 : strides[2];
    strides[2] = width * strides[3];
    if (channels == 1) strides[1] = height * width;
    if (images == 1) strides[0] = channels * height * width;
    return result;
  }

  // (B, C, pixels)
  template <typename T>
  [[nodiscard]] kernels::View<T, 3> flat_view() const {
    const auto [data, sizes, strides] = view<T>();
    return {data, {sizes[0], sizes[1], sizes[2] * sizes[3]}, {strides[0], strides[1], strides[3]}};
  }

 private:
  Tensor map_;
};

}  // namespace encoding_ops::ops
