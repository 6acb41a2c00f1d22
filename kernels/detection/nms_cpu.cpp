#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/detection/cpu/box_columns.h"
#include "kernels/detection/spatial_hash.h"

namespace encoding_ops::kernels::detection {
namespace {

template <typename Score>
void rank(const View<const Score, 2>& scores, int image, int64_t* order) {
  const int64_t count = scores.sizes[1];
  // The index goes in the low half, and breaks ties.
  using Item = std::conditional_t<sizeof(Score) == 8, __uint128_t, uint64_t>;
  std::vector<Item> items(count);
  for (int64_t i = 0; i < count; ++i) {
    items[i] = Item{rank_key(scores(image, i))} << 32 | static_cast<Item>(i);
  }
  std::ranges::sort(items);
  for (int64_t i = 0; i < count; ++i) order[i] = static_cast<uint32_t>(items[i]);
}

template <typename Real>
class KeptBoxes {
 public:
  KeptBoxes(NmsRule<Real> rule, uint64_t capacity)
      : rule_(rule),
        buckets_(std::bit_ceil(capacity)),
        hash_(rule, static_cast<int64_t>(buckets_)) {}

  template <typename Vec>
  [[nodiscard]] bool conflict_with(const Candidate<Real>& candidate) const {
    const Verdict verdict = heads_.empty() ? Verdict::kOverBudget : search(candidate);
    return verdict == Verdict::kOverBudget ? scan<Vec>(candidate) : verdict == Verdict::kConflict;
  }

  void add(const Candidate<Real>& candidate) {
    all_.push_back(candidate);
    columns_.push_back(candidate.box);
    if (all_.size() <= kScanned) return;
    heads_.resize(buckets_, kEnd);
    while (next_.size() < all_.size()) {
      const Candidate<Real>& entry = all_[next_.size()];
      occupied_ |= hash_.level_bit_of(entry);
      next_.push_back(
          std::exchange(heads_[hash_.bucket_of(entry)], static_cast<int>(next_.size())));
    }
  }

 private:
  static constexpr size_t kScanned = 1024;  // up to here a scan is as quick as a search
  static constexpr int kScannedPerStep = 16;
  static constexpr int kEnd = -1;

  template <typename Vec>
  [[nodiscard]] bool scan(const Candidate<Real>& candidate) const {
    const Box<Vec> box{candidate.box.x1, candidate.box.y1, candidate.box.x2, candidate.box.y2};
    const Vec offset = rule_.offset;
    const Vec threshold = rule_.iou_threshold;
    for (int64_t first = 0; first < columns_.size(); first += Vec::kLanes) {
      const Vec iou = box.iou(columns_.template load<Vec>(first), offset);
      if (!any_greater(iou, threshold)) continue;
      Real lanes[Vec::kLanes];
      iou.store(lanes);
      for (int i = 0; i < Vec::kLanes; ++i) {
        if (lanes[i] > rule_.iou_threshold && all_[first + i].label == candidate.label) return true;
      }
    }
    return false;
  }

  // It gives up once it has cost as much as a scan.
  [[nodiscard]] Verdict search(const Candidate<Real>& candidate) const {
    const auto walk = [&](uint32_t bucket, int& budget) {
      for (int entry = heads_[bucket]; entry != kEnd && --budget >= 0; entry = next_[entry]) {
        if (rule_.conflict(candidate, all_[entry])) return true;
      }
      return false;
    };
    int budget = static_cast<int>(all_.size()) / kScannedPerStep;
    // Most boxes lose, and to one much like themselves.
    if (walk(hash_.bucket_of(candidate), budget)) return Verdict::kConflict;
    return hash_.search(candidate, occupied_, budget, walk);
  }

  NmsRule<Real> rule_;
  std::vector<Candidate<Real>> all_;
  cpu::BoxColumns<Real> columns_;

  uint64_t buckets_;
  SpatialHash<Real> hash_;
  SpatialHash<Real>::Levels occupied_ = 0;
  std::vector<int> heads_;
  std::vector<int> next_;
};

template <typename Vec, typename Real>
void suppress_image(const NmsInputs<Real>& inputs, int image, const NmsOutputs& outputs) {
  const int64_t first = int64_t{image} * inputs.count();
  KeptBoxes<Real> kept_boxes(inputs.rule, inputs.count());
  const auto try_to_keep = [&](const Candidate<Real>& candidate) {
    if (!candidate.is_somewhere()) return true;
    if (kept_boxes.template conflict_with<Vec>(candidate)) return false;
    kept_boxes.add(candidate);
    return true;
  };

  int64_t kept_count = 0;
  for (int64_t place = first; place < first + inputs.count(); ++place) {
    const int64_t index = outputs.order[place];
    const bool kept =
        inputs.may_be_kept(image, index) && try_to_keep(inputs.candidate(image, index));
    if (outputs.mask != nullptr) outputs.mask[place] = kept;
    if (outputs.kept != nullptr && kept) outputs.kept[kept_count++] = index;
  }
  if (outputs.kept_count != nullptr) *outputs.kept_count = kept_count;
}

}  // namespace

template <typename Real>
void suppress(const CpuContext& context, const NmsInputs<Real>& inputs, const NmsOutputs& outputs) {
  constexpr int kBoxesPerThread = 512;
  const int64_t grain = ceil_div(kBoxesPerThread, inputs.count());
  context.parallel_for(inputs.images(), grain, [&](int64_t begin, int64_t end) {
    for (auto image = static_cast<int>(begin); image < end; ++image) {
      int64_t* const order = outputs.order + int64_t{image} * inputs.count();
      if (inputs.scores.narrow) {
        rank(inputs.scores.narrow, image, order);
      } else {
        rank(inputs.scores.wide, image, order);
      }
      for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
        suppress_image<Vec>(inputs, image, outputs);
      });
    }
  });
}

template void suppress(const CpuContext&, const NmsInputs<float>&, const NmsOutputs&);
template void suppress(const CpuContext&, const NmsInputs<double>&, const NmsOutputs&);

}  // namespace encoding_ops::kernels::detection
