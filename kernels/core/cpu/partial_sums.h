// Keeps the CPU's scatters from drifting (drift.h), without a test in their hot loops.
//
// After each run, the caller shows the terms of one pixel of it, the *probe*. A sum that swamps
// such a term moves into a double and starts again from zero. A place that many pixels reach is
// thus emptied every few hundred terms. The probe depends on the run alone, so results are the same
// with any number of threads.
#pragma once

#include <type_traits>
#include <unordered_map>

#include "kernels/core/cpu/run.h"
#include "kernels/core/drift.h"

namespace encoding_ops::kernels {

// At a fixed index, a regular pattern of flow could hide from it.
struct Probe {
  int64_t index;  // in the run
  Point pixel;

  explicit Probe(const Run& run)
      : index(int64_t{hash32(hash32(run.y) + run.x)} * run.size >> 32),
        pixel{run.y, run.x + static_cast<int>(index)} {}

  [[nodiscard]] bool is_far_from(int64_t place, int64_t width) const {
    return is_far(pixel, {static_cast<int>(place / width), static_cast<int>(place % width)});
  }
};

template <typename Real>
class PartialSums {
 public:
  void check(Real term, Real& sum) {
    if constexpr (std::is_same_v<Real, float>) {
      if (is_absorbed(term, sum)) moved_[&sum] += std::exchange(sum, 0.0F);
    }
  }

  // Completes the sums.
  void restore() {
    for (const auto& [sum, moved] : moved_) *sum = static_cast<Real>(*sum + moved);
    moved_.clear();
  }

 private:
  std::unordered_map<Real*, double> moved_;
};

}  // namespace encoding_ops::kernels
