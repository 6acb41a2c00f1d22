// Greedy non-maximum suppression. Candidates are ranked by descending score, and one is kept unless
// a kept box of the same label and an earlier rank has an IoU with it above the threshold.
//
// Both devices compare each candidate with the boxes kept so far, and build no N x N IoU bitmask.
// So memory is linear in N, and the time grows with the number of kept boxes.
#pragma once

#include <cstring>

#include "kernels/core/context.h"
#include "kernels/detection/either_width.h"
#include "kernels/detection/geometry/box.h"

namespace encoding_ops::kernels::detection {

// Ascending keys are descending scores, with NaN first. No key has all bits set.
template <typename Score>
ENCODING_HOST_DEVICE auto sort_key(Score score) {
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

  // A box that intersects no other.
  ENCODING_HOST_DEVICE static Candidate empty_box() {
    return {{INFINITY, INFINITY, -INFINITY, -INFINITY}, 0};
  }
  [[nodiscard]] ENCODING_HOST_DEVICE bool has_area() const { return box.x1 < INFINITY; }
};

template <typename Real>
struct NmsRule {
  Real iou_threshold;
  Real offset;

  [[nodiscard]] ENCODING_HOST_DEVICE bool is_suppressed_by(const Candidate<Real>& candidate,
                                                           const Candidate<Real>& kept) const {
    return candidate.label == kept.label && candidate.box.iou(kept.box, offset) > iou_threshold;
  }
};

// There is at least one box, and there are fewer than 2^31 in all.
template <typename Real>
struct NmsInputs {
  View<const Real, 3> boxes;
  EitherWidth<float, double, 2> scores;
  Integers<2> labels;
  NmsRule<Real> rule;
  bool xywh = false;
  bool has_score_threshold = false;
  double score_threshold = 0;  // already rounded to the scores' type

  [[nodiscard]] ENCODING_HOST_DEVICE int images() const { return static_cast<int>(boxes.sizes[0]); }
  [[nodiscard]] ENCODING_HOST_DEVICE int count() const { return static_cast<int>(boxes.sizes[1]); }

  [[nodiscard]] ENCODING_HOST_DEVICE bool passes_score_threshold(int image, int64_t index) const {
    return !has_score_threshold || scores(image, index) > score_threshold;
  }

  // A box without a positive, finite area has no positive IoU, so it is replaced by empty_box().
  [[nodiscard]] ENCODING_HOST_DEVICE Candidate<Real> candidate(int image, int64_t index) const {
    Box<Real> box{boxes(image, index, 0), boxes(image, index, 1), boxes(image, index, 2),
                  boxes(image, index, 3)};
    if (xywh) box = {box.x1, box.y1, box.x1 + box.x2, box.y1 + box.y2};
    const Real area = box.area(rule.offset);
    const bool is_valid = box.width(rule.offset) > 0 && area > 0 && area < INFINITY;
    return is_valid ? Candidate<Real>{box, labels(image, index)} : Candidate<Real>::empty_box();
  }
};

// Each is contiguous (B, N). Only `order` must be present.
struct NmsOutputs {
  int64_t* order = nullptr;  // the index of the box at each rank
  bool* mask = nullptr;      // whether the box at each rank is kept
  // For a single image: the kept indices in order, and their number.
  int64_t* kept = nullptr;
  int64_t* kept_count = nullptr;
};

template <typename Real>
void suppress(const CpuContext& context, const NmsInputs<Real>& inputs, const NmsOutputs& outputs);
template <typename Real>
void suppress(const CudaContext& context, const NmsInputs<Real>& inputs, const NmsOutputs& outputs);

}  // namespace encoding_ops::kernels::detection
