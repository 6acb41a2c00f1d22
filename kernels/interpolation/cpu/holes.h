// Hole filling. The holes of a row or a column come in *gaps*, and all those of a gap have the same
// two donors. Going gap by gap thus takes linear time, however many holes there are.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/core/cpu/run.h"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation::cpu {

// A row or a column.
template <typename T>
struct Line {
  T* data;
  int64_t stride;

  T& operator[](int64_t index) const { return data[index * stride]; }
};

struct Gap {
  int64_t image;
  bool is_vertical;
  int64_t line;    // the number of its row or column
  int64_t length;  // of that
  Span holes;

  template <typename T>
  [[nodiscard]] Line<T> line_of(const View<T, 4>& map, int channel = 0) const {
    return is_vertical ? Line<T>{&map(image, channel, 0, line), map.strides[2]}
                       : Line<T>{&map(image, channel, line, 0), map.strides[3]};
  }

  // Calls visit(index in the line).
  template <typename Visit>
  void for_each_donor(const Visit& visit) const {
    if (holes.begin > 0) visit(holes.begin - 1);
    if (holes.end < length) visit(holes.end);
  }
  [[nodiscard]] int donors() const {
    return (holes.begin > 0 ? 1 : 0) + (holes.end < length ? 1 : 0);
  }
};

class Holes {
 public:
  template <typename Support>
  Holes(const CpuContext& context, const Frames& frames, const View<Support, 4>& support)
      : context_(context),
        frames_(frames),
        is_hole_(frames.scratch<uint8_t>(context, 1)),
        row_donors_(frames.scratch<uint8_t>(context, 1)) {
    share_runs(context, frames, 1, [&](const Run& run) {
      const Support* const from = run.part_of(support).data;
      std::transform(from, from + run.size, run.part_of(is_hole_).data,
                     [](Support value) { return is_hole(value) ? 1 : 0; });
    });
    for_each_gap_in_rows([&](const Gap& gap) {
      std::fill_n(&gap.line_of(row_donors_)[gap.holes.begin], gap.holes.size(), gap.donors());
    });
  }

  // The holes must be zero. Each sum is ((left + right) + above) + below.
  template <typename Real>
  void fill(const View<Real, 4>& flow) const {
    for_each_gap_in_rows(each_channel(flow, [](const Gap& gap, Line<Real> values) {
      Real sum = 0;
      gap.for_each_donor([&](int64_t donor) { sum += values[donor]; });
      for (int64_t i = gap.holes.begin; i < gap.holes.end; ++i) values[i] = sum;
    }));
    for_each_gap_in_columns(each_channel(flow, [&](const Gap& gap, Line<Real> values) {
      const Real above = gap.holes.begin > 0 ? values[gap.holes.begin - 1] : 0;
      const Real below = gap.holes.end < gap.length ? values[gap.holes.end] : 0;
      for_each_hole(gap, [&](int64_t i, int donors) {
        values[i] = (values[i] + above + below) / static_cast<Real>(donors);
      });
    }));
  }

  // Adds each hole's share of the gradient to its donors. What it leaves in the holes has no use.
  template <typename Real>
  void fill_backward(const View<Real, 4>& gradient) const {
    const auto give = [](const Gap& gap, Line<Real> values) {
      Real sum = 0;
      for (int64_t i = gap.holes.begin; i < gap.holes.end; ++i) sum += values[i];
      gap.for_each_donor([&](int64_t donor) { values[donor] += sum; });
    };
    for_each_gap_in_columns(each_channel(gradient, [&](const Gap& gap, Line<Real> values) {
      for_each_hole(gap, [&](int64_t i, int donors) { values[i] /= static_cast<Real>(donors); });
      give(gap, values);
    }));
    for_each_gap_in_rows(each_channel(gradient, give));
  }

 private:
  template <typename Real, typename Visit>
  static auto each_channel(const View<Real, 4>& flow, const Visit& visit) {
    return [&flow, visit](const Gap& gap) {
      for (const int channel : {0, 1}) visit(gap, gap.line_of(flow, channel));
    };
  }

  // Calls visit(index in the column, number of all its donors or else 1).
  template <typename Visit>
  void for_each_hole(const Gap& in_column, const Visit& visit) const {
    const Line<uint8_t> in_row = in_column.line_of(row_donors_);
    const int donors = in_column.donors();
    for (int64_t i = in_column.holes.begin; i < in_column.holes.end; ++i) {
      visit(i, std::max(in_row[i] + donors, 1));
    }
  }

  template <typename Visit>
  void for_each_gap_in_rows(const Visit& visit) const {
    const int64_t width = frames_.width;
    share_rows(context_, {0, frames_.count}, frames_.height, frames_.width, [&] {
      return [&](int64_t image, Span rows) {
        for (int64_t y = rows.begin; y < rows.end; ++y) {
          const uint8_t* const row = &is_hole_(image, 0, y, 0);
          const auto find = [&](int value, int64_t from) {
            const void* const found = std::memchr(row + from, value, width - from);
            return found == nullptr ? width : static_cast<const uint8_t*>(found) - row;
          };
          for (int64_t x = find(1, 0); x < width;) {
            const Span holes{x, find(0, x)};
            visit(Gap{image, false, y, width, holes});
            x = find(1, holes.end);
          }
        }
      };
    });
  }

  // Each thread goes down a strip of columns, and notes where a row differs from the one before.
  template <typename Visit>
  void for_each_gap_in_columns(const Visit& visit) const {
    const int64_t height = frames_.height;
    share_rows(context_, {0, frames_.count}, frames_.width, frames_.height, [&] {
      return [&](int64_t image, Span columns) {
        const std::vector<uint8_t> no_holes(columns.size());
        std::vector<int> first_hole(columns.size());
        const uint8_t* above = no_holes.data();
        for (int y = 0; y <= height; ++y) {
          const uint8_t* row = y < height ? &is_hole_(image, 0, y, columns.begin) : no_holes.data();
          for (int64_t i = 0; i < columns.size(); ++i) {
            if (row[i] == above[i]) continue;
            if (row[i] == 0) visit(Gap{image, true, columns.begin + i, height, {first_hole[i], y}});
            first_hole[i] = y;
          }
          above = row;
        }
      };
    });
  }

  const CpuContext& context_;
  Frames frames_;
  View<uint8_t, 4> is_hole_;
  View<uint8_t, 4> row_donors_;  // set for holes only
};

}  // namespace encoding_ops::kernels::interpolation::cpu
