// `match_anchors`: SSD's assignment of ground-truth boxes to anchors.
//
//   1. Each box is forced onto its *best anchor*, the one with the highest IoU. If several boxes of
//      an image have the same best anchor, the last one gets it.
//   2. Any other anchor takes the image's box of highest IoU, if that exceeds the threshold.
//
// Among equal IoUs, the lowest index wins.
#pragma once

#include "kernels/core/context.h"
#include "kernels/core/integer.h"
#include "kernels/detection/either_width.h"
#include "kernels/detection/geometry/box.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kNoMatch = -1;

// There is at least one image and one anchor, and there are fewer than 2^31 boxes and anchors.
template <typename Real>
struct MatchProblem {
  View<const Real, 2> boxes;
  Integers<1> labels;
  Integers<1> offsets;
  View<const Real, 2> anchors;
  Real iou_threshold;
  View<Real, 3> target_boxes;
  View<int64_t, 2> target_labels;

  [[nodiscard]] ENCODING_HOST_DEVICE int box_count() const {
    return static_cast<int>(boxes.sizes[0]);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int anchor_count() const {
    return static_cast<int>(anchors.sizes[0]);
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int first_box_of(int64_t image) const {
    return static_cast<int>(clamp(offsets(image), 0, boxes.sizes[0]));
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Box<Real> box(int index) const { return row(boxes, index); }
  [[nodiscard]] ENCODING_HOST_DEVICE Box<Real> anchor(int index) const {
    return row(anchors, index);
  }

  // A box that is not finite has no best anchor. No anchor takes it either, as its IoU is 0 or NaN.
  ENCODING_HOST_DEVICE static bool is_finite(const Box<Real>& box) {
    return std::isfinite(box.x1) && std::isfinite(box.y1) && std::isfinite(box.x2) &&
           std::isfinite(box.y2);
  }

  // Writes the target of anchor `index` as (centre x, centre y, width, height), and its label.
  ENCODING_HOST_DEVICE void write(int64_t image, int index, int match) const {
    const Box<Real> target = match == kNoMatch ? anchor(index) : box(match);
    target_boxes(image, index, 0) = (target.x1 + target.x2) / 2;
    target_boxes(image, index, 1) = (target.y1 + target.y2) / 2;
    target_boxes(image, index, 2) = target.x2 - target.x1;
    target_boxes(image, index, 3) = target.y2 - target.y1;
    target_labels(image, index) = match == kNoMatch ? 0 : labels(match);
  }

 private:
  ENCODING_HOST_DEVICE static Box<Real> row(const View<const Real, 2>& rows, int index) {
    return {rows(index, 0), rows(index, 1), rows(index, 2), rows(index, 3)};
  }
};

// A running argmax of IoUs. The lowest index wins a tie.
template <typename Real>
struct BestMatch {
  Real iou;
  int index;

  ENCODING_HOST_DEVICE void update(const BestMatch& other) {
    if (other.iou > iou || (other.iou == iou && other.index < index)) *this = other;
  }
};

template <typename Real>
void match_anchors(const CpuContext& context, const MatchProblem<Real>& problem);
template <typename Real>
void match_anchors(const CudaContext& context, const MatchProblem<Real>& problem);

}  // namespace encoding_ops::kernels::detection
