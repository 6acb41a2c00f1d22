// Non-maximum suppression. Both devices go through the boxes by rank and compare each with those
// kept so far, so memory is linear and the time follows the kept boxes.
#pragma once

#include <cstring>

#include "kernels/core/context.h"
#include "kernels/detection/either_width.h"
#include "kernels/detection/geometry/box.h"

namespace encoding_ops::kernels::detection {

// Ascending keys are descending scores, with NaN first. No key has all bits set.
template <typename Score>
ENCODING_HOST_DEVICE auto rank_key(Score score) {
  std::conditional_t<sizeof(Score) == 8, uint64_t, uint32_t> bits = 0;
  if (std::isnan(score)) return bits;
  if (score != 0) memcpy(&bits, &score, sizeof(bits));
  constexpr auto kMagnitude = ~decltype(bits){0} >> 1;
  return score < 0 ? bits : bits ^ kMagnitude;
}

template <typename Real>
struct Candidate {
  Box<Real> box;
  int64_t label;

  // It overlaps nothing.
  ENCODING_HOST_DEVICE static Candidate nowhere() {
    return {{INFINITY, INFINITY, -INFINITY, -INFINITY}, 0};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_somewhere() const { return box.x1 < INFINITY; }
};

template <typename Real>
struct NmsRule {
  Real iou_threshold;
  Real offset;

  [[nodiscard]] ENCODING_HOST_DEVICE bool conflict(const Candidate<Real>& a,
                                                   const Candidate<Real>& b) const {
    return a.label == b.label && a.box.iou(b.box, offset) > iou_threshold;
  }
};

// There is a box, and fewer than 2^31 in all.
template <typename Real>
struct NmsInputs {
  View<const Real, 3> boxes;
  EitherWidth<float, double, 2> scores;
  Integers<2> labels;
  NmsRule<Real> rule;
  bool xywh = false;
  bool has_score_threshold = false;
  double score_threshold = 0;  // a value of the scores' type

  [[nodiscard]] ENCODING_HOST_DEVICE int images() const { return static_cast<int>(boxes.sizes[0]); }
  [[nodiscard]] ENCODING_HOST_DEVICE int count() const { return static_cast<int>(boxes.sizes[1]); }

  [[nodiscard]] ENCODING_HOST_DEVICE bool may_be_kept(int image, int64_t index) const {
    return !has_score_threshold || scores(image, index) > score_threshold;
  }

  // Without a positive, finite area a box has no positive IoU, so it might as well be nowhere.
  [[nodiscard]] ENCODING_HOST_DEVICE Candidate<Real> candidate(int image, int64_t index) const {
    Box<Real> box{boxes(image, index, 0), boxes(image, index, 1), boxes(image, index, 2),
                  boxes(image, index, 3)};
    if (xywh) box = {box.x1, box.y1, box.x1 + box.x2, box.y1 + box.y2};
    const Real area = box.area(rule.offset);
    const bool counts = box.width(rule.offset) > 0 && area > 0 && area < INFINITY;
    return counts ? Candidate<Real>{box, labels(image, index)} : Candidate<Real>::nowhere();
  }
};

// Each is contiguous (B, N). Only `order` must be present.
struct NmsOutputs {
  int64_t* order = nullptr;
  bool* mask = nullptr;  // by rank
  // For a single image: the kept indices in order, and their number.
  int64_t* kept = nullptr;
  int64_t* kept_count = nullptr;
};

template <typename Real>
void suppress(const CpuContext& context, const NmsInputs<Real>& inputs, const NmsOutputs& outputs);
template <typename Real>
void suppress(const CudaContext& context, const NmsInputs<Real>& inputs, const NmsOutputs& outputs);

}  // namespace encoding_ops::kernels::detection
