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
        rows_per_line_(frames.rows_per_run(max_length)),
        lines_(ceil_div(frames.height, rows_per_line_)),
        runs_per_line_(ceil_div(frames.width, max_length)) {
    if (has_one_run()) return;
    reaches_.resize(images.size() * lines_ * runs_per_line_);
    parallel_rows(context, images, lines_, cost_of(rows_per_line_, frames.width), [&] {
      return [&](int64_t image, Span lines) {
        Span* next = &reaches_[first_run(image, lines.begin)];
        const Span rows{lines.begin * rows_per_line_,
                        std::min<int64_t>(lines.end * rows_per_line_, frames.height)};
        for_each_run(image, rows, frames, max_length,
                     [&](const Run& run) { *next++ = reach(run); });
      };
    });
  }

  // Calls visit(run) for the runs that may add to `rows`, which may be those of a stack.
  template <typename Visit>
  void for_each(int64_t image, Span rows, const Visit& visit) const {
    const Span all_rows{0, std::max<int64_t>(frames_.height, rows.end)};
    int64_t next = first_run(image, 0);
    for_each_run(image, all_rows, frames_, max_length_, [&](const Run& run) {
      if (has_one_run() || rows.overlaps(reaches_[next++])) visit(run);
    });
  }

 private:
  [[nodiscard]] bool has_one_run() const { return lines_ * runs_per_line_ == 1; }
  [[nodiscard]] int64_t first_run(int64_t image, int64_t line) const {
    return ((image - first_image_) * lines_ + line) * runs_per_line_;
  }

  Frames frames_;
  int64_t first_image_;
  int64_t max_length_;
  // A *line* is one row, or all that a run wraps over.
  int64_t rows_per_line_;
  int64_t lines_;
  int64_t runs_per_line_;
  std::vector<Span> reaches_;
};

}  // namespace encoding_ops::kernels
