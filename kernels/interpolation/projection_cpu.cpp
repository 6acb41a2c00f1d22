#include "kernels/core/cpu/sources.h"
#include "kernels/interpolation/cpu/holes.h"
#include "kernels/interpolation/cpu/landing.h"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace cpu;

// The pixels of a run.
template <typename Real>
struct Voters {
  static constexpr int kOutside = -2;  // neither this row nor the next is in the frame

  RunValues<Real, 2> flow;
  RunValues<Real, 1> weights;
  RunValues<int32_t, 2> cell;  // x and y

  Voters(const CpuContext& context, const ProjectionInputs<Real>& inputs, const Run& run) {
    if (!inputs.inv_depth) std::fill_n(weights[0], run.size, Real{1});
    weights.load(context, run, inputs.inv_depth);
    flow.load(context, run, inputs.flow);
    const Frames frames = Frames::of(inputs.flow);
    for_each_landing(context, run, inputs.flow, Domain<Real>::inside(frames.height, frames.width),
                     [this](const auto& landing, int64_t i) {
                       landing.x.cell.store(cell[0] + i);
                       landing.select(landing.y.cell, kOutside).store(cell[1] + i);
                     });
  }
};

template <typename T>
void fill_rows(const View<T, 4>& map, int64_t image, Span rows, T value) {
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    const Matrix<T> row = image_row(map, image, y);
    for (int64_t c = 0; c < map.sizes[1]; ++c) {
      if (row.column_stride == 1) {
        std::fill_n(row[c], map.sizes[3], value);
      } else {
        for (int64_t x = 0; x < map.sizes[3]; ++x) row(c, x) = value;
      }
    }
  }
}

// The weighted mean of the votes, four from each pixel.
template <typename Real>
class Mean {
 public:
  Mean(const CpuContext& context, const Frames& frames, const View<Real, 4>& output,
       const View<Real, 4>& totals)
      : context_(context), frames_(frames), output_(output), totals_(totals) {}

  void begin(int64_t image, Span rows) const { fill_rows(totals_, image, rows, Real{0}); }

  void count(const Run& run, const Voters<Real>& voters, Span rows) const {
    for (int64_t i = 0; i < run.size; ++i) {
      const Real weight = voters.weights[0][i];
      const Real u = weight * voters.flow[0][i];
      const Real v = weight * voters.flow[1][i];
      unrolled<2>([&](int down) {
        const int y = std::min(voters.cell[1][i] + down, frames_.height - 1);
        if (!rows.contains(y)) return;
        const Matrix<Real> sums = image_row(output_, run.image, y);
        Real* const totals = image_row(totals_, run.image, y).data;
        unrolled<2>([&](int across) {
          const int x = std::min(voters.cell[0][i] + across, frames_.width - 1);
          sums(0, x) -= u;
          sums(1, x) -= v;
          totals[x] += weight;
        });
      });
    }
  }

  void end(int64_t image, Span rows) const {
    for_each_run(image, rows, frames_.width, kLongestRun, [&](const Run& run) {
      RunValues<Real, 2> sums;
      sums.load(context_, run, output_);
      divide_by_totals(context_, run, totals_, sums);
      sums.store(context_, run, output_);
    });
  }

  // Holes become zero.
  template <typename Totals, int kChannels>
  static void divide_by_totals(const CpuContext& context, const Run& run, const Totals& totals,
                               RunValues<Real, kChannels>& values) {
    RunValues<Real, 1> of_run;
    of_run.load(context, run, totals);
    for_each_vector<Real>(context, run.size, [&]<typename Pack>(int64_t i) {
      const Pack total = Pack::load(of_run[0] + i);
      unrolled<kChannels>([&](int c) {
        if_nonpositive(total, 0, Pack::load(values[c] + i) / total).store(values[c] + i);
      });
    });
  }

 private:
  const CpuContext& context_;
  Frames frames_;
  View<Real, 4> output_;
  View<Real, 4> totals_;
};

// The vote with the largest weight. They come in the order of their pixels, so the first wins a
// tie.
template <typename Real>
class Nearest {
 public:
  Nearest(const CpuContext& context, const Frames& frames, const View<Real, 4>& output,
          const View<int32_t, 4>& winners)
      : width_(frames.width),
        output_(output),
        winners_(winners),
        to_beat_(frames.scratch<Real>(context, 1)) {}

  void begin(int64_t image, Span rows) const {
    fill_rows(winners_, image, rows, kNoWinner);
    fill_rows(to_beat_, image, rows, Real{0});
  }

  void count(const Run& run, const Voters<Real>& voters, Span rows) const {
    int32_t* const winners = &winners_(run.image, 0, 0, 0);
    Real* const to_beat = &to_beat_(run.image, 0, 0, 0);
    for (int i = 0; i < run.size; ++i) {
      const int x = voters.cell[0][i];
      const int y = voters.cell[1][i];
      if (!rows.contains(y)) continue;
      const int place = y * width_ + x;
      if (!(voters.weights[0][i] > to_beat[place])) continue;
      to_beat[place] = voters.weights[0][i];
      winners[place] = run.y * width_ + run.x + i;
      unrolled<2>([&](int c) { output_(run.image, c, y, x) = -voters.flow[c][i]; });
    }
  }

  void end(int64_t /*image*/, Span /*rows*/) const {}

 private:
  int width_;
  View<Real, 4> output_;
  View<int32_t, 4> winners_;
  View<Real, 4> to_beat_;
};

// What each pixel gets back from a vote: the incoming gradient over the total, and in a third
// channel the product of that with the output.
template <typename Real>
void weigh_incoming(const CpuContext& context, const Run& run, const View<const Real, 4>& output,
                    const View<const Real, 4>& totals, const View<Real, 4>& incoming) {
  RunValues<Real, 3> values;
  run.load(context, incoming, {0, 2}, values.all());
  const bool with_output = incoming.sizes[1] == 3;
  if (with_output) {
    RunValues<Real, 2> means;
    means.load(context, run, output);
    for_each_vector<Real>(context, run.size, [&]<typename Pack>(int64_t i) {
      const auto product = [&](int c) {
        return Pack::load(values[c] + i) * Pack::load(means[c] + i);
      };
      (product(0) + product(1)).store(values[2] + i);
    });
  }
  Mean<Real>::divide_by_totals(context, run, totals, values);
  run.store(context, values.all(), incoming, {0, incoming.sizes[1]});
}

template <typename Real>
void write_mean_gradients(const CpuContext& context, const Run& run,
                          const ProjectionInputs<Real>& inputs, const View<Real, 4>& weighed,
                          const ProjectionGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.flow);
  const auto domain = Domain<Real>::inside(frames.height, frames.width);
  RunValues<Real, 1> weights;
  if (!inputs.inv_depth) std::fill_n(weights[0], run.size, Real{1});
  weights.load(context, run, inputs.inv_depth);
  RunValues<Real, 2> of_flow;
  RunValues<Real, 1> of_weights;
  const auto visit = [&]<typename Pack>(const Motion<Pack>& motion, int64_t i) {
    const Landing landing(motion, domain);
    const auto sum_of_votes = [&](int channel) {
      const Real* const plane = &weighed(run.image, channel, 0, 0);
      Pack sum = 0;
      unrolled<4>([&](int corner) {
        sum = sum - gather(plane, landing.clamped_place(corner / 2, corner % 2, frames));
      });
      return sum;
    };
    const Pack u = sum_of_votes(0);
    const Pack v = sum_of_votes(1);
    const Pack weight = Pack::load(weights[0] + i);
    landing.select(weight * u).store(of_flow[0] + i);
    landing.select(weight * v).store(of_flow[1] + i);
    if (!gradients.of_inv_depth) return;
    landing.select(u * motion.u + v * motion.v + sum_of_votes(2)).store(of_weights[0] + i);
  };
  for_each_motion<Real>(context, run, inputs.flow, visit);
  of_flow.store(context, run, gradients.of_flow);
  of_weights.store(context, run, gradients.of_inv_depth);
}

template <typename Real>
void write_nearest_gradient(const CpuContext& context, const Run& run,
                            const AnyMap<const Real>& flow, const View<const int32_t, 4>& winners,
                            const View<Real, 4>& incoming, const AnyMap<Real>& of_flow) {
  const Frames frames = Frames::of(flow);
  RunValues<Real, 2> results;
  const auto visit = [&]<typename Pack>(const Landing<Pack>& landing, int64_t i) {
    const auto place = landing.clamped_place(0, 0, frames);
    const auto winner = gather(&winners(run.image, 0, 0, 0), place);
    const auto own = min(columns_of<Pack>(run, i), frames.width - 1) + run.y * frames.width;
    unrolled<2>([&](int c) {
      const Pack won = landing.select(-gather(&incoming(run.image, c, 0, 0), place));
      if_greater(max(winner, own), min(winner, own), Pack(0), won).store(results[c] + i);
    });
  };
  for_each_landing(context, run, flow, Domain<Real>::inside(frames.height, frames.width), visit);
  results.store(context, run, of_flow);
}

}  // namespace

template <typename Real, typename Support>
void project(const CpuContext& context, const ProjectionInputs<Real>& inputs,
             const View<Real, 4>& output, const View<Support, 4>& support) {
  using Election = std::conditional_t<std::is_integral_v<Support>, Nearest<Real>, Mean<Real>>;
  const Frames frames = Frames::of(inputs.flow);
  const Span images{0, frames.count};
  const Election election(context, frames, output, support);
  const Sources sources(context, frames, images, kLongestRun,
                        [&](const Run& run) { return corner_rows(context, run, inputs.flow); });
  share_rows(context, images, frames.height, cost_of(12, frames.width), [&] {
    return [&](int64_t image, Span rows) {
      fill_rows(output, image, rows, Real{0});
      election.begin(image, rows);
      sources.for_each(image, rows, [&](const Run& run) {
        election.count(run, Voters(context, inputs, run), rows);
      });
      election.end(image, rows);
    };
  });
  if (inputs.fill_holes) Holes(context, frames, support).fill(output);
}

template <typename Real, typename Support>
void project_backward(const CpuContext& context, const ProjectionInputs<Real>& inputs,
                      const View<const Real, 4>& output, const View<const Support, 4>& support,
                      const ProjectionGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.flow);
  const View<Real, 4> incoming = frames.scratch<Real>(context, gradients.of_inv_depth ? 3 : 2);
  share_runs(context, frames, 2, [&](const Run& run) {
    run.load(context, gradients.of_output, {0, 2}, run.part_of(incoming));
  });
  if (inputs.fill_holes) Holes(context, frames, support).fill_backward(incoming);
  if constexpr (std::is_integral_v<Support>) {
    share_runs(context, frames, 4, [&](const Run& run) {
      write_nearest_gradient(context, run, inputs.flow, support, incoming, gradients.of_flow);
    });
  } else {
    share_runs(context, frames, 4,
               [&](const Run& run) { weigh_incoming(context, run, output, support, incoming); });
    share_runs(context, frames, 12, [&](const Run& run) {
      write_mean_gradients(context, run, inputs, incoming, gradients);
    });
  }
}

#define INSTANTIATE(Real, Support)                                                              \
  template void project(const CpuContext&, const ProjectionInputs<Real>&, const View<Real, 4>&, \
                        const View<Support, 4>&);                                               \
  template void project_backward(const CpuContext&, const ProjectionInputs<Real>&,              \
                                 const View<const Real, 4>&, const View<const Support, 4>&,     \
                                 const ProjectionGradients<Real>&);
INSTANTIATE(float, float)
INSTANTIATE(float, int32_t)
INSTANTIATE(double, double)
INSTANTIATE(double, int32_t)

}  // namespace encoding_ops::kernels::interpolation
