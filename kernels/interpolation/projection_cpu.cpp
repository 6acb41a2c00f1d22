#include "kernels/core/cpu/sources.h"
#include "kernels/interpolation/cpu/elections.h"
#include "kernels/interpolation/cpu/holes.h"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace cpu;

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
    for_each_vector<Real>(context, run.size, [&]<typename Vec>(int64_t i) {
      const auto product = [&](int c) {
        return Vec::load(values[c] + i) * Vec::load(means[c] + i);
      };
      (product(0) + product(1)).store(values[2] + i);
    });
  }
  RunValues<Real, 1> own_totals;
  own_totals.load(context, run, totals);
  for_each_vector<Real>(context, run.size, [&]<typename Vec>(int64_t i) {
    const Vec total = Vec::load(own_totals[0] + i);
    unrolled<3>([&](int c) {
      if_nonpositive(total, 0, Vec::load(values[c] + i) / total).store(values[c] + i);
    });
  });
  run.store(context, values.all(), incoming, {0, incoming.sizes[1]});
}

// Each pixel of a row takes its right neighbour, or at the end itself again. That halves the
// gathers.
template <typename Real>
void sum_pairs(const CpuContext& context, Matrix<Real> row, int64_t channels, int64_t width) {
  add_matrix(context, row.from(0, 1), row, channels, width - 1);
  for (int64_t c = 0; c < channels; ++c) row(c, width - 1) *= 2;
}

template <typename Real>
void write_mean_gradients(const CpuContext& context, const Run& run,
                          const ProjectionInputs<Real>& inputs, const View<Real, 4>& weighed,
                          const ProjectionGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.flow);
  const auto domain = Domain<Real>::inside(frames.height, frames.width);
  const RunValues<Real, 1> weights = weights_of(context, inputs, run);
  RunValues<Real, 2> of_flow;
  RunValues<Real, 1> of_weights;
  const auto visit = [&]<typename Vec>(const Motion<Vec>& motion, int64_t i) {
    const Landing landing(motion, domain);
    const auto sum_of_votes = [&](int channel) {
      const Real* const plane = &weighed(run.image, channel, 0, 0);
      Vec sum = 0;
      unrolled<2>(
          [&](int down) { sum = sum - gather(plane, landing.clamped_place(down, 0, frames)); });
      return sum;
    };
    const Vec u = sum_of_votes(0);
    const Vec v = sum_of_votes(1);
    const Vec weight = Vec::load(weights[0] + i);
    landing.select(weight * u).store(of_flow[0] + i);
    landing.select(weight * v).store(of_flow[1] + i);
    if (!gradients.of_inv_depth) return;
    landing.select(u * motion.u + v * motion.v + sum_of_votes(2)).store(of_weights[0] + i);
  };
  for_each_motion<Real>(context, run, inputs.flow, visit);
  of_flow.store(context, run, gradients.of_flow);
  of_weights.store(context, run, gradients.of_inv_depth);
}

// A pixel wins one place at most, so no two threads write the same value. `of_flow` is dense.
template <typename Real>
void credit_winners(const CpuContext& context, const View<const int32_t, 4>& winners,
                    const AnyMap<const Real>& incoming, const AnyMap<Real>& of_flow) {
  const Frames frames = Frames::of(of_flow);
  RunValues<Real, 2> zeros;
  parallel_runs(context, frames, 1, [&](const Run& run) { zeros.store(context, run, of_flow); });
  parallel_runs(context, frames, 4, [&](const Run& run) {
    RunValues<Real, 2> values;
    values.load(context, run, incoming);
    const int32_t* const own_winners = run.part_of(winners).data;
    Run{run.image, 0, 0, 0}.with_part_of(of_flow, [&]<typename T>(Matrix<T> image) {
      const Span places{0, frames.pixels()};
      for (int64_t i = 0; i < run.size; ++i) {
        if (!places.contains(own_winners[i])) continue;
        unrolled<2>([&](int c) { image(c, own_winners[i]) = narrow<T>(-values[c][i]); });
      }
    });
  });
}

}  // namespace

template <typename Real, typename Support>
void project(const CpuContext& context, const ProjectionInputs<Real>& inputs,
             const View<Real, 4>& output, const View<Support, 4>& support) {
  constexpr bool kNearest = std::is_integral_v<Support>;
  const Frames frames = Frames::of(inputs.flow);
  const Span images{0, frames.count};
  const auto to_beat = kNearest ? frames.scratch<Real>(context, 1) : View<Real, 4>{};
  const Sources sources(context, frames, images, kMaxRunLength,
                        [&](const Run& run) { return corner_rows(context, run, inputs.flow); });
  parallel_rows(context, images, frames.height, cost_of(12, frames.width), [&] {
    return [&](int64_t image, Span rows) {
      const auto hold = [&](auto& election) {
        sources.for_each(image, rows, [&](const Run& run) {
          election.count(run, Voters(context, inputs, run));
        });
      };
      if constexpr (kNearest) {
        const Nearest election(output, support, to_beat, image, rows);
        hold(election);
      } else {
        Mean election(context, output, support, image, rows);
        hold(election);
        election.finish();
      }
    };
  });
  if (inputs.fill_holes) Holes(context, frames, support).fill(output);
}

template <typename Real, typename Support>
void project_backward(const CpuContext& context, const ProjectionInputs<Real>& inputs,
                      const View<const Real, 4>& output, const View<const Support, 4>& support,
                      const ProjectionGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.flow);
  const auto copy_before_filling = [&] {
    const View<Real, 4> copy = frames.scratch<Real>(context, gradients.of_inv_depth ? 3 : 2);
    parallel_runs(context, frames, 2, [&](const Run& run) {
      run.load(context, gradients.of_output, {0, 2}, run.part_of(copy));
    });
    if (inputs.fill_holes) Holes(context, frames, support).fill_backward(copy);
    return copy;
  };
  if constexpr (std::is_integral_v<Support>) {
    credit_winners<Real>(context, support,
                         inputs.fill_holes ? copy_before_filling().as_const() : gradients.of_output,
                         gradients.of_flow);
  } else {
    const View<Real, 4> incoming = copy_before_filling();
    parallel_runs(context, frames, 4, [&](const Run& run) {
      weigh_incoming(context, run, output, support, incoming);
      if (run.x + run.size < frames.width) return;
      sum_pairs(context, image_row(incoming, run.image, run.y), incoming.sizes[1], frames.width);
    });
    parallel_runs(context, frames, 12, [&](const Run& run) {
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
