// The two ways in which a projection combines the source pixels that land on one target pixel. A
// reducer belongs to one thread, and owns a band of target rows of one image. add_run() ignores the
// sources that land elsewhere.
#pragma once

#include <limits>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/interpolation/cpu/landing.h"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation::cpu {

template <typename Real>
RunValues<Real, 1> load_weights(const CpuContext& context, const ProjectionInputs<Real>& inputs,
                                const Run& run) {
  RunValues<Real, 1> weights;
  if (!inputs.inv_depth) std::fill_n(weights[0], run.size, Real{1});
  weights.load(context, run, inputs.inv_depth);
  return weights;
}

// The source pixels of a run.
template <typename Real>
struct SourcePixels {
  static constexpr int32_t kOutside = std::numeric_limits<int32_t>::min();

  RunValues<Real, 1> weights;
  RunValues<Real, 2> flow;
  RunValues<int32_t, 1> places;  // y * width + x of the first corner, or kOutside

  SourcePixels(const CpuContext& context, const ProjectionInputs<Real>& inputs, const Run& run)
      : weights(load_weights(context, inputs, run)) {
    const Frames frames = Frames::of(inputs.flow);
    const auto domain = Domain<Real>::inside(frames.height, frames.width);
    for_each_motion<Real>(context, run, inputs.flow, [=, this](const auto& motion, int64_t i) {
      const Landing landing(motion, domain);
      landing.select(landing.clamped_place(0, 0, frames), kOutside).store(places[0] + i);
      motion.u.store(flow[0] + i);
      motion.v.store(flow[1] + i);
    });
  }
};

// Some rows of one image of a dense map, which it sets to `initial`. `values` is indexed by
// (channel, y * width + x), counted from the image's first row.
template <typename T>
struct RowBand {
  Matrix<T> values;
  Span places;

  RowBand(const View<T, 4>& map, int64_t image, Span rows, T initial)
      : values(image_row(map, image, 0)),
        places{rows.begin * map.sizes[3], rows.end * map.sizes[3]} {
    const int64_t planes = values.column_stride == 1 ? map.sizes[1] : 1;
    for (int64_t c = 0; c < planes; ++c) {
      std::fill_n(&values(c, places.begin), places.size() * values.column_stride, initial);
    }
  }
};

// The weighted mean. A source adds the same terms to all four corners, so add_run() adds them only
// to the first, and finish() applies a 2 x 2 box filter in place. That filter needs a halo of one
// row above the band. Another thread may own that row, so the reducer sums a private copy of it.
template <typename Real>
class MeanReducer {
 public:
  MeanReducer(const CpuContext& context, const View<Real, 4>& output, const View<Real, 4>& totals,
              int64_t image, Span rows)
      : context_(context),
        output_(output),
        totals_(totals),
        image_(image),
        rows_(rows),
        width_(output.sizes[3]),
        own_sums_(output, image, rows, 0),
        own_totals_(totals, image, rows, 0),
        rows_per_run_(std::min(frames().rows_per_run(kMaxRunLength), rows.size())),
        halo_(3, rows_per_run_ * width_) {}

  void add_run(const Run& run, const SourcePixels<Real>& sources) {
    const Matrix<Real> sums = own_sums_.values;
    Real* const totals = own_totals_.values.data;
    const Matrix<Real> halo = halo_.all();
    const Span own = own_sums_.places;
    const Span halo_places{own.begin - width_, own.begin};
    // Calls add(term, the sum that it belongs to) for source i's -w * u, -w * v and w.
    const auto for_each_term = [&](int64_t i, const auto& add) {
      const int64_t place = sources.places[0][i];
      const Real weight = sources.weights[0][i];
      const auto add_at = [&](Matrix<Real> to, Real* to_totals, int64_t at) {
        unrolled<2>([&](int c) { add(-weight * sources.flow[c][i], to(c, at)); });
        add(weight, to_totals[at]);
      };
      if (own.contains(place)) {
        add_at(sums, totals, place);
      } else if (halo_places.contains(place)) {
        add_at(halo, halo[2], place - halo_places.begin);
      }
    };
    for (int64_t i = 0; i < run.size; ++i)
      for_each_term(i, [](Real term, Real& sum) { sum += term; });
    // One source of each run checks whether its sums have grown large enough to drift.
    const Probe probe(run);
    if (probe.is_far_from(sources.places[0][probe.index], width_))
      for_each_term(probe.index, [&](Real term, Real& sum) { partial_sums_.check(term, sum); });
  }

  void finish() {
    partial_sums_.restore();
    Rows<Real> own(3, rows_per_run_ * width_);
    for (int64_t y = rows_.begin; y < rows_.end; y += rows_per_run_) {
      const Span rows{y, std::min(y + rows_per_run_, rows_.end)};
      const int64_t last = (rows.size() - 1) * width_;  // where the last row begins
      const Run all{image_, static_cast<int>(y), 0, last + width_};
      all.load(context_, output_, {0, 2}, own.all());
      all.load(context_, totals_, {0, 1}, own.from(2));
      const Matrix<Real> sums = halo_.all();
      if (last > 0) copy_matrix(context_, own.all(), sums.from(0, width_), 3, last);
      add_matrix(context_, own.all(), sums, 3, all.size);
      // In the last row and column, the clamp puts two corners on one pixel, so those count twice.
      if (rows.end == output_.sizes[2]) {
        add_matrix(context_, own.from(0, last), sums.from(0, last), 3, width_);
      }
      for (int64_t i = width_ - 1; i < all.size; i += width_) {
        unrolled<3>([&](int c) { sums[c][i] *= 2; });
      }
      for_each_run(image_, rows, frames(), kMaxRunLength,
                   [&](const Run& run) { write_means(run, sums.from(0, run.x)); });
      if (last > 0) {
        copy_matrix(context_, own.from(0, last), sums, 3, width_);
      } else {
        std::swap(halo_, own);
      }
    }
  }

 private:
  [[nodiscard]] Frames frames() const { return Frames::of(output_); }

  // Adds adjacent columns and divides. Holes become zero.
  void write_means(const Run& run, Matrix<Real> columns) const {
    RunValues<Real, 2> means;
    RunValues<Real, 1> totals;
    for_each_vector<Real>(context_, run.size, [&, run, columns]<typename Vec>(int64_t i) {
      const IntsOf<Vec> column = Coordinates<Vec>(run, i).column;
      const auto sum = [&](int c) {
        return if_greater(column, 0, Vec::load(columns[c] + i - 1), Vec(0)) +
               Vec::load(columns[c] + i);
      };
      const Vec total = sum(2);
      total.store(totals[0] + i);
      unrolled<2>([&](int c) { if_nonpositive(total, 0, sum(c) / total).store(means[c] + i); });
    });
    means.store(context_, run, output_);
    totals.store(context_, run, totals_);
  }

  const CpuContext& context_;
  View<Real, 4> output_;
  View<Real, 4> totals_;
  int64_t image_;
  Span rows_;
  int64_t width_;
  RowBand<Real> own_sums_;
  RowBand<Real> own_totals_;
  int64_t rows_per_run_;
  Rows<Real> halo_;  // the three sums of the row above the band, then above each current row
  PartialSums<Real> partial_sums_;
};

// The depth test: the source with the largest weight wins. Sources arrive in pixel order and the
// test is strict, so the first wins a tie.
template <typename Real>
class ZBufferReducer {
 public:
  ZBufferReducer(const View<Real, 4>& output, const View<int32_t, 4>& winners,
                 const View<Real, 4>& z_buffer, int64_t image, Span rows)
      : width_(output.sizes[3]),
        output_(output, image, rows, 0),
        winners_(winners, image, rows, kNoWinner),
        z_buffer_(z_buffer, image, rows, 0) {}

  void add_run(const Run& run, const SourcePixels<Real>& sources) const {
    const RowBand<Real> output = output_;
    int32_t* const winners = winners_.values.data;
    Real* const z_buffer = z_buffer_.values.data;
    const int64_t first = run.y * width_ + run.x;
    for (int64_t i = 0; i < run.size; ++i) {
      const int64_t place = sources.places[0][i];
      if (!output.places.contains(place) || !(sources.weights[0][i] > z_buffer[place])) continue;
      z_buffer[place] = sources.weights[0][i];
      winners[place] = static_cast<int32_t>(first + i);
      unrolled<2>([&](int c) { output.values(c, place) = -sources.flow[c][i]; });
    }
  }

 private:
  int64_t width_;
  RowBand<Real> output_;
  RowBand<int32_t> winners_;
  RowBand<Real> z_buffer_;
};

}  // namespace encoding_ops::kernels::interpolation::cpu
