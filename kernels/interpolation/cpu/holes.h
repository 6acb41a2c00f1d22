// Hole filling, in linear time however many holes there are.
//
// A *gap* is a run of holes in a row, and all of them have the same left and right donors. For the
// other two donors, a sweep goes down the frame and another up it, carrying a value for each
// column. Memory is thus always read along rows. Threads own bands of rows in the horizontal pass
// and strips of columns in the sweeps, so nothing is added atomically.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/core/cpu/run.h"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation::cpu {

// Support is const in backward.
template <typename Support>
class HoleFiller {
  using Value = std::remove_const_t<Support>;

 public:
  HoleFiller(const CpuContext& context, const Frames& frames, const View<Support, 4>& support)
      : context_(context),
        frames_(frames),
        support_(support),
        is_hole_(frames.scratch<uint8_t>(context, 1)) {
    parallel_runs(context, frames, 1, [&](const Run& run) {
      const Support* const from = run.part_of(support).data;
      std::transform(from, from + run.size, run.part_of(is_hole_).data,
                     [](Support value) { return is_hole(value) ? 1 : 0; });
    });
  }

  // The holes must be zero. Each sum is ((left + right) + above) + below.
  template <typename Real>
  void fill(const View<Real, 4>& flow) const {
    for_each_whole_gap([&](const Run& gap) {
      const Matrix<Real> values = gap.part_of(flow);
      for (const int c : {0, 1}) {
        Real sum = 0;
        for_each_row_donor(gap, [&](int64_t i) { sum += values(c, i); });
        for (int64_t i = 0; i < gap.size; ++i) values(c, i) = sum;
      }
      int donors = 0;
      for_each_row_donor(gap, [&](int64_t /*index*/) { ++donors; });
      std::fill_n(gap.part_of(support_).data, gap.size, encode_donor_count<Value>(donors));
    });
    for_each_strip([&](const Strip& strip) {
      const std::vector<int> top_holes = count_leading_holes(strip, kDown);
      const std::vector<int> bottom_holes = count_leading_holes(strip, kUp);
      sweep_down_and_up<Real>(strip, [&](const Run& gap, int step, Matrix<Real> carry) {
        const Run behind = shifted(gap, -step);
        take_from_donors(behind.part_of(is_hole_).data, behind.part_of(flow), carry,
                         gap.part_of(flow), gap.size);
        if (step == kDown) return;
        const int64_t first = gap.x - strip.columns.begin;
        count_column_donors(gap, &top_holes[first], &bottom_holes[first]);
        divide_by_donors(gap, flow);
      });
    });
  }

  // Divides each hole's gradient among its donors, in place. The values left at holes are not used.
  template <typename Real>
  void fill_backward(const View<Real, 4>& gradient) const {
    for_each_strip([&](const Strip& strip) {
      sweep_down_and_up<Real>(strip, [&](const Run& gap, int step, Matrix<Real> carry) {
        if (step == kDown) divide_by_donors(gap, gradient);
        const Run ahead = shifted(gap, step);
        give_to_donors(ahead.part_of(is_hole_).data, ahead.part_of(gradient), carry,
                       gap.part_of(gradient), gap.size);
      });
    });
    for_each_whole_gap([&](const Run& gap) {
      const Matrix<Real> values = gap.part_of(gradient);
      Real sums[2] = {};
      for (int64_t i = 0; i < gap.size; ++i) unrolled<2>([&](int c) { sums[c] += values(c, i); });
      for_each_row_donor(gap,
                         [&](int64_t i) { unrolled<2>([&](int c) { values(c, i) += sums[c]; }); });
    });
  }

 private:
  static constexpr int kDown = 1;
  static constexpr int kUp = -1;

  // One thread's columns of an image.
  struct Strip {
    int64_t image;
    Span columns;
  };

  // In these two, `is_hole` and `neighbours` belong to the row next to the gap: the one that the
  // sweep comes from in forward, and the one that it goes to in backward.
  template <typename Real>
  static void take_from_donors(const uint8_t* is_hole, Matrix<Real> neighbours, Matrix<Real> carry,
                               Matrix<Real> gap, int64_t size) {
    for (int64_t i = 0; i < size; ++i) {
      unrolled<2>([&](int c) {
        if (is_hole[i] == 0) carry[c][i] = neighbours(c, i);
        gap(c, i) += carry[c][i];
      });
    }
  }

  template <typename Real>
  static void give_to_donors(const uint8_t* is_hole, Matrix<Real> neighbours, Matrix<Real> carry,
                             Matrix<Real> gap, int64_t size) {
    for (int64_t i = 0; i < size; ++i) {
      unrolled<2>([&](int c) {
        carry[c][i] += gap(c, i);
        if (is_hole[i] == 0) neighbours(c, i) += std::exchange(carry[c][i], 0);
      });
    }
  }

  // Adds the donors above and below to the count in the support, which is encoded as a negative.
  void count_column_donors(const Run& gap, const int* top_holes, const int* bottom_holes) const {
    Value* const support = gap.part_of(support_).data;
    const int rows_below = frames_.height - 1 - gap.y;
    for (int64_t i = 0; i < gap.size; ++i) {
      support[i] -=
          static_cast<Value>(int{top_holes[i] <= gap.y} + int{bottom_holes[i] <= rows_below});
    }
  }

  template <typename Real>
  void divide_by_donors(const Run& gap, const View<Real, 4>& map) const {
    const Value* const support = gap.part_of(support_).data;
    const Matrix<Real> values = gap.part_of(map);
    for (int64_t i = 0; i < gap.size; ++i) {
      unrolled<2>([&](int c) { values(c, i) /= decode_donor_count<Real>(support[i]); });
    }
  }

  // The gap's columns in an adjacent row. At the edge of the frame that is the gap itself, which
  // has no donor.
  [[nodiscard]] Run shifted(Run gap, int step) const {
    gap.y = std::clamp(gap.y + step, 0, frames_.height - 1);
    return gap;
  }

  // The row that a sweep is at after `depth` steps.
  [[nodiscard]] int row_at(int depth, int step) const {
    return step == kDown ? depth : frames_.height - 1 - depth;
  }

  // Calls visit(index from the start of the gap) for the left and the right donor, if they exist.
  template <typename Visit>
  void for_each_row_donor(const Run& gap, const Visit& visit) const {
    if (gap.x > 0) visit(-1);
    if (gap.x + gap.size < frames_.width) visit(gap.size);
  }

  template <typename Visit>
  void for_each_gap(int64_t image, int y, Span columns, const Visit& visit) const {
    const uint8_t* const row = &is_hole_(image, 0, y, 0);
    const auto find = [&](int value, int64_t from) {
      const void* const found = std::memchr(row + from, value, columns.end - from);
      return found == nullptr ? columns.end : static_cast<const uint8_t*>(found) - row;
    };
    for (int64_t x = find(1, columns.begin); x < columns.end;) {
      const int64_t end = find(0, x);
      visit(Run{image, y, static_cast<int>(x), end - x});
      x = find(1, end);
    }
  }

  template <typename Visit>
  void for_each_whole_gap(const Visit& visit) const {
    parallel_rows(context_, {0, frames_.count}, frames_.height, frames_.width, [&] {
      return [&](int64_t image, Span rows) {
        for (int64_t y = rows.begin; y < rows.end; ++y) {
          for_each_gap(image, static_cast<int>(y), {0, frames_.width}, visit);
        }
      };
    });
  }

  // For each column, the number of holes that a sweep meets before its first donor.
  [[nodiscard]] std::vector<int> count_leading_holes(const Strip& strip, int step) const {
    std::vector<int> counts(strip.columns.size());
    int any_grew = 1;
    for (int depth = 0; depth < frames_.height && any_grew != 0; ++depth) {
      const uint8_t* const row =
          &is_hole_(strip.image, 0, row_at(depth, step), strip.columns.begin);
      any_grew = 0;
      for (size_t i = 0; i < counts.size(); ++i) {
        const int grows = int{counts[i] == depth} & row[i];
        counts[i] += grows;
        any_grew |= grows;
      }
    }
    return counts;
  }

  template <typename Visit>
  void for_each_strip(const Visit& visit) const {
    parallel_rows(context_, {0, frames_.count}, frames_.width, frames_.height, [&] {
      return [&](int64_t image, Span columns) { visit(Strip{image, columns}); };
    });
  }

  // Calls visit(gap, step, carry) for each gap, downwards and then upwards. `carry` has two values
  // for each of the gap's columns, which are zero when a sweep starts.
  template <typename Real, typename Visit>
  void sweep_down_and_up(const Strip& strip, const Visit& visit) const {
    for (const int step : {kDown, kUp}) {
      Rows<Real> carry(2, strip.columns.size());
      for (int depth = 0; depth < frames_.height; ++depth) {
        for_each_gap(strip.image, row_at(depth, step), strip.columns, [&](const Run& gap) {
          visit(gap, step, carry.from(0, gap.x - strip.columns.begin));
        });
      }
    }
  }

  const CpuContext& context_;
  Frames frames_;
  View<Support, 4> support_;
  View<uint8_t, 4> is_hole_;
};

}  // namespace encoding_ops::kernels::interpolation::cpu
