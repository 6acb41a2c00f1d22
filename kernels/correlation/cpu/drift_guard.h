// Keeps the gradient of `local_correlation`'s second map from drifting (drift.h) where very many
// windows overlap.
//
// The frame is divided into square cells, and each counts the windows that begin in it. When a
// count reaches its limit, the sums that those windows can reach are flushed to a second
// accumulator and start again from zero. Every thread counts all windows of the image, so the
// flushes, and with them the results, do not depend on the number of threads.
#pragma once

#include <bit>
#include <optional>
#include <span>
#include <vector>

#include "kernels/core/drift.h"
#include "kernels/correlation/cpu/window.h"

namespace encoding_ops::kernels::correlation::cpu {

template <typename Real>
class DriftGuard {
 public:
  DriftGuard(const CpuContext& context, const ChannelBlock<Real>& sums, int window)
      : context_(context),
        sums_(sums),
        log2_side_(static_cast<int>(std::bit_width(static_cast<unsigned>(window - 1)))),
        cell_rows_{cell_of(sums.rows.begin) - 1, cell_of(sums.rows.end - 1) + 1},
        cell_columns_{-1, cell_of(sums.width - 1) + 1},
        counts_(cell_rows_.size() * cell_columns_.size()) {}

  // Call it for every run of the image, before its windows are added.
  void count(std::span<const Corner> corners) {
    for (const Corner& corner : corners) {
      const int64_t y = cell_of(corner.y);
      const int64_t x = cell_of(corner.x);
      if (!cell_rows_.contains(y) || !cell_columns_.contains(x)) continue;
      int& count = counts_[(y - cell_rows_.begin) * cell_columns_.size() + x - cell_columns_.begin];
      if (++count < kWindowsPerCell) continue;
      count = 0;
      if (!flushed_) flushed_.emplace(1, sums_.rows.size() * sums_.pitch);
      move(sums_, flushed(), reach_of(y, sums_.rows), reach_of(x, {0, sums_.width}));
    }
  }

  // Adds the flushed sums back.
  void restore() {
    if (flushed_) move(flushed(), sums_, sums_.rows, {0, sums_.width});
  }

 private:
  // A cell is at least as wide as a window, so a pixel gets terms from at most four cells.
  static constexpr int kWindowsPerCell = kPlainTerms / 4;

  [[nodiscard]] int64_t cell_of(int64_t position) const { return position >> log2_side_; }

  [[nodiscard]] Span reach_of(int64_t cell, Span bounds) const {
    return {std::max(cell << log2_side_, bounds.begin),
            std::min((cell + 2) << log2_side_, bounds.end)};
  }

  ChannelBlock<Real> flushed() {
    ChannelBlock<Real> block = sums_;
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): both callers have checked it
    block.data = flushed_.value()[0];
    return block;
  }

  void move(const ChannelBlock<Real>& from, const ChannelBlock<Real>& to, Span rows,
            Span columns) const {
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      const Matrix<Real> values = from.row(y).from(columns.begin);
      add_matrix(context_, values, to.row(y).from(columns.begin), columns.size(),
                 from.block_channels);
      std::fill_n(values.data, columns.size() * from.block_channels, Real{0});
    }
  }

  const CpuContext& context_;
  ChannelBlock<Real> sums_;
  int log2_side_;
  Span cell_rows_;
  Span cell_columns_;
  std::vector<int> counts_;
  std::optional<Rows<Real>> flushed_;
};

}  // namespace encoding_ops::kernels::correlation::cpu
