// The cp.async pipeline of sweep.cuh. It also serves as a cache between summing and mapping.
//
// At each *step*, a block group takes the next vectors of its slice, one for each thread. The whole
// GPU thus moves through the tensor in order, and L2 holds what lies just behind. The buffer in
// shared memory is [stage][input][thread], in vectors. A thread reads only what it copied itself,
// so the main loops have no barrier, and a warp reads consecutive vectors, so there are no bank
// conflicts.
//
// The first R stages are *resident*: each keeps one step until it is mapped. The last D stages,
// where D is the pipeline's depth, are a circular buffer for all later steps. Summing goes up
// through the n steps and mapping comes back down, so it starts with the data that was read last:
//
//   step               0 ... R-1   |   R ... n-D-1    |   n-D ... n-1
//   summing     ------------------------------------------------------>
//   mapping     <------------------------------------------------------
//   mapped from   resident stages  |  read again, the | circular stages
//                                  |  latest from L2  |
//
// If n <= R + D, nothing is read twice.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/syncbn/gpu/schedule.h"

namespace encoding_ops::kernels::syncbn {

// The parts of a sweep that one launch does.
struct KernelMode {
  bool sums = false;          // each block reduces its split
  int first_partial = -1;     // the row of the table at which it writes partials, if it does
  int partials_to_merge = 0;  // per channel, from that table
  bool maps = false;
  bool records = false;

  // It then needs a cooperative launch.
  [[nodiscard]] ENCODING_HOST_DEVICE bool has_grid_barrier() const {
    return sums && partials_to_merge > 0;
  }
};

// Constants of a launch, computed on the host to save every thread the work.
template <typename Indexer>
struct LaunchPlan {
  Schedule schedule;
  KernelMode mode;
  int step_vectors;
  int full_steps;               // that every thread of a block group takes
  int last_step_vectors;        // after those
  typename Indexer::Cursor up;  // moves a cursor by one step
  typename Indexer::Cursor down;
  // The last offset at which a whole vector is in the tensor. Negative if vectors are misaligned.
  typename Indexer::Offset max_vector_offset;
  uint32_t input_bytes;  // of one input in one stage
  uint32_t stage_bytes;
  uint32_t buffer_bytes;
  uint32_t circular_bytes;  // of the circular stages, which end the buffer
  int resident_steps;
};

template <typename Pass>
using TotalOf = Pass::template Total<typename Pass::Real>;

// Copies in flight per thread and input. With 512 threads, that is 64 KB or more per block.
template <typename Pass>
inline constexpr int kPipelineDepth = Pass::kSummedInputs > 1 ? 4 : 8;

// Copies element by element a vector that is misaligned or crosses the tensor's end. It is not
// inlined, which keeps the main loops short.
template <typename T>
__device__ __noinline__ void copy_masked(SharedAddress to, const T* global, ElementMask mask) {
  T elements[ThreadVector<T>::kLanes] = {};
#pragma unroll
  for (int i = 0; i < ThreadVector<T>::kLanes; ++i) {
    if (mask.contains(i)) elements[i] = global[i];
  }
  uint4 bits;
  memcpy(&bits, elements, sizeof(bits));
  store_shared(to, bits);
}

// One thread's pipeline over its block's split of one slice.
template <typename Pass, typename Indexer>
class VectorPipeline {
  using T = Pass::Element;
  using Vec = ThreadVector<T>;
  using Cursor = Indexer::Cursor;
  static constexpr int kDepth = kPipelineDepth<Pass>;

 public:
  // The prologue: starts the first kDepth copies, which overlap whatever the caller does next.
  __device__ __forceinline__ VectorPipeline(const Pass& pass, const Indexer& indexer,
                                            const LaunchPlan<Indexer>& plan, int64_t slice,
                                            int split, SharedAddress buffer)
      : pass_(pass), indexer_(indexer), plan_(plan), slice_(slice) {
    first_vector_ = split * blockDim.x + threadIdx.x;
    steps_ = plan.full_steps + (first_vector_ < plan.last_step_vectors ? 1 : 0);
    if (!plan.mode.sums && !plan.mode.maps) steps_ = 0;
    buffer_end_ = buffer + plan.buffer_bytes;

    const bool up = plan.mode.sums;
    consumer_ = producer_ = {at(slice, up ? 0 : steps_ - 1), buffer + threadIdx.x * kVectorBytes};
    if constexpr (Indexer::kChannelsPerThread > 1) {
      if (indexer.mask(consumer_.cursor).bits == 0) steps_ = 0;
    } else if (TotalOf<Pass>::kNeedsPivot && up && steps_ > 0) {
      pivot_ = pass.inputs[0][indexer.nearest_element(consumer_.cursor)];
    }
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) {
      if (i < steps_) up ? fetch_up(i) : fetch_down();
      cp_async_commit();
    }
  }

  [[nodiscard]] __device__ int steps() const { return steps_; }

  // For each element, one of the first values of its channel. Call it before sum_loop().
  [[nodiscard]] __device__ __forceinline__ Vec pivot() const {
    if constexpr (Indexer::kChannelsPerThread == 1) {
      return widen(pivot_);
    } else {
      cp_async_wait<kDepth - 1>();
      return steps_ == 0 ? 0 : Vec::unpack(load_shared(consumer_.address));
    }
  }

  // Calls visit(cursor, in) for each step, going up. Elements outside the slice hold anything.
  template <typename Visit>
  __device__ __forceinline__ void sum_loop(Visit visit) {
#pragma unroll 1
    for (int next = kDepth; next < steps_ + kDepth; ++next) {
      Vec in[Pass::kSummedInputs];
      read(in);
      if (next < steps_) fetch_up(next);
      cp_async_commit();
      visit(consumer_.cursor, in);
      move_up(consumer_);
    }
  }

  // The same going down, with all inputs.
  template <typename Visit>
  __device__ __forceinline__ void map_loop(Visit visit) {
    if (plan_.mode.sums) {
      // Turn around. The first step to be copied again reuses the stage of the very last step.
      move_down(consumer_, steps_ > plan_.resident_steps);
      if (steps_ > plan_.schedule.num_stages)
        producer_ = {at(slice_, steps_ - 1 - kDepth), consumer_.address};
    }
#pragma unroll 1
    for (int step = steps_ - 1; step >= 0; --step) {
      Vec in[Pass::kInputs];
      read(in);
      if (step >= plan_.resident_steps + kDepth) fetch_down();
      cp_async_commit();
      visit(consumer_.cursor, in);
      move_down(consumer_, step > plan_.resident_steps);
    }
  }

  // One vector store where possible, else predicated stores of the elements in the slice.
  __device__ __forceinline__ void store(T* tensor, const Cursor& cursor, const Vec& values,
                                        bool evict_first) const {
    const uint4 bits = values.pack();
    T* const to = tensor + indexer_.offset(cursor);
    if (plan_.max_vector_offset >= 0 && indexer_.is_full(cursor)) {
      store_vector(to, bits, evict_first);
      return;
    }
    const ElementMask mask = indexer_.mask(cursor);
    T elements[Vec::kLanes];
    memcpy(elements, &bits, sizeof(bits));
#pragma unroll
    for (int i = 0; i < Vec::kLanes; ++i) {
      if (mask.contains(i)) to[i] = elements[i];
    }
  }

  // Prefetches the first steps of a later slice into L2, to keep memory busy during a grid barrier.
  __device__ __forceinline__ void prefetch(int64_t slice) const {
    constexpr int kPrefetchVectors = 10;  // about what memory delivers during one barrier
    Cursor cursor = at(slice, 0);
#pragma unroll 1
    for (int step = min(steps_, kPrefetchVectors / Pass::kSummedInputs); step > 0; --step) {
#pragma unroll
      for (int k = 0; k < Pass::kSummedInputs; ++k) {
        if (has_input(k) && indexer_.is_full(cursor)) {
          prefetch_to_l2(pass_.inputs[k] + indexer_.offset(cursor));
        }
      }
      indexer_.advance(cursor, plan_.up);
    }
  }

 private:
  // A vector in the tensors, and where it is staged in shared memory.
  struct Position {
    Cursor cursor;
    SharedAddress address;
  };

  __device__ bool has_input(int k) const { return k == 0 || pass_.inputs[k] != nullptr; }

  __device__ __forceinline__ Cursor at(int64_t slice, int step) const {
    return indexer_.at(slice, first_vector_ + int64_t{max(step, 0)} * plan_.step_vectors);
  }

  __device__ __forceinline__ void move_up(Position& position) const {
    indexer_.advance(position.cursor, plan_.up);
    position.address += plan_.stage_bytes;
    if (position.address >= buffer_end_) position.address -= plan_.circular_bytes;
  }

  // `circular`: the step below is in a circular stage, not in a resident one.
  __device__ __forceinline__ void move_down(Position& position, bool circular) const {
    indexer_.advance(position.cursor, plan_.down);
    position.address += plan_.circular_bytes - plan_.stage_bytes;
    if (position.address >= buffer_end_ || !circular) position.address -= plan_.circular_bytes;
  }

  __device__ __forceinline__ void fetch_up(int step) {
    fetch(plan_.mode.maps && (step < plan_.resident_steps || step >= steps_ - kDepth));
    move_up(producer_);
  }

  __device__ __forceinline__ void fetch_down() {
    fetch(true);
    move_down(producer_, true);
  }

  // `for_mapping`: this copy stays in its stage until it is mapped, so it also needs the inputs
  // that only map() reads.
  __device__ __forceinline__ void fetch(bool for_mapping) const {
    const auto offset = indexer_.offset(producer_.cursor);
    const auto for_each_input = [&](auto copy) {
#pragma unroll
      for (int k = 0; k < Pass::kInputs; ++k) {
        if (has_input(k) && (k < Pass::kSummedInputs || for_mapping)) {
          copy(producer_.address + k * plan_.input_bytes, pass_.inputs[k] + offset);
        }
      }
    };
    if (offset <= plan_.max_vector_offset) {
      for_each_input([&](SharedAddress to, const T* from) { cp_async(to, from); });
    } else {
      const ElementMask mask = indexer_.mask(producer_.cursor);
      for_each_input([&](SharedAddress to, const T* from) { copy_masked(to, from, mask); });
    }
  }

  template <int kCount>
  __device__ __forceinline__ void read(Vec (&in)[kCount]) const {
    cp_async_wait<kDepth - 1>();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      in[k] =
          has_input(k) ? Vec::unpack(load_shared(consumer_.address + k * plan_.input_bytes)) : 0;
    }
  }

  const Pass& pass_;
  const Indexer& indexer_;
  const LaunchPlan<Indexer>& plan_;
  int64_t slice_;
  int first_vector_;
  int steps_;
  T pivot_{};
  SharedAddress buffer_end_;
  Position consumer_;  // the vector to compute on
  Position producer_;  // the vector to fetch next
};

}  // namespace encoding_ops::kernels::syncbn
