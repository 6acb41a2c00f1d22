// A step is one pass over the boxes that are left, with one in each SIMD lane. It lowers their
// scores and finds the next best. A box that goes gets a score of NaN, and is removed later.
#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/detection/cpu/soa_boxes.h"
#include "kernels/detection/nms.h"
#include "kernels/detection/soft_nms.h"

namespace encoding_ops::kernels::detection {
namespace {

template <typename Real>
class BoxesLeft {
 public:
  static constexpr int kNone = -1;

  explicit BoxesLeft(const SoftNms<Real>& problem) : problem_(problem) {
    for (int64_t index = 0; index < problem.scores.sizes[0]; ++index) {
      indices_.push_back(index);
      scores_.push_back(problem.scores(index));
    }
    lay_out();
  }

  // Before any has gone, so a score of NaN counts, and comes first.
  [[nodiscard]] int first_best() const {
    const std::span scores(scores_.data(), indices_.size());
    const auto best = std::ranges::min_element(scores, {}, &sort_key<Real>);
    return scores.empty() ? kNone : static_cast<int>(best - scores.begin());
  }

  [[nodiscard]] int64_t index(int place) const { return indices_[place]; }
  [[nodiscard]] Real score(int place) const { return scores_[place]; }

  // Takes this box out and lowers the others. Returns the best one's place, or kNone.
  template <typename Vec>
  int take(int place) {
    constexpr int kStepsPerRemoval = 64;
    const Box<Real> taken = box(indices_[place]);
    scores_[place] = NAN;
    if (++steps_ % kStepsPerRemoval == 0) remove_gone();
    const int best = lower<Vec>({taken.x1, taken.y1, taken.x2, taken.y2});
    if (best != kNone) return best;
    remove_gone();  // any that stay have a score of minus infinity
    return indices_.empty() ? kNone : 0;
  }

 private:
  [[nodiscard]] Box<Real> box(int64_t index) const {
    const View<const Real, 2>& boxes = problem_.boxes;
    return {boxes(index, 0), boxes(index, 1), boxes(index, 2), boxes(index, 3)};
  }

  void lay_out() {
    boxes_ = {};
    for (const int64_t index : indices_) boxes_.push_back(box(index));
    scores_.resize(round_up(boxes_.size(), cpu::SoaBoxes<Real>::kGroup), NAN);
  }

  void remove_gone() {
    size_t count = 0;
    for (size_t place = 0; place < indices_.size(); ++place) {
      indices_[count] = indices_[place];
      scores_[count] = scores_[place];
      count += std::isnan(scores_[place]) ? 0 : 1;
    }
    indices_.resize(count);
    scores_.resize(count);
    lay_out();
  }

  template <typename Vec>
  static Vec factor(const SoftNms<Real>& rule, const Box<Vec>& box, const Box<Vec>& taken) {
    const Vec zero = Real{0};
    const Vec one = Real{1};
    const bool meets = any_greater(box.intersection(taken, rule.offset), zero);
    // An empty box, whose IoU may be NaN, overlaps nothing.
    const Vec iou = meets ? max(box.iou(taken, rule.offset), zero) : zero;
    if (rule.decay == Decay::kGaussian) return meets ? exp(-iou * iou / rule.sigma) : one;
    return if_greater(Vec(rule.iou_threshold), iou, one,
                      rule.decay == Decay::kLinear ? one - iou : zero);
  }

  template <typename Vec>
  int lower(const Box<Vec>& taken) {
    const SoftNms<Real> rule = problem_;  // a copy, which no store can change
    Vec highest = -Real{INFINITY};
    IntsOf<Vec> places = kNone;
    for (int64_t first = 0; first < boxes_.size(); first += Vec::kLanes) {
      const Vec lowered =
          Vec::load(&scores_[first]) * factor(rule, boxes_.template load<Vec>(first), taken);
      const Vec score = if_greater(Vec(rule.min_score), lowered, Vec(Real{NAN}), lowered);
      score.store(&scores_[first]);
      places = if_greater(score, highest, IntsOf<Vec>(static_cast<int>(first)), places);
      highest = max(score, highest);
    }
    int best = kNone;
    for (int lane = 0; lane < Vec::kLanes; ++lane) {
      if (places.get(lane) == kNone) continue;
      const int own = places.get(lane) + lane;
      if (best == kNone || std::pair(-scores_[own], own) < std::pair(-scores_[best], best))
        best = own;
    }
    return best;
  }

  const SoftNms<Real>& problem_;
  std::vector<int64_t> indices_;  // ascending
  std::vector<Real> scores_;
  cpu::SoaBoxes<Real> boxes_;
  int steps_ = 0;
};

}  // namespace

template <typename Real>
void suppress_softly(const CpuContext& context, const SoftNms<Real>& problem, int64_t* kept,
                     Real* lowered) {
  BoxesLeft<Real> left(problem);
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    for (int best = left.first_best(); best != BoxesLeft<Real>::kNone;
         best = left.template take<Vec>(best)) {
      *kept++ = left.index(best);
      *lowered++ = left.score(best);
    }
  });
}

template void suppress_softly(const CpuContext&, const SoftNms<float>&, int64_t*, float*);
template void suppress_softly(const CpuContext&, const SoftNms<double>&, int64_t*, double*);

}  // namespace encoding_ops::kernels::detection
