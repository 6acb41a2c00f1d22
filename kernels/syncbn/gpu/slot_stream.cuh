// One thread's view of a unit: its slots, streamed through a private ring in shared memory.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/syncbn/gpu/schedule.h"

namespace encoding_ops::kernels::syncbn {

// The parts of a sweep that one launch does.
struct Duties {
  bool sums = false;  // total this member's share
  int gathers = 0;    // merge the totals of this many members
  bool maps = false;
  bool records = false;
};

// What a launch's threads would otherwise each work out again.
template <typename Walk>
struct Launch {
  Schedule schedule;
  Duties duties;
  int64_t slots;  // of a unit
  typename Walk::Cursor up;
  typename Walk::Cursor down;
  typename Walk::Offset
      last_vector;  // the greatest offset for a 16-byte access; negative if none is aligned
  uint32_t input_bytes;
  uint32_t step_bytes;  // a ring is (steps, inputs, threads)
  uint32_t ring_bytes;
  uint32_t cycle_bytes;  // of the ring's end, through which the steps after the pinned ones pass
  int pinned;            // steps
};

template <typename Pass>
using TotalOf = Pass::template Total<typename Pass::Real>;

// Copies in flight per thread and input: 64 KB or more on each multiprocessor.
template <typename Pass>
inline constexpr int kLookahead = Pass::kSummedInputs > 1 ? 4 : 8;

// For the slots that a 16-byte access cannot serve. Kept out of the hot loops.
template <typename T>
__device__ __noinline__ void copy_lanes(SharedAddress to, const T* global, LaneSet lanes) {
  T elements[ThreadVector<T>::kLanes] = {};
#pragma unroll
  for (int i = 0; i < ThreadVector<T>::kLanes; ++i) {
    if (lanes.contains(i)) elements[i] = global[i];
  }
  uint4 bits;
  memcpy(&bits, elements, sizeof(bits));
  store_shared(to, bits);
}

// A thread's slots are numbered by *step*. Summing goes up. The first steps stay pinned in the ring
// and the rest cycle through its end. Mapping comes back down, so it finds the latest steps in the
// ring, those before them in L2, and the earliest in the ring again.
template <typename Pass, typename Walk>
class SlotStream {
  using T = Pass::Element;
  using Pack = ThreadVector<T>;
  using Cursor = Walk::Cursor;
  static constexpr int kAhead = kLookahead<Pass>;

 public:
  // Starts the first copies, which overlap whatever the caller does next.
  __device__ __forceinline__ SlotStream(const Pass& pass, const Walk& walk,
                                        const Launch<Walk>& launch, int64_t unit, int member,
                                        SharedAddress rings)
      : pass_(pass), walk_(walk), launch_(launch), unit_(unit) {
    const int64_t share = launch.schedule.share;
    const int64_t left = clamp(launch.slots - member * share, 0, share) - threadIdx.x;
    first_slot_ = member * share + threadIdx.x;
    // blockDim.x is a power of two.
    steps_ = static_cast<int>((left + blockDim.x - 1) >> (31 - __clz(blockDim.x)));
    if (!launch.duties.sums && !launch.duties.maps) steps_ = 0;
    ring_end_ = rings + launch.ring_bytes;

    const bool up = launch.duties.sums;
    reading_ = fetching_ = {at(unit, up ? 0 : steps_ - 1), rings + threadIdx.x * kSlotBytes};
    if constexpr (Walk::kChannelsPerThread > 1) {
      if (walk.lanes(reading_.cursor).bits == 0) steps_ = 0;
    } else if (TotalOf<Pass>::kNeedsPivot && up && steps_ > 0) {
      nearest_ = pass.inputs[0][walk.nearest_element(reading_.cursor)];
    }
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) {
      if (i < steps_) up ? fetch_up(i) : fetch_down();
      cp_async_commit();
    }
  }

  [[nodiscard]] __device__ int steps() const { return steps_; }

  // For each lane, one of the first values of its channel. Call it before summing.
  [[nodiscard]] __device__ __forceinline__ Pack pivot() const {
    if constexpr (Walk::kChannelsPerThread == 1) {
      return widen(nearest_);
    } else {
      cp_async_wait<kAhead - 1>();
      return steps_ == 0 ? 0 : Pack::unpack(load_shared(reading_.cell));
    }
  }

  // Calls visit(cursor, in) for each slot. Lanes outside the unit hold anything.
  template <typename Visit>
  __device__ __forceinline__ void for_summing(Visit visit) {
#pragma unroll 1
    for (int next = kAhead; next < steps_ + kAhead; ++next) {
      Pack in[Pass::kSummedInputs];
      read(in);
      if (next < steps_) fetch_up(next);
      cp_async_commit();
      visit(reading_.cursor, in);
      move_up(reading_);
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_mapping(Visit visit) {
    if (launch_.duties.sums) {
      // Turn around. The last step that the ring lost goes where the very last step is.
      move_down(reading_, steps_ > launch_.pinned);
      if (steps_ > launch_.schedule.ring)
        fetching_ = {at(unit_, steps_ - 1 - kAhead), reading_.cell};
    }
#pragma unroll 1
    for (int step = steps_ - 1; step >= 0; --step) {
      Pack in[Pass::kInputs];
      read(in);
      if (step >= launch_.pinned + kAhead) fetch_down();
      cp_async_commit();
      visit(reading_.cursor, in);
      move_down(reading_, step > launch_.pinned);
    }
  }

  __device__ __forceinline__ void store(T* tensor, const Cursor& cursor, const Pack& values,
                                        bool evict_first) const {
    const uint4 bits = values.pack();
    T* const to = tensor + walk_.offset(cursor);
    if (launch_.last_vector >= 0 && walk_.whole(cursor)) {
      store_vector(to, bits, evict_first);
      return;
    }
    const LaneSet lanes = walk_.lanes(cursor);
    T elements[Pack::kLanes];
    memcpy(elements, &bits, sizeof(bits));
#pragma unroll
    for (int i = 0; i < Pack::kLanes; ++i) {
      if (lanes.contains(i)) to[i] = elements[i];
    }
  }

  // Asks for the start of a later unit, to keep memory busy while the team waits.
  __device__ __forceinline__ void prefetch(int64_t unit) const {
    constexpr int kSlots = 10;  // about what memory delivers during one barrier
    Cursor cursor = at(unit, 0);
#pragma unroll 1
    for (int step = min(steps_, kSlots / Pass::kSummedInputs); step > 0; --step) {
#pragma unroll
      for (int k = 0; k < Pass::kSummedInputs; ++k) {
        if (has_input(k) && walk_.whole(cursor)) {
          prefetch_to_l2(pass_.inputs[k] + walk_.offset(cursor));
        }
      }
      walk_.advance(cursor, launch_.up);
    }
  }

 private:
  // A slot in the tensors, and its cell in the ring.
  struct Place {
    Cursor cursor;
    SharedAddress cell;
  };

  __device__ bool has_input(int k) const { return k == 0 || pass_.inputs[k] != nullptr; }

  __device__ __forceinline__ Cursor at(int64_t unit, int step) const {
    return walk_.at(unit, first_slot_ + int64_t{max(step, 0)} * blockDim.x);
  }

  __device__ __forceinline__ void move_up(Place& place) const {
    walk_.advance(place.cursor, launch_.up);
    place.cell += launch_.step_bytes;
    if (place.cell >= ring_end_) place.cell -= launch_.cycle_bytes;
  }

  // `cycles`: the step below is not a pinned one.
  __device__ __forceinline__ void move_down(Place& place, bool cycles) const {
    walk_.advance(place.cursor, launch_.down);
    place.cell += launch_.cycle_bytes - launch_.step_bytes;
    if (place.cell >= ring_end_ || !cycles) place.cell -= launch_.cycle_bytes;
  }

  __device__ __forceinline__ void fetch_up(int step) {
    fetch(launch_.duties.maps && (step < launch_.pinned || step >= steps_ - kAhead));
    move_up(fetching_);
  }

  __device__ __forceinline__ void fetch_down() {
    fetch(true);
    move_down(fetching_, true);
  }

  // `for_mapping`: this copy is the one that will be mapped.
  __device__ __forceinline__ void fetch(bool for_mapping) const {
    const auto offset = walk_.offset(fetching_.cursor);
    const auto for_each_input = [&](auto copy) {
#pragma unroll
      for (int k = 0; k < Pass::kInputs; ++k) {
        if (has_input(k) && (k < Pass::kSummedInputs || for_mapping)) {
          copy(fetching_.cell + k * launch_.input_bytes, pass_.inputs[k] + offset);
        }
      }
    };
    if (offset <= launch_.last_vector) {
      for_each_input([&](SharedAddress to, const T* from) { cp_async(to, from); });
    } else {
      const LaneSet lanes = walk_.lanes(fetching_.cursor);
      for_each_input([&](SharedAddress to, const T* from) { copy_lanes(to, from, lanes); });
    }
  }

  template <int kCount>
  __device__ __forceinline__ void read(Pack (&in)[kCount]) const {
    cp_async_wait<kAhead - 1>();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      in[k] = has_input(k) ? Pack::unpack(load_shared(reading_.cell + k * launch_.input_bytes)) : 0;
    }
  }

  const Pass& pass_;
  const Walk& walk_;
  const Launch<Walk>& launch_;
  int64_t unit_;
  int64_t first_slot_;
  int steps_;
  T nearest_{};
  SharedAddress ring_end_;
  Place reading_;
  Place fetching_;
};

}  // namespace encoding_ops::kernels::syncbn
