// Deformable attention and convolution. docs/deformable.md defines the arithmetic.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "encoding_ops/export.h"

namespace encoding_ops {

// Multi-scale deformable attention. `value` is (B, S, M, D), `spatial_shapes` (L, 2),
// `level_start_index` (L), `sampling_locations` (B, Q, M, L, P, 2) and `attention_weights`
// (B, Q, M, L, P). The result is (B, Q, M * D).
ENCODING_OPS_API at::Tensor ms_deform_attn(const at::Tensor& value,
                                           const at::Tensor& spatial_shapes,
                                           const at::Tensor& level_start_index,
                                           const at::Tensor& sampling_locations,
                                           const at::Tensor& attention_weights);

// As torchvision's. With a mask it is DCNv2.
ENCODING_OPS_API at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset,
                                          const at::Tensor& weight,
                                          const std::optional<at::Tensor>& bias = std::nullopt,
                                          at::IntArrayRef stride = {1, 1},
                                          at::IntArrayRef padding = {0, 0},
                                          at::IntArrayRef dilation = {1, 1},
                                          const std::optional<at::Tensor>& mask = std::nullopt);

}  // namespace encoding_ops
