// Soft-NMS, as mmcv defines it. Each step keeps the best box that is left, lowers the others'
// scores by their IoU with it, and drops those that are then below `min_score`.
//
// Every step depends on the last, so there is only a CPU kernel. mmcv has no other either.
#pragma once

#include "kernels/core/context.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::detection {

// A score's factor at an IoU of u. The first two apply from the threshold on. The order is mmcv's.
enum class Decay : uint8_t {
  kToZero,
  kLinear,   // 1 - u
  kGaussian  // exp(-u² / sigma)
};

template <typename Real>
struct SoftNms {
  View<const Real, 2> boxes;
  View<const Real, 1> scores;
  Decay decay;
  Real iou_threshold;
  Real sigma;
  Real min_score;
  Real offset;
};

// Writes the index and the lowered score of each box that is kept, best first, and leaves the rest
// of both arrays alone. Equal scores go by index.
template <typename Real>
void suppress_softly(const CpuContext& context, const SoftNms<Real>& problem, int64_t* kept,
                     Real* lowered);

}  // namespace encoding_ops::kernels::detection
