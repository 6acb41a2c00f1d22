// The boxes that an image has kept so far, which its blocks extend in turn.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/detection/spatial_hash.h"

namespace encoding_ops::kernels::detection {

struct Progress {
  int chunks;  // that are decided
  int kept;    // in those
};

template <typename Real>
class KeptList {
  using Word = unsigned long long;

 public:
  // Lists for all images. With fewer boxes, all blocks of an image run at once, and comparing with
  // every kept box fits into their wait.
  KeptList(const CudaContext& context, const NmsInputs<Real>& inputs)
      : capacity_(inputs.count()),
        buckets_(capacity_ > kLeastHashed ? std::bit_ceil(static_cast<uint64_t>(capacity_)) : 0),
        hash_(inputs.rule, buckets_) {
    const int64_t images = inputs.images();
    const int64_t state_words = 1 + images * sizeof(State) / sizeof(Word);
    const int64_t links = buckets_ > 0 ? images * (buckets_ + capacity_) : 0;
    const int64_t words = state_words + ceil_div(links, 2);
    Word* const memory = zeroed(context, context.scratch<Word>(words), words);
    tickets_ = reinterpret_cast<unsigned*>(memory);
    state_ = reinterpret_cast<State*>(memory + 1);
    heads_ = reinterpret_cast<unsigned*>(memory + state_words);
    entries_ = context.scratch<Candidate<Real>>(images * capacity_);
  }

  // Blocks take their work in the order in which they start, so none waits for one that has not.
  __device__ unsigned take_ticket() const { return atomicAdd(tickets_, 1); }

  [[nodiscard]] __device__ KeptList of_image(int64_t image) const {
    KeptList list = *this;
    list.state_ += image;
    list.entries_ += image * capacity_;
    if (is_hashed()) list.heads_ += image * (buckets_ + capacity_);
    return list;
  }

  // A shorter list is scanned sooner than it is searched.
  [[nodiscard]] __device__ bool is_worth_searching(int kept) const {
    return is_hashed() && kept >= kLeastHashed / 2;
  }
  [[nodiscard]] __device__ Candidate<Real> operator[](int entry) const { return entries_[entry]; }

  // For one thread, with a barrier after it.
  [[nodiscard]] __device__ Progress wait_for(int chunks) const {
    Word word;
    do {
      word = latest(state_->progress);
    } while (static_cast<int>(word >> 32) < chunks);
    __threadfence();
    return {static_cast<int>(word >> 32), static_cast<int>(word)};
  }

  // For one thread, with a barrier before it.
  __device__ void publish(Progress progress) const {
    __threadfence();
    latest(state_->progress) = static_cast<Word>(progress.chunks) << 32 | progress.kept;
  }

  __device__ void put(int entry, const Candidate<Real>& candidate) const {
    entries_[entry] = candidate;
    if (!is_hashed() || !candidate.is_somewhere()) return;
    const Word level = hash_.level_bit_of(candidate);
    if ((state_->levels & level) == 0) atomicOr(&state_->levels, level);
    latest(link_of(entry)) = atomicExch(&heads_[hash_.bucket_of(candidate)], entry + 1) + 1;
  }

  // Among the entries from `begin` to `end`, which are published.
  [[nodiscard]] __device__ Verdict search(const Candidate<Real>& candidate, NmsRule<Real> rule,
                                          int begin, int end, int budget) const {
    const auto walk = [&](uint32_t bucket, int& left) {
      int entry = static_cast<int>(latest(heads_[bucket])) - 1;
      while (entry >= 0 && --left >= 0) {
        if (entry >= begin && entry < end && rule.conflict(candidate, entries_[entry])) return true;
        // A later block may have put this entry at the head, and be about to link it.
        unsigned link;
        do {
          link = latest(link_of(entry));
        } while (link == 0);
        entry = static_cast<int>(link - 2);
      }
      return false;
    };
    return hash_.search(candidate, latest(state_->levels), budget, walk);
  }

 private:
  static constexpr int kLeastHashed = 1 << 17;

  struct State {
    Word progress;
    Word levels;
  };

  template <typename Value>
  __device__ static volatile Value& latest(Value& value) {
    return value;
  }

  [[nodiscard]] __device__ bool is_hashed() const { return buckets_ > 0; }

  // A head is its entry plus 1, or 0 for none. A link is such a head plus 1, or 0 until it is set.
  [[nodiscard]] __device__ unsigned& link_of(int entry) const { return heads_[buckets_ + entry]; }

  int capacity_;
  int64_t buckets_;
  SpatialHash<Real> hash_;
  unsigned* tickets_;
  State* state_;
  unsigned* heads_;
  Candidate<Real>* entries_;
};

}  // namespace encoding_ops::kernels::detection
