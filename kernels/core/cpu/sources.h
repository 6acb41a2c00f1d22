// How the CPU scatters without atomics. Each thread owns some rows of the result, and visits the
// runs of source pixels that can reach them. Every sum is thus added in the order of its source
// pixels, with any number of threads.
#pragma once

#include <vector>

#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

// For each run of some images, the range of target rows that it may add to.
class Sources {
 public:
  // reach(run) returns that range. Runs have at most `max_length` pixels.
  template <typename Reach>
  Sources(const CpuContext& context, const Frames& frames, Span images, int64_t max_length,
          const Reach& reach)
      : frames_(frames),
        first_image_(images.begin),
        max_length_(max_length),
        runs_per_row_(ceil_div(frames.width, max_length)),
        reaches_(images.size() * frames.height * runs_per_row_) {
    parallel_rows(context, images, frames.height, frames.width, [&] {
      return [&](int64_t image, Span rows) {
        Span* next = &reaches_[first_run(image, rows.begin)];
        for_each_run(image, rows, frames.width, max_length,
                     [&](const Run& run) { *next++ = reach(run); });
      };
    });
  }

  // Calls visit(run) for the runs that may add to `rows`.
  template <typename Visit>
  void for_each(int64_t image, Span rows, const Visit& visit) const {
    const Span* next = &reaches_[first_run(image, 0)];
    for_each_run(image, {0, frames_.height}, frames_.width, max_length_, [&](const Run& run) {
      if (rows.overlaps(*next++)) visit(run);
    });
  }

 private:
  [[nodiscard]] int64_t first_run(int64_t image, int64_t y) const {
    return ((image - first_image_) * frames_.height + y) * runs_per_row_;
  }

  Frames frames_;
  int64_t first_image_;
  int64_t max_length_;
  int64_t runs_per_row_;
  std::vector<Span> reaches_;
};

}  // namespace encoding_ops::kernels
