// The projections on the CPU; projection.h says what they compute.
//
// Forward is a scatter without atomics. A thread owns a band of target rows, and passes each run of
// source pixels that can reach it to a reducer (cpu/reducers.h). Sources thus arrive in pixel order
// with any number of threads. The mean's backward is a gather, with a source pixel in each lane.
#include "kernels/core/cpu/sources.h"
#include "kernels/interpolation/cpu/holes.h"
#include "kernels/interpolation/cpu/reducers.h"
#include "kernels/interpolation/projection.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace cpu;

// Divides the output's gradient by the total weight, in place, and zeroes it at holes. If `grad`
// has a third channel, that gets grad . output / total, for the weights' gradient.
template <typename Real>
void normalize_gradient(const CpuContext& context, const Run& run,
                        const View<const Real, 4>& output, const View<const Real, 4>& totals,
                        const View<Real, 4>& grad) {
  RunValues<Real, 3> values;
  run.load(context, grad, {0, 2}, values.all());
  const bool with_output = grad.sizes[1] == 3;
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
  run.store(context, values.all(), grad, {0, grad.sizes[1]});
}

// Adds to each pixel of a row its right neighbour, or to the last one itself. A source then gathers
// two values instead of its four corners.
template <typename Real>
void sum_pairs(const CpuContext& context, Matrix<Real> row, int64_t channels, int64_t width) {
  add_matrix(context, row.from(0, 1), row, channels, width - 1);
  for (int64_t c = 0; c < channels; ++c) row(c, width - 1) *= 2;
}

// With g = grad_output / total, and sums over a source's four corners q:
//
//   grad_flow = -w * sum_q g(q)        grad_weight = -sum_q g(q) . (flow + output(q))
template <typename Real>
void write_mean_gradients(const CpuContext& context, const Run& run,
                          const ProjectionInputs<Real>& inputs, const View<Real, 4>& pair_sums,
                          const ProjectionGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.flow);
  const auto domain = Domain<Real>::inside(frames.height, frames.width);
  const RunValues<Real, 1> weights = load_weights(context, inputs, run);
  RunValues<Real, 2> grad_flow;
  RunValues<Real, 1> grad_weights;
  const auto visit = [&]<typename Vec>(const Motion<Vec>& motion, int64_t i) {
    const Landing landing(motion, domain);
    const auto minus_corner_sum = [&](int channel) {
      const Real* const plane = &pair_sums(run.image, channel, 0, 0);
      Vec sum = 0;
      unrolled<2>(
          [&](int down) { sum = sum - gather(plane, landing.clamped_place(down, 0, frames)); });
      return sum;
    };
    const Vec u = minus_corner_sum(0);
    const Vec v = minus_corner_sum(1);
    const Vec weight = Vec::load(weights[0] + i);
    landing.select(weight * u).store(grad_flow[0] + i);
    landing.select(weight * v).store(grad_flow[1] + i);
    if (!gradients.of_inv_depth) return;
    landing.select(u * motion.u + v * motion.v + minus_corner_sum(2)).store(grad_weights[0] + i);
  };
  for_each_motion<Real>(context, run, inputs.flow, visit);
  grad_flow.store(context, run, gradients.of_flow);
  grad_weights.store(context, run, gradients.of_inv_depth);
}

// Gives each winner minus its target's gradient. A source wins at most one target, so no two
// threads write the same value. `grad_flow` is dense.
template <typename Real>
void scatter_to_winners(const CpuContext& context, const View<const int32_t, 4>& winners,
                        const AnyMap<const Real>& grad, const AnyMap<Real>& grad_flow) {
  const Frames frames = Frames::of(grad_flow);
  RunValues<Real, 2> zeros;
  parallel_runs(context, frames, 1, [&](const Run& run) { zeros.store(context, run, grad_flow); });
  parallel_runs(context, frames, 4, [&](const Run& run) {
    RunValues<Real, 2> values;
    values.load(context, run, grad);
    const int32_t* const own_winners = run.part_of(winners).data;
    Run{run.image, 0, 0, 0}.with_part_of(grad_flow, [&]<typename T>(Matrix<T> image) {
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
  const auto z_buffer = kNearest ? frames.scratch<Real>(context, 1) : View<Real, 4>{};
  const Sources sources(context, frames, images, kMaxRunLength,
                        [&](const Run& run) { return corner_rows(context, run, inputs.flow); });
  parallel_rows(context, images, frames.height, cost_of(12, frames.width), [&] {
    return [&](int64_t image, Span rows) {
      const auto reduce = [&](auto& reducer) {
        sources.for_each(image, rows, [&](const Run& run) {
          reducer.add_run(run, SourcePixels(context, inputs, run));
        });
      };
      if constexpr (kNearest) {
        const ZBufferReducer reducer(output, support, z_buffer, image, rows);
        reduce(reducer);
      } else {
        MeanReducer reducer(context, output, support, image, rows);
        reduce(reducer);
        reducer.finish();
      }
    };
  });
  if (inputs.fill_holes) HoleFiller(context, frames, support).fill(output);
}

template <typename Real, typename Support>
void project_backward(const CpuContext& context, const ProjectionInputs<Real>& inputs,
                      const View<const Real, 4>& output, const View<const Support, 4>& support,
                      const ProjectionGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.flow);
  const auto unfilled_gradient = [&] {
    const View<Real, 4> copy = frames.scratch<Real>(context, gradients.of_inv_depth ? 3 : 2);
    parallel_runs(context, frames, 2, [&](const Run& run) {
      run.load(context, gradients.of_output, {0, 2}, run.part_of(copy));
    });
    if (inputs.fill_holes) HoleFiller(context, frames, support).fill_backward(copy);
    return copy;
  };
  if constexpr (std::is_integral_v<Support>) {
    scatter_to_winners<Real>(
        context, support, inputs.fill_holes ? unfilled_gradient().as_const() : gradients.of_output,
        gradients.of_flow);
  } else {
    const View<Real, 4> grad = unfilled_gradient();
    parallel_runs(context, frames, 4, [&](const Run& run) {
      normalize_gradient(context, run, output, support, grad);
      if (run.x + run.size < frames.width) return;
      for (int64_t y = run.y, end = run.rows().end; y < end; ++y) {
        sum_pairs(context, image_row(grad, run.image, y), grad.sizes[1], frames.width);
      }
    });
    parallel_runs(context, frames, 12, [&](const Run& run) {
      write_mean_gradients(context, run, inputs, grad, gradients);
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
