// This family's operators that are not linear, in stock operators (ops/core/composite.h).
#pragma once

#include "ops/core/composite.h"

namespace encoding_ops::ops::composite {

inline Tensor channelnorm(const Tensor& input, int64_t norm_deg) {
  // abs() has slope 0 at 0, which would cost a square its second derivative there.
  const Tensor base = norm_deg % 2 == 0 ? widened(input) : widened(input).abs();
  const Tensor sum = base.pow(norm_deg).sum(1, /*keepdim=*/true);
  const Tensor norm = where(sum != 0, sum, 1).pow(1 / static_cast<double>(norm_deg));
  return where(sum != 0, norm, 0).to(input.scalar_type());
}

inline Tensor local_correlation(const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                                int64_t radius) {
  const int64_t diameter = 2 * radius + 1;
  const Corners corners(Positions::of(widened(coords, fmap1)));
  // Both maps become tables with a pixel in each row, since whole rows are much faster to gather.
  const auto as_rows = [](const Tensor& map) { return map.permute({0, 2, 3, 1}).flatten(0, 2); };
  const Tensor padded = at::constant_pad_nd(widened(fmap2), {1, 1, 1, 1});
  const Tensor first = as_rows(widened(fmap1)).unsqueeze(2);
  const Tensor second = as_rows(padded);
  const Tensor image =
      times(indices_along(padded, 0, at::kLong), padded.sym_size(2) * padded.sym_size(3));
  const Tensor steps = at::arange(-radius, radius + 2, image.options()).view({-1, 1, 1});
  const Pixels middle = Pixels{corners.first.row + steps, corners.first.column}.moved(1, 1);
  // One column of each window at a time, to keep the gathered features small.
  Tensors columns;
  for (int64_t step = -radius; step <= radius + 1; ++step) {
    const Tensor index = as_rows(image + middle.moved(0, step).flat_in(padded));
    columns.push_back(
        second.index_select(0, index.flatten()).unflatten_symint(0, index.sym_sizes()).bmm(first));
  }
  const Tensor dots =  // (B, column, row, H, W)
      at::cat(columns, 2)
          .unflatten_symint(0, {fmap1.sym_size(0), fmap1.sym_size(2), fmap1.sym_size(3)})
          .permute({0, 4, 3, 1, 2});
  const Tensor windows = Corners::sum([&](int down, int right) {
    return corners.weight(down, right).unsqueeze(1) *
           dots.narrow(1, right, diameter).narrow(2, down, diameter);
  });
  return windows.flatten(1, 2).to(fmap1.scalar_type());
}

inline Tensor resample2d(const Tensor& input, const Tensor& flow, int64_t kernel_size,
                         bool bilinear) {
  const Corners corners(Positions::after(widened(flow, input)));
  if (!bilinear) {
    return read_clamped(input, {corners.first.row + (corners.down >= 0.5).to(at::kLong),
                                corners.first.column + (corners.right >= 0.5).to(at::kLong)});
  }
  Tensor boxes = widened(input);
  for (const int64_t dim : {2, 3}) {
    const Tensor terms = boxes;
    const Tensor indices = indices_along(input, dim, at::kLong).flatten();
    for (int64_t step = 1; step < kernel_size; ++step) {
      boxes = boxes + terms.index_select(dim, (indices + step).clamp_max(input.sym_size(dim) - 1));
    }
  }
  return corners.interpolate_clamped(boxes).to(input.scalar_type());
}

}  // namespace encoding_ops::ops::composite
