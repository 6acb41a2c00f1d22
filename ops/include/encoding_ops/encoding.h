// The Encoding layer and rectified convolution. docs/encoding.md defines the arithmetic.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

#include "encoding_ops/export.h"

namespace encoding_ops {

// The residuals of x (B, D, *) from codewords (K, D), softly assigned and summed: (B, K, D).
ENCODING_OPS_API at::Tensor encode(const at::Tensor& x, const at::Tensor& codewords,
                                   const at::Tensor& scale);

// scale[k] times the squared distance of x (B, N, D) from codeword k: (B, N, K).
ENCODING_OPS_API at::Tensor scaled_l2(const at::Tensor& x, const at::Tensor& codewords,
                                      const at::Tensor& scale);

// The residuals of x (B, N, D), weighted by assignments (B, N, K) and summed: (B, K, D).
ENCODING_OPS_API at::Tensor aggregate(const at::Tensor& assignments, const at::Tensor& x,
                                      const at::Tensor& codewords);

// The convolution's own settings, each as (height, width).
struct RectifyOptions {
  std::array<int64_t, 2> kernel_size{};
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> padding{0, 0};
  std::array<int64_t, 2> dilation{1, 1};
  bool average = false;
};

// Rescales a convolution's output to make up for the taps that fell on padding.
ENCODING_OPS_API at::Tensor rectify(const at::Tensor& output, std::array<int64_t, 2> input_size,
                                    const RectifyOptions& options);

}  // namespace encoding_ops
