// The boxes that an image has kept so far, in global memory. Its blocks append to the list in the
// order of their chunks, and publish their progress in one word on which later blocks spin.
//
// With many boxes, entries are also chained into the buckets of a SpatialHash. An insertion is one
// atomicExch on the bucket's head, and a block may search the chains while another inserts.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/detection/spatial_hash.h"

namespace encoding_ops::kernels::detection {

struct Progress {
  int chunks;  // the number of decided chunks
  int kept;    // the number of boxes that they kept
};

template <typename Real>
class KeptList {
  using Word = unsigned long long;

 public:
  // Allocates the lists of all images. Up to kMinHashedBoxes there is no hash: a large GPU then
  // runs all blocks of an image at once, and their scans are hidden by the wait for earlier chunks.
  KeptList(const CudaContext& context, const NmsInputs<Real>& inputs)
      : capacity_(inputs.count()),
        buckets_(capacity_ > kMinHashedBoxes ? std::bit_ceil(static_cast<uint64_t>(capacity_)) : 0),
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

  // Numbers the blocks in the order in which they start. A block waits only for lower tickets,
  // which are then running or finished. Blocks may start in any order of blockIdx, so waiting for a
  // lower blockIdx could deadlock.
  __device__ unsigned next_ticket() const { return atomicAdd(tickets_, 1); }

  [[nodiscard]] __device__ KeptList of_image(int64_t image) const {
    KeptList list = *this;
    list.state_ += image;
    list.entries_ += image * capacity_;
    if (is_hashed()) list.heads_ += image * (buckets_ + capacity_);
    return list;
  }

  // For a shorter list, a linear scan is faster than the hash.
  [[nodiscard]] __device__ bool prefers_hash(int kept) const {
    return is_hashed() && kept >= kMinHashedBoxes / 2;
  }
  [[nodiscard]] __device__ Candidate<Real> operator[](int entry) const { return entries_[entry]; }

  // Spins until `chunks` chunks are decided. One thread calls this, and a __syncthreads() must
  // follow before the block reads the entries.
  [[nodiscard]] __device__ Progress wait_for(int chunks) const {
    Word word;
    do {
      word = as_volatile(state_->progress);
    } while (static_cast<int>(word >> 32) < chunks);
    __threadfence();
    return {static_cast<int>(word >> 32), static_cast<int>(word)};
  }

  // One thread calls this, after a __syncthreads() that follows the block's insertions.
  __device__ void publish(Progress progress) const {
    __threadfence();
    as_volatile(state_->progress) = static_cast<Word>(progress.chunks) << 32 | progress.kept;
  }

  __device__ void insert(int entry, const Candidate<Real>& candidate) const {
    entries_[entry] = candidate;
    if (!is_hashed() || !candidate.has_area()) return;
    const Word level = hash_.level_bit_of(candidate);
    if ((state_->levels & level) == 0) atomicOr(&state_->levels, level);
    as_volatile(link_of(entry)) = atomicExch(&heads_[hash_.bucket_of(candidate)], entry + 1) + 1;
  }

  // Searches the entries from `begin` to `end`, which must be published.
  [[nodiscard]] __device__ SearchResult search(const Candidate<Real>& candidate, NmsRule<Real> rule,
                                               int begin, int end, int budget) const {
    const auto search_bucket = [&](uint32_t bucket, int& remaining) {
      int entry = static_cast<int>(as_volatile(heads_[bucket])) - 1;
      while (entry >= 0 && --remaining >= 0) {
        if (entry >= begin && entry < end && rule.is_suppressed_by(candidate, entries_[entry])) {
          return true;
        }
        // Another block may have made this entry the head and not yet written its link.
        unsigned link;
        do {
          link = as_volatile(link_of(entry));
        } while (link == 0);
        entry = static_cast<int>(link - 2);
      }
      return false;
    };
    return hash_.search(candidate, as_volatile(state_->levels), budget, search_bucket);
  }

 private:
  static constexpr int kMinHashedBoxes = 1 << 17;

  struct State {
    Word progress;
    Word levels;
  };

  template <typename Value>
  __device__ static volatile Value& as_volatile(Value& value) {
    return value;
  }

  [[nodiscard]] __device__ bool is_hashed() const { return buckets_ > 0; }

  // A head holds its entry + 1, or 0 for an empty bucket. A link holds the previous head + 1, so
  // that 0 means "not written yet" and zeroed memory is a valid start.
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
