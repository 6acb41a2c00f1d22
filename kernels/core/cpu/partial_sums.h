// Keeps the CPU's scatters from drifting (drift.h), without a test in their hot loops.
//
// After each run, the caller checks the terms of just one of its pixels, the *probe*. If a sum is
// large enough to absorb such a term, it is flushed into a double and restarts from zero. A target
// pixel that many sources reach is thus flushed every few hundred terms. The probe depends on the
// run alone, so results are the same with any number of threads.
#pragma once

#include <type_traits>
#include <unordered_map>

#include "kernels/core/cpu/run.h"
#include "kernels/core/drift.h"

namespace encoding_ops::kernels {

// The probe is chosen by a hash, because a periodic flow could always miss a fixed index.
struct Probe {
  int64_t index;  // in the run
  Point pixel;

  explicit Probe(const Run& run)
      : index(int64_t{hash32(hash32(run.y) + run.x)} * run.size >> 32),
        pixel{run.y, run.x + static_cast<int>(index)} {
    if (run.wraps()) pixel = {run.y + pixel.x / run.frame.x, pixel.x % run.frame.x};
  }

  [[nodiscard]] bool is_far_from(int64_t place, int64_t width) const {
    if (place < 0) return true;  // outside the frame, and perhaps too far to subtract
    return is_far(pixel, {static_cast<int>(place / width), static_cast<int>(place % width)});
  }
};

template <typename Real>
class PartialSums {
 public:
  // Flushes `sum` if it absorbs `term`.
  void check(Real term, Real& sum) {
    if constexpr (std::is_same_v<Real, float>) {
      if (is_absorbed(term, sum)) flushed_[&sum] += std::exchange(sum, 0.0F);
    }
  }

  // Adds the flushed parts back. Call it before reading the sums.
  void restore() {
    for (const auto& [sum, flushed] : flushed_) *sum = static_cast<Real>(*sum + flushed);
    flushed_.clear();
  }

 private:
  std::unordered_map<Real*, double> flushed_;
};

}  // namespace encoding_ops::kernels
