// Cost volumes, flow resampling and channel norm. docs/correlation.md defines the arithmetic.
// Tensors are (B, C, H, W). In `flow` and `coords`, channel 0 is x and channel 1 is y, in pixels.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

#include "encoding_ops/export.h"

namespace encoding_ops {

// Each is (height, width).
struct CorrelationOptions {
  std::array<int64_t, 2> kernel_size{1, 1};
  std::array<int64_t, 2> patch_size{1, 1};
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> padding{0, 0};
  std::array<int64_t, 2> dilation{1, 1};
  std::array<int64_t, 2> dilation_patch{1, 1};
};

// Sums of products of input1 with each displacement of input2: (B, patch_h, patch_w, Ho, Wo).
ENCODING_OPS_API at::Tensor correlation(const at::Tensor& input1, const at::Tensor& input2,
                                        const CorrelationOptions& options = {});

struct FlowNetCorrelationOptions {
  int64_t pad_size = 0;
  int64_t kernel_size = 1;
  int64_t max_displacement = 0;
  int64_t stride1 = 1;  // between outputs
  int64_t stride2 = 1;  // between displacements
};

// FlowNet's form, which takes means: (B, displacements, Ho, Wo), with the vertical one slow.
ENCODING_OPS_API at::Tensor flownet_correlation(const at::Tensor& input1, const at::Tensor& input2,
                                                const FlowNetCorrelationOptions& options);

// RAFT's lookup: each pixel of fmap1 times fmap2 around the position that coords gives it. The
// result is (B, (2 * radius + 1)^2, H, W), with the horizontal offset slow.
ENCODING_OPS_API at::Tensor local_correlation(const at::Tensor& fmap1, const at::Tensor& fmap2,
                                              const at::Tensor& coords, int64_t radius);

// The input at each pixel plus its flow, with the border replicated.
ENCODING_OPS_API at::Tensor resample2d(const at::Tensor& input, const at::Tensor& flow,
                                       int64_t kernel_size = 1, bool bilinear = true);

// The norm over channels: (B, 1, H, W).
ENCODING_OPS_API at::Tensor channelnorm(const at::Tensor& input, int64_t norm_deg = 2);

}  // namespace encoding_ops
