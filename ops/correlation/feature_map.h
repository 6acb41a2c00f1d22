// Brings (B, C, H, W) tensors into the form that this family's kernels read.
#pragma once

#include "ops/core/map_checks.h"
#include "ops/core/views.h"

namespace encoding_ops::ops {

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
