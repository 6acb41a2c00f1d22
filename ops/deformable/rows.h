// Brings tensors into the form that the kernels read (kernels/deformable/sampling.h), and back.
#pragma once

#include "kernels/deformable/sampling.h"
#include "ops/core/gradients.h"
#include "ops/core/views.h"

namespace encoding_ops::ops::deformable {

using namespace kernels::deformable;  // NOLINT(google-build-using-namespace): one family

// Uninitialised, with the last dimension padded to whole rows.
inline Tensor empty_rows(at::IntArrayRef sizes, const at::TensorOptions& options) {
  c10::SymDimVector padded(sizes.begin(), sizes.end());
  padded.back() = kernels::round_up(sizes.back(), kRowMultiple);
  return empty_output(padded, options);
}

inline Tensor without_padding(const Tensor& rows, int64_t channels) {
  return rows.size(-1) == channels ? rows : rows.narrow(-1, 0, channels);
}

// Dense, aligned, and padded with zeros. It is a copy only if it has to be.
inline Tensor as_rows(const Tensor& tensor, at::ScalarType dtype) {
  const bool has_whole_rows = tensor.size(-1) % kRowMultiple == 0;
  if (has_whole_rows && tensor.scalar_type() == dtype && tensor.is_contiguous() &&
      kernels::is_aligned(tensor.const_data_ptr())) {
    return tensor;
  }
  Tensor rows = empty_rows(tensor.sizes(), tensor.options().dtype(dtype));
  if (!has_whole_rows) rows.zero_();
  without_padding(rows, tensor.size(-1)).copy_(tensor);
  return rows;
}

// Views (B, C, H, W) as (B, H, W, heads, C / heads).
inline Tensor by_heads(const Tensor& image, int64_t heads) {
  return image.permute({0, 2, 3, 1}).unflatten(3, {heads, image.size(1) / heads});
}

// (B, C, H, W) as the kernels' map, (B, H * W, heads, padded C / heads).
inline Tensor as_map(const Tensor& image, int64_t heads, at::ScalarType dtype) {
  return as_rows(by_heads(image, heads), dtype).flatten(1, 2);
}

// The reverse, as the gradient of `image`. It shares the memory of `map` if the two forms agree.
inline Tensor as_image(const Tensor& map, const Tensor& image) {
  const int64_t heads = map.size(2);
  const Tensor rows =
      without_padding(map, image.size(1) / heads).unflatten(1, {image.size(2), image.size(3)});
  if (image.suggest_memory_format() == at::MemoryFormat::ChannelsLast && rows.is_contiguous() &&
      map.scalar_type() == image.scalar_type()) {
    return rows.flatten(3).permute({0, 3, 1, 2});
  }
  Tensor result = gradient_like(image, true);
  by_heads(result, heads).copy_(rows);
  return result;
}

}  // namespace encoding_ops::ops::deformable
