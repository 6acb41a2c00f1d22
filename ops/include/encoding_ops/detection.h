// Region pooling, non-maximum suppression and anchor matching. docs/detection.md defines the
// arithmetic. Maps are (B, C, H, W), and pooled results (R, C, pooled_height, pooled_width).
// `rois` is (R, 5), with rows (image, x1, y1, x2, y2). Image -1 pads: it gives zeros.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>

#include "encoding_ops/export.h"

namespace encoding_ops {

// The mean of bilinear samples in each bin. A sampling_ratio of 0 or less follows the bin's size.
ENCODING_OPS_API at::Tensor roi_align(const at::Tensor& input, const at::Tensor& rois,
                                      double spatial_scale, int64_t pooled_height,
                                      int64_t pooled_width, int64_t sampling_ratio = -1,
                                      bool aligned = false);

// roi_align on the level of a feature pyramid that suits each roi's size. The finest comes first.
ENCODING_OPS_API at::Tensor multiscale_roi_align(at::TensorList features, const at::Tensor& rois,
                                                 at::ArrayRef<double> spatial_scales,
                                                 int64_t pooled_height, int64_t pooled_width,
                                                 int64_t sampling_ratio = -1, bool aligned = false,
                                                 double canonical_scale = 224.0,
                                                 int64_t canonical_level = 4);

// One bilinear sample for each output, on a lattice that includes the roi's corners.
ENCODING_OPS_API at::Tensor roi_sample(const at::Tensor& input, const at::Tensor& rois,
                                       double spatial_scale, int64_t pooled_height,
                                       int64_t pooled_width);

// Each bin's maximum, and its int32 index in the plane.
ENCODING_OPS_API std::tuple<at::Tensor, at::Tensor> roi_pool(const at::Tensor& input,
                                                             const at::Tensor& rois,
                                                             double spatial_scale,
                                                             int64_t pooled_height,
                                                             int64_t pooled_width);

// Bilinear samples at `grid`, which is (R, Ho, Wo, 2) with y before x, each from -1 to 1. Every
// image takes R / B consecutive grids.
ENCODING_OPS_API at::Tensor roi_crop(const at::Tensor& input, const at::Tensor& grid);

// The indices of the kept boxes, best first. It waits for the GPU, to learn how many there are.
ENCODING_OPS_API at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores,
                                double iou_threshold, const std::optional<at::Tensor>& labels = {},
                                double offset = 0.0);

// nms for (B, N, 4) boxes, without waiting: (mask, order). Image b keeps order[b][mask[b]].
ENCODING_OPS_API std::tuple<at::Tensor, at::Tensor> nms_mask(
    const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
    const std::optional<at::Tensor>& labels = {}, double offset = 0.0, bool xywh = false,
    std::optional<double> score_threshold = {});

// SSD's targets: (B, M, 4) boxes as centre and size, and (B, M) labels with 0 for background.
// Image b has the ground truth from offsets[b] up to offsets[b + 1].
ENCODING_OPS_API std::tuple<at::Tensor, at::Tensor> match_anchors(const at::Tensor& boxes,
                                                                  const at::Tensor& labels,
                                                                  const at::Tensor& offsets,
                                                                  const at::Tensor& anchors,
                                                                  double iou_threshold = 0.5);

}  // namespace encoding_ops
