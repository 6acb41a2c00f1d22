// The poolers that are not linear, in stock operators (ops/core/composite.h).
#pragma once

#include "ops/core/composite.h"

namespace encoding_ops::ops::composite {

inline Tensor roi_crop(const Tensor& input, const Tensor& grid) {
  constexpr double kFarthest = 1 << 20;
  const c10::SymInt images = input.sym_size(0);
  const Tensor by_image =
      widened(grid, input).unflatten_symint(0, {images, 1, grid.sym_size(0) / images.max(1)});
  const auto along = [&](int axis) {
    return times(by_image.select(-1, axis) + 1, input.sym_size(2 + axis) - 1) / 2;
  };
  const Positions points{along(0), along(1)};
  const Tensor is_valid = (points.y.abs() <= kFarthest) & (points.x.abs() <= kFarthest);
  const Tensor crops = Corners(points.only(is_valid)).interpolate(ZeroPadded(widened(input)));
  return crops.transpose(1, 2).flatten(0, 1).to(input.scalar_type());
}

// What roi_pool reads once it has chosen its pixels, and 0 where it has chosen none.
inline Tensor read_maxima(const Tensor& map, const Tensor& rois, const Tensor& argmax) {
  const Tensor image = rois.detach().select(1, 0).to(at::kFloat).to(at::kLong).view({-1, 1, 1, 1});
  const Tensor plane = image * map.sym_size(1) + indices_along(map, 1, at::kLong);
  const Tensor index = plane * (map.sym_size(2) * map.sym_size(3)) + argmax;
  // Not flatten(), which the vmap of autograd's batched gradients lacks.
  const Tensor zero_first = at::constant_pad_nd(map.reshape(-1), {1, 0});
  return zero_first.gather(0, where(argmax >= 0, index + 1, 0).reshape(-1))
      .reshape_symint(argmax.sym_sizes());
}

}  // namespace encoding_ops::ops::composite
