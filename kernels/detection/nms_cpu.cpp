// NMS on the CPU. nms.h has the definition.
//
// A task is one image: it sorts the boxes, and tests each in turn against those kept so far. While
// few are kept, the test is a linear scan with one kept box in each SIMD lane, which stops at the
// first that suppresses. Beyond that, a spatial hash narrows it to the boxes nearby.
#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/detection/cpu/soa_boxes.h"
#include "kernels/detection/spatial_hash.h"

namespace encoding_ops::kernels::detection {
namespace {

template <typename Score>
void sort_by_score(const View<const Score, 2>& scores, int image, int64_t* order) {
  const int64_t count = scores.sizes[1];
  // The index fills the low 32 bits, so it breaks ties.
  using Item = std::conditional_t<sizeof(Score) == 8, __uint128_t, uint64_t>;
  std::vector<Item> items(count);
  for (int64_t i = 0; i < count; ++i) {
    items[i] = Item{sort_key(scores(image, i))} << 32 | static_cast<Item>(i);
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
  [[nodiscard]] bool suppresses(const Candidate<Real>& candidate) const {
    const SearchResult result = heads_.empty() ? SearchResult::kOverBudget : search(candidate);
    return result == SearchResult::kOverBudget ? scan<Vec>(candidate)
                                               : result == SearchResult::kSuppressed;
  }

  void add(const Candidate<Real>& candidate) {
    entries_.push_back(candidate);
    boxes_.push_back(candidate.box);
    if (entries_.size() <= kMaxUnhashedBoxes) return;
    heads_.resize(buckets_, kEnd);
    while (next_.size() < entries_.size()) {
      const Candidate<Real>& entry = entries_[next_.size()];
      occupied_ |= hash_.level_bit_of(entry);
      next_.push_back(
          std::exchange(heads_[hash_.bucket_of(entry)], static_cast<int>(next_.size())));
    }
  }

 private:
  static constexpr size_t kMaxUnhashedBoxes = 1024;  // up to here a scan is as fast as the hash
  static constexpr int kBoxesPerHashStep = 16;
  static constexpr int kEnd = -1;

  template <typename Vec>
  [[nodiscard]] bool scan(const Candidate<Real>& candidate) const {
    const Box<Vec> box{candidate.box.x1, candidate.box.y1, candidate.box.x2, candidate.box.y2};
    const Vec offset = rule_.offset;
    const Vec threshold = rule_.iou_threshold;
    for (int64_t first = 0; first < boxes_.size(); first += Vec::kLanes) {
      const Vec iou = box.iou(boxes_.template load<Vec>(first), offset);
      if (!any_greater(iou, threshold)) continue;
      Real lanes[Vec::kLanes];
      iou.store(lanes);
      for (int i = 0; i < Vec::kLanes; ++i) {
        if (lanes[i] > rule_.iou_threshold && entries_[first + i].label == candidate.label) {
          return true;
        }
      }
    }
    return false;
  }

  // Searches the hash, and gives up once that has cost as much as a scan.
  [[nodiscard]] SearchResult search(const Candidate<Real>& candidate) const {
    const auto search_bucket = [&](uint32_t bucket, int& budget) {
      for (int entry = heads_[bucket]; entry != kEnd && --budget >= 0; entry = next_[entry]) {
        if (rule_.is_suppressed_by(candidate, entries_[entry])) return true;
      }
      return false;
    };
    int budget = static_cast<int>(entries_.size()) / kBoxesPerHashStep;
    // Most candidates are suppressed, and by a box much like them, so try their own bucket first.
    if (search_bucket(hash_.bucket_of(candidate), budget)) return SearchResult::kSuppressed;
    return hash_.search(candidate, occupied_, budget, search_bucket);
  }

  NmsRule<Real> rule_;
  std::vector<Candidate<Real>> entries_;
  cpu::SoaBoxes<Real> boxes_;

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
    if (!candidate.has_area()) return true;
    if (kept_boxes.template suppresses<Vec>(candidate)) return false;
    kept_boxes.add(candidate);
    return true;
  };

  int64_t kept_count = 0;
  for (int64_t position = first; position < first + inputs.count(); ++position) {
    const int64_t index = outputs.order[position];
    const bool kept =
        inputs.passes_score_threshold(image, index) && try_to_keep(inputs.candidate(image, index));
    if (outputs.mask != nullptr) outputs.mask[position] = kept;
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
        sort_by_score(inputs.scores.narrow, image, order);
      } else {
        sort_by_score(inputs.scores.wide, image, order);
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
