#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/detection/cpu/box_columns.h"
#include "kernels/detection/matching.h"

namespace encoding_ops::kernels::detection {
namespace {

// Both passes at once, with an anchor in each lane.
template <typename Vec, typename Real>
void match_image(const MatchProblem<Real>& problem, const cpu::BoxColumns<Real>& anchors,
                 int64_t image) {
  using Indices = Simd<int32_t, Vec::kLanes>;
  const int64_t padded = round_up(anchors.size(), Vec::kLanes);
  std::vector<Real> best_ious(padded, problem.iou_threshold);
  std::vector<int32_t> matches(padded, kNoMatch);

  for (int index = problem.first_box_of(image); index < problem.first_box_of(image + 1); ++index) {
    const Box<Real> box = problem.box(index);
    if (!problem.is_finite(box)) continue;
    const Box<Vec> boxes{box.x1, box.y1, box.x2, box.y2};
    Vec claim_ious = Real{0};
    Indices claim_vectors = 0;
    for (int64_t first = 0; first < padded; first += Vec::kLanes) {
      const Vec iou = boxes.iou(anchors.template load<Vec>(first), Real{0});
      claim_vectors = if_greater(iou, claim_ious, Indices(static_cast<int>(first)), claim_vectors);
      claim_ious = max(iou, claim_ious);
      const Vec best = Vec::load(&best_ious[first]);
      if_greater(iou, best, Indices(index), Indices::load(&matches[first])).store(&matches[first]);
      max(iou, best).store(&best_ious[first]);
    }
    BestMatch<Real> claim{0, 0};
    for (int lane = 0; lane < Vec::kLanes; ++lane) {
      claim.offer({claim_ious.get(lane), claim_vectors.get(lane) + lane});
    }
    matches[claim.index] = index;
    best_ious[claim.index] = INFINITY;  // only another claim takes it away
  }
  for (int anchor = 0; anchor < problem.anchor_count(); ++anchor) {
    problem.write(image, anchor, matches[anchor]);
  }
}

}  // namespace

template <typename Real>
void match_anchors(const CpuContext& context, const MatchProblem<Real>& problem) {
  constexpr int kAnchorsPerThread = 4096;
  cpu::BoxColumns<Real> anchors;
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
