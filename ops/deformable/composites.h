// The family's formulas in stock operators (ops/core/composite.h).
#pragma once

#include <ATen/ops/matmul.h>

#include "kernels/core/bilinear.h"
#include "ops/core/composite.h"

namespace encoding_ops::ops::composite {

inline Tensor is_finite(const Positions& at) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return (at.y.detach().abs() < kInfinity) & (at.x.detach().abs() < kInfinity);
}

inline Tensor ms_deform_attn(const Tensor& value, const Tensor& spatial_shapes,
                             const Tensor& level_start_index, const Tensor& sampling_locations,
                             const Tensor& attention_weights) {
  const c10::SymIntArrayRef sizes = value.sym_sizes();
  const Tensor shapes = spatial_shapes.to(at::kLong);
  const Tensor pixels = at::full({}, sizes[1], shapes.options());
  // These are (L, 1), to broadcast against the points.
  const Tensor first = level_start_index.to(at::kLong).unsqueeze(1);
  const Tensor sides = where((shapes >= 0) & (shapes <= kernels::kMaxSide), shapes, 0);
  const Tensor width = sides.narrow(1, 1, 1);
  const Tensor fits = (first >= 0) & (first <= pixels - sides.narrow(1, 0, 1) * width);
  const Tensor height = where(fits, sides.narrow(1, 0, 1), 0);

  // Samples are (B, M, Q, L, P). The map is (B, M, S + 1, D), and its last pixel is zeros.
  const Tensor map = at::constant_pad_nd(widened(value).transpose(1, 2), {0, 0, 0, 1});
  const Tensor locations = widened(sampling_locations, value).transpose(1, 2);
  const Positions positions{locations.select(5, 1) * height.to(map.scalar_type()) - 0.5,
                            locations.select(5, 0) * width.to(map.scalar_type()) - 0.5};
  const Corners corners(positions.only(is_finite(positions)));
  const Tensor weights = widened(attention_weights, value).transpose(1, 2);

  const Tensor sums = Corners::sum([&](int down, int right) {
    const auto [row, column] = corners.first.moved(down, right);
    const Tensor inside = (row >= 0) & (row < height) & (column >= 0) & (column < width);
    const Tensor index = where(inside, first + row * width + column, pixels).flatten(2);
    const Tensor rows = map.gather(
        2, index.unsqueeze(3).expand_symint({sizes[0], sizes[2], index.sym_size(2), sizes[3]}));
    c10::SymDimVector each(weights.sym_sizes());
    each.push_back(sizes[3]);
    const Tensor factors = (weights * corners.weight(down, right)).unsqueeze(5);
    return (rows.reshape_symint(each) * factors).sum(Dims{3, 4});
  });
  return sums.transpose(1, 2).flatten(2).to(value.scalar_type());
}

inline Tensor deform_conv2d(const Tensor& input, const Tensor& offset, const Tensor& weight,
                            const OptionalTensor& bias, Dims stride, Dims padding, Dims dilation,
                            const OptionalTensor& mask) {
  const auto fixed = [](const c10::SymInt& size) { return size.guard_int(__FILE__, __LINE__); };
  const int64_t channels = fixed(input.sym_size(1));
  const int64_t window_width = fixed(weight.sym_size(3));
  const int64_t points = fixed(weight.sym_size(2)) * window_width;
  const int64_t heads = fixed(offset.sym_size(1)) / (2 * points);
  const int64_t groups = channels / fixed(weight.sym_size(1));
  const int64_t outputs = fixed(weight.sym_size(0));
  const c10::SymInt images = input.sym_size(0);
  const c10::SymInt height = offset.sym_size(2);
  const c10::SymInt width = offset.sym_size(3);

  // Each head counts as an image. Samples are (B * heads, channels or 1, points, H, W).
  const auto by_heads = [&](const Tensor& map) {
    return heads == 1 ? widened(map, input)
                      : widened(map, input).unflatten(1, {heads, -1}).flatten(0, 1);
  };
  const Tensor offsets = by_heads(offset).unflatten(1, {points, 2});
  const Positions moves{offsets.select(2, 0).unsqueeze(1), offsets.select(2, 1).unsqueeze(1)};
  const Tensor counts = is_finite(moves);
  Corners corners(moves.only(counts));
  const Tensor point = indices_along(moves.y, 2, at::kLong);
  const Tensor down = point.div(window_width, "trunc");
  // Broadcasting this would make an ONNX export take a batch of 1 for a constant.
  const auto base = [&](int axis, const Tensor& in_window) {
    const Tensor pixels = indices_along(moves.y, 3 + axis, at::kLong) * stride[axis];
    return (in_window * dilation[axis] + pixels - padding[axis]).expand_symint(moves.y.sym_sizes());
  };
  corners.first = {where(counts, corners.first.row + base(0, down), -2),
                   corners.first.column + base(1, point - down * window_width)};
  Tensor samples = corners.interpolate(ZeroPadded(by_heads(input)));
  if (mask && mask->defined()) samples = samples * by_heads(*mask).unsqueeze(1);

  const int64_t depth = channels / groups * points;
  Tensor output = at::matmul(widened(weight).reshape({groups, outputs / groups, depth}),
                             samples.reshape_symint({images, groups, depth, height * width}))
                      .reshape_symint({images, outputs, height, width});
  if (bias && bias->defined()) output = output + widened(*bias).reshape({outputs, 1, 1});
  return output.to(input.scalar_type());
}

}  // namespace encoding_ops::ops::composite
