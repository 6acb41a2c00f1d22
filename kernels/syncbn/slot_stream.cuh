// One thread's view of a unit: its slots, streamed through a private ring in shared memory.
#pragma once

#include "kernels/core/async_copy.cuh"
#include "kernels/core/lanes.cuh"
#include "kernels/syncbn/schedule.h"

namespace encoding_ops::kernels::syncbn {

// One launch of a sweep.
struct Launch {
  Schedule schedule;
  int inputs = 0;        // that are present and needed
  bool aligned = false;  // 16-byte accesses are allowed
  bool sums = false;     // total this member's share
  int gathers = 0;       // merge the totals of this many members
  bool maps = false;
  bool records = false;
  int k_hint = 0, k_store = 0, k_prefetch = 0;
};

// Copies in flight per thread and input: 64 KB or more on each multiprocessor.
template <typename Pass>
inline constexpr int kLookahead = Pass::kSummedInputs > 1 ? 4 : 8;

// For the slots that a 16-byte access cannot serve. Kept out of the hot loops.
template <typename T>
__device__ __noinline__ void copy_lanes(uint4* shared, const T* global, int begin, int end) {
  T elements[Lanes<T>::kLanes] = {};
#pragma unroll
  for (int i = 0; i < Lanes<T>::kLanes; ++i) {
    if (i >= begin && i < end) elements[i] = global[i];
  }
  uint4 bits;
  memcpy(&bits, elements, sizeof(bits));
  *shared = bits;
}

// A thread's slots are numbered by *step*. Summing goes up; mapping comes back down, so it begins
// with what the ring holds and goes on with what is most likely still in L2.
template <typename Pass, typename Walk>
class SlotStream {
  using T = Pass::Element;
  using Pack = Lanes<T>;
  static constexpr int kAhead = kLookahead<Pass>;

 public:
  // Starts the first copies, which overlap whatever the caller does next.
  __device__ SlotStream(const Pass& pass, const Walk& walk, const Launch& launch, int64_t unit,
                        int member, uint4* rings)
      : pass_(pass), walk_(walk), launch_(launch), unit_(unit), ring_(rings + threadIdx.x) {
    const int64_t share = launch.schedule.share;
    const int64_t left = clamp(walk.slots() - member * share, 0, share) - threadIdx.x;
    first_slot_ = member * share + threadIdx.x;
    // blockDim.x is a power of two.
    steps_ = static_cast<int>((left + blockDim.x - 1) >> (31 - __clz(blockDim.x)));
    if (!launch.sums && !launch.maps) return;
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) {
      if (i < steps_) fetch(launch.sums ? i : steps_ - 1 - i, i, launch.sums);
      commit_copies();
    }
  }

  // Calls visit(slot, in) for each slot that is not empty.
  template <typename Visit>
  __device__ __forceinline__ void for_summing(Visit visit) const {
    int read = 0;
    int write = wrap(kAhead);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      consume<Pass::kSummedInputs>(step, read, visit);
      if (step + kAhead < steps_) fetch(step + kAhead, write, true);
      commit_copies();
      read = wrap(read + 1);
      write = wrap(write + 1);
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_mapping(Visit visit) const {
    const int ring = launch_.schedule.ring;
    // After summing, step s is at position s % ring; else the last step is at position 0.
    const int direction = launch_.sums ? ring - 1 : 1;
    const int first_held = launch_.sums ? steps_ - ring : steps_;
    int read = launch_.sums ? (steps_ + ring - 1) % ring : 0;
    int write = (read + kAhead * direction) % ring;
#pragma unroll 1
    for (int step = steps_ - 1; step >= 0; --step) {
      consume<Pass::kInputs>(step, read, visit);
      if (step >= kAhead && step - kAhead < first_held) fetch(step - kAhead, write, false);
      commit_copies();
      read = wrap(read + direction);
      write = wrap(write + direction);
    }
  }

  __device__ __forceinline__ void store(T* tensor, const Slot& slot, const Pack& values) const {
    const uint4 bits = values.pack();
    if (launch_.aligned && slot.end - slot.begin == Pack::kLanes) {
      if (launch_.k_store)
        __stcs(reinterpret_cast<uint4*>(tensor + slot.offset), bits);
      else
        *reinterpret_cast<uint4*>(tensor + slot.offset) = bits;
      return;
    }
    T elements[Pack::kLanes];
    memcpy(elements, &bits, sizeof(bits));
#pragma unroll
    for (int i = 0; i < Pack::kLanes; ++i) {
      if (i >= slot.begin && i < slot.end) tensor[slot.offset + i] = elements[i];
    }
  }

  // Asks for the start of a later unit, to keep memory busy while the team waits.
  __device__ void prefetch(int64_t unit) const {
#pragma unroll 1
    for (int step = 0; step < min(steps_, launch_.k_prefetch / launch_.inputs); ++step) {
      const Slot slot = locate(unit, step);
      if (slot.begin >= slot.end) continue;
#pragma unroll
      for (int k = 0; k < Pass::kSummedInputs; ++k) {
        if (k < launch_.inputs) prefetch_to_l2(pass_.inputs[k] + slot.offset + slot.begin);
      }
    }
  }

 private:
  __device__ Slot locate(int64_t unit, int step) const {
    return walk_.locate(unit, first_slot_ + int64_t{step} * blockDim.x);
  }

  __device__ int wrap(int position) const {
    return position >= launch_.schedule.ring ? position - launch_.schedule.ring : position;
  }

  __device__ uint4* cell(int position, int input) const {
    return ring_ + (position * launch_.inputs + input) * blockDim.x;
  }

  __device__ __forceinline__ void fetch(int step, int position, bool summing) const {
    const Slot slot = locate(unit_, step);
    if (slot.begin >= slot.end) return;
    const bool will_map = !summing || (launch_.maps && step >= steps_ - launch_.schedule.ring);
    const bool whole_vector =
        launch_.aligned && slot.offset + Pack::kLanes <= pass_.geometry.elements();
#pragma unroll
    for (int k = 0; k < Pass::kInputs; ++k) {
      if (k >= launch_.inputs || (k >= Pass::kSummedInputs && !will_map)) continue;
      if (whole_vector) {
        copy_async(cell(position, k), pass_.inputs[k] + slot.offset, will_map && launch_.k_hint);
      } else {
        copy_lanes(cell(position, k), pass_.inputs[k] + slot.offset, slot.begin, slot.end);
      }
    }
  }

  template <int kCount, typename Visit>
  __device__ __forceinline__ void consume(int step, int position, Visit visit) const {
    const Slot slot = locate(unit_, step);
    wait_for_copies<kAhead - 1>();
    if (slot.begin >= slot.end) return;
    Pack in[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      // An absent input is never used, so it may as well repeat the first.
      in[k] = Pack::unpack(*cell(position, k < launch_.inputs ? k : 0));
    }
    visit(slot, in);
  }

  const Pass& pass_;
  const Walk& walk_;
  const Launch& launch_;
  int64_t unit_;
  uint4* ring_;
  int64_t first_slot_;
  int steps_;
};

}  // namespace encoding_ops::kernels::syncbn
