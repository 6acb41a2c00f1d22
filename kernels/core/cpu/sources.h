// How the CPU scatters without atomics. Each thread owns some rows of the result, and goes over the
// runs that reach them. Every sum is thus in the order of its terms' pixels, with any threads.
#pragma once

#include <vector>

#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

// The runs of some images, with the rows that each may add to.
class Sources {
 public:
  // reach(run) bounds those rows.
  template <typename Reach>
  Sources(const CpuContext& context, const Frames& frames, Span images, int64_t longest,
          const Reach& reach)
      : frames_(frames),
        first_image_(images.begin),
        longest_(longest),
        runs_per_row_(ceil_div(frames.width, longest)),
        reaches_(images.size() * frames.height * runs_per_row_) {
    parallel_rows(context, images, frames.height, frames.width, [&] {
      return [&](int64_t image, Span rows) {
        Span* next = &reaches_[first_run(image, rows.begin)];
        for_each_run(image, rows, frames.width, longest,
                     [&](const Run& run) { *next++ = reach(run); });
      };
    });
  }

  // Calls visit(run) for the runs that may add to `rows`.
  template <typename Visit>
  void for_each(int64_t image, Span rows, const Visit& visit) const {
    const Span* next = &reaches_[first_run(image, 0)];
    for_each_run(image, {0, frames_.height}, frames_.width, longest_, [&](const Run& run) {
      if (rows.overlaps(*next++)) visit(run);
    });
  }

 private:
  [[nodiscard]] int64_t first_run(int64_t image, int64_t y) const {
    return ((image - first_image_) * frames_.height + y) * runs_per_row_;
  }

  Frames frames_;
  int64_t first_image_;
  int64_t longest_;
  int64_t runs_per_row_;
  std::vector<Span> reaches_;
};

}  // namespace encoding_ops::kernels
