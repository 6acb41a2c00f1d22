// Keeps a thread's long sums from drifting (drift.h). Its accumulators are flushed into totals at
// intervals, and restart from zero.
#pragma once

namespace encoding_ops::kernels {

// In both functions, accumulator(i) gives a reference to the i-th accumulator. The totals stay in
// local memory, so they cost no registers, and nothing at all until the first flush.
template <typename Value, int kCount>
class TwoLevelSums {
 public:
  template <typename Accumulator>
  __device__ __forceinline__ void flush(const Accumulator& accumulator, bool is_first_flush) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      latest_[i] = accumulator(i);
      accumulator(i) = Value(0);
    }
    // Unrolling this would move both arrays into registers.
#pragma unroll 1
    for (int i = 0; i < kCount; ++i)
      totals_[i] = is_first_flush ? latest_[i] : totals_[i] + latest_[i];
  }

  // Puts the complete sums back into the accumulators. Requires an earlier flush.
  template <typename Accumulator>
  __device__ __forceinline__ void restore(const Accumulator& accumulator) {
    flush(accumulator, /*is_first_flush=*/false);
#pragma unroll
    for (int i = 0; i < kCount; ++i) accumulator(i) = totals_[i];
  }

 private:
  Value latest_[kCount];
  Value totals_[kCount];
};

}  // namespace encoding_ops::kernels
