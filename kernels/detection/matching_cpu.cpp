// match_anchors on the CPU. matching.h has the definition.
//
// A task is one image, and a SIMD lane is one anchor. For each box, one sweep over the anchors
// updates every anchor's best box and finds the box's best anchor. So each IoU is computed once,
// and the boxes x anchors matrix is never stored.
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/detection/cpu/soa_boxes.h"
#include "kernels/detection/matching.h"

namespace encoding_ops::kernels::detection {
namespace {

template <typename Vec, typename Real>
void match_image(const MatchProblem<Real>& problem, const cpu::SoaBoxes<Real>& anchors,
                 int64_t image) {
  using Indices = Simd<int32_t, Vec::kLanes>;
  const int64_t padded = round_up(anchors.size(), Vec::kLanes);
  std::vector<Real> best_ious(padded, problem.iou_threshold);
  std::vector<int32_t> matches(padded, kNoMatch);

  for (int index = problem.first_box_of(image); index < problem.first_box_of(image + 1); ++index) {
    const Box<Real> box = problem.box(index);
    if (!problem.is_finite(box)) continue;
    const Box<Vec> boxes{box.x1, box.y1, box.x2, box.y2};
    // Each lane's highest IoU, and the first anchor of the vector in which it was found.
    Vec lane_ious = Real{0};
    Indices lane_firsts = 0;
    for (int64_t first = 0; first < padded; first += Vec::kLanes) {
      const Vec iou = boxes.iou(anchors.template load<Vec>(first), Real{0});
      lane_firsts = if_greater(iou, lane_ious, Indices(static_cast<int>(first)), lane_firsts);
      lane_ious = max(iou, lane_ious);
      const Vec best = Vec::load(&best_ious[first]);
      if_greater(iou, best, Indices(index), Indices::load(&matches[first])).store(&matches[first]);
      max(iou, best).store(&best_ious[first]);
    }
    BestMatch<Real> best_anchor{0, 0};
    for (int lane = 0; lane < Vec::kLanes; ++lane) {
      best_anchor.update({lane_ious.get(lane), lane_firsts.get(lane) + lane});
    }
    matches[best_anchor.index] = index;
    best_ious[best_anchor.index] = INFINITY;  // only a later forced match can replace this one
  }
  for (int anchor = 0; anchor < problem.anchor_count(); ++anchor) {
    problem.write(image, anchor, matches[anchor]);
  }
}

}  // namespace

template <typename Real>
void match_anchors(const CpuContext& context, const MatchProblem<Real>& problem) {
  constexpr int kAnchorsPerThread = 4096;
  cpu::SoaBoxes<Real> anchors;
  for (int index = 0; index < problem.anchor_count(); ++index) {
    anchors.push_back(problem.anchor(index));
  }
  const int64_t grain = ceil_div(kAnchorsPerThread, anchors.size());
  context.parallel_for(problem.target_labels.sizes[0], grain, [&](int64_t begin, int64_t end) {
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      for (int64_t image = begin; image < end; ++image) match_image<Vec>(problem, anchors, image);
    });
  });
}

template void match_anchors(const CpuContext&, const MatchProblem<float>&);
template void match_anchors(const CpuContext&, const MatchProblem<double>&);

}  // namespace encoding_ops::kernels::detection
