// Flow projection, warping, splatting and per-pixel filters. docs/interpolation.md defines the
// arithmetic. Tensors are (B, C, H, W). In a flow, channel 0 is x and channel 1 is y,
// in pixels.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "encoding_ops/export.h"

namespace encoding_ops {

// The flow back from where `flow` leads: minus the mean flow of the pixels that land at each place.
ENCODING_OPS_API at::Tensor flow_projection(const at::Tensor& flow, bool fill_holes = false);

// The same, with each pixel weighted by inv_depth, which is (B, 1, H, W).
ENCODING_OPS_API at::Tensor depth_flow_projection(const at::Tensor& flow,
                                                  const at::Tensor& inv_depth,
                                                  bool fill_holes = false);

// The same, but the pixel with the largest inv_depth wins outright.
ENCODING_OPS_API at::Tensor min_depth_flow_projection(const at::Tensor& flow,
                                                      const at::Tensor& inv_depth,
                                                      bool fill_holes = false);

// Warps backwards, through a K x K filter of each pixel's own. `filter` is (B, K * K, H, W).
ENCODING_OPS_API at::Tensor filter_interpolation(const at::Tensor& input, const at::Tensor& flow,
                                                 const at::Tensor& filter);

// Warps backwards, bilinearly. A pixel whose flow leaves the frame is zero.
ENCODING_OPS_API at::Tensor flow_warp(const at::Tensor& input, const at::Tensor& flow);

// The filters are (B, K, H, W), and the input is (B, C, H + K - 1, W + K - 1).
ENCODING_OPS_API at::Tensor separable_conv(const at::Tensor& input, const at::Tensor& vertical,
                                           const at::Tensor& horizontal);

// The flow that such filters stand for: their centroid, or -2000 where a filter's sum is zero.
ENCODING_OPS_API at::Tensor separable_conv_flow(const at::Tensor& vertical,
                                                const at::Tensor& horizontal);

// Warps forwards. The mode is "sum" or "avg", or with a (B, 1, H, W) metric "linear" or "soft".
ENCODING_OPS_API at::Tensor softsplat(const at::Tensor& input, const at::Tensor& flow,
                                      const std::optional<at::Tensor>& metric = std::nullopt,
                                      std::string_view mode = "sum");

}  // namespace encoding_ops
