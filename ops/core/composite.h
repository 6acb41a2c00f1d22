// What the operators' composites share. A composite is an operator's formula in stock operators,
// on symbolic sizes, from which come its higher derivatives (derivatives.h) and its ONNX form.
//
// It is given checked arguments, changes none, and never reads a value on the host. where() comes
// before a step that could divide by zero, since masking afterwards would leave NaN in gradients.
// The ONNX exporter takes no tensor literal, and no sum or product with a symbolic Scalar.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/where.h>

#include <array>

#include "ops/core/views.h"

namespace encoding_ops::ops::composite {

using at::where;
using Dims = at::IntArrayRef;  // a bare list could also be one of names

// In the dtype that `data` is computed in.
inline Tensor widened(const Tensor& tensor, const Tensor& data) {
  return tensor.to(compute_dtype(data));
}
inline Tensor widened(const Tensor& data) { return widened(data, data); }

// ONNX export cannot multiply by a symbolic scalar.
inline Tensor times(const Tensor& tensor, const c10::SymInt& size) {
  return tensor * at::full({}, size, tensor.options());
}

// 0, 1, ... along one dimension of a map, to broadcast against it.
inline Tensor indices_along(const Tensor& map, int64_t dim, at::ScalarType dtype) {
  Tensor indices = at::arange(map.sym_size(dim), map.options().dtype(dtype));
  for (int64_t later = dim + 1; later < map.dim(); ++later) indices = indices.unsqueeze(-1);
  return indices;
}

// Pixels of a (B, C, H, W) map, as integers of shape (B, 1, ...) that may lie outside it.
struct Pixels {
  Tensor row;
  Tensor column;

  [[nodiscard]] Pixels moved(int64_t down, int64_t right) const {
    return {down == 0 ? row : row + down, right == 0 ? column : column + right};
  }

  // Their places in the flattened map. Pixels outside become the nearest inside.
  [[nodiscard]] Tensor flat_in(const Tensor& map) const {
    return times(row.clamp(0, map.sym_size(2) - 1), map.sym_size(3)) +
           column.clamp(0, map.sym_size(3) - 1);
  }

  // The same for each channel.
  [[nodiscard]] Tensor index_into(const Tensor& map) const {
    const Tensor index = flat_in(map);
    c10::SymDimVector sizes(index.sym_sizes());
    sizes[1] = map.sym_size(1);
    return index.expand_symint(sizes);
  }
};

inline Tensor read_clamped(const Tensor& map, const Pixels& pixels) {
  const Tensor index = pixels.index_into(map);
  return map.flatten(2).gather(2, index.flatten(2)).reshape_symint(index.sym_sizes());
}

// A map inside a border of zeros, which is what every pixel outside it reads.
class ZeroPadded {
 public:
  explicit ZeroPadded(const Tensor& map) : padded_(at::constant_pad_nd(map, {1, 1, 1, 1})) {}

  Tensor operator()(const Pixels& pixels) const {
    return read_clamped(padded_, pixels.moved(1, 1));
  }

 private:
  Tensor padded_;
};

// Real positions in a map, of shape (B, 1, ...).
struct Positions {
  Tensor y;
  Tensor x;

  // From (B, 2, H, W) with x first.
  static Positions of(const Tensor& coords) {
    return {coords.narrow(1, 1, 1), coords.narrow(1, 0, 1)};
  }

  // Where each pixel lands.
  static Positions after(const Tensor& flow) {
    const auto [v, u] = of(flow);
    const at::ScalarType dtype = flow.scalar_type();
    return {v + indices_along(flow, 2, dtype), u + indices_along(flow, 3, dtype)};
  }

  // Those that do not take part move outside the map, where they are finite and have no gradient.
  [[nodiscard]] Positions only(const Tensor& takes_part) const {
    return {where(takes_part, y, -2), where(takes_part, x, -2)};
  }
};

// The four pixels around each position. Derivatives hold the choice of pixels fixed.
struct Corners {
  Pixels first;
  Tensor down;  // how far the position lies past the first pixel
  Tensor right;

  explicit Corners(const Positions& at) {
    const auto split = [](const Tensor& position, Tensor& whole, Tensor& fraction) {
      constexpr double kFar = 1 << 30;  // beyond any map, and far from overflowing
      const Tensor floor = position.detach().floor();
      whole = where(~floor.isnan(), floor, 0).clamp(-kFar, kFar).to(at::kLong);
      fraction = position - floor;
    };
    split(at.y, first.row, down);
    split(at.x, first.column, right);
  }

  [[nodiscard]] Tensor weight(int row, int column) const {
    return (row == 0 ? at::rsub(down, 1) : down) * (column == 0 ? at::rsub(right, 1) : right);
  }

  // The sum of term(row, column), each 0 or 1, over the corners.
  template <typename Term>
  static Tensor sum(const Term& term) {
    return term(0, 0) + term(0, 1) + term(1, 0) + term(1, 1);
  }

  template <typename Read>
  [[nodiscard]] Tensor interpolate(const Read& read) const {
    return sum(
        [&](int row, int column) { return weight(row, column) * read(first.moved(row, column)); });
  }

  [[nodiscard]] Tensor interpolate_clamped(const Tensor& map) const {
    return interpolate([&](const Pixels& pixels) { return read_clamped(map, pixels); });
  }
};

}  // namespace encoding_ops::ops::composite
