// `flow_warp` and `filter_interpolation` on the CPU; warping.h has the formulas.
//
// Each operator only lists the taps of a run of pixels and their weights, with a pixel in each
// lane. The Sampler (core/cpu/stencil.h) does the work on the channels: a gather for the output, a
// scatter for the input's gradient, and each tap's dot product with grad_output, from which
// write_gradients() derives the other gradients.
#include <cmath>

#include "kernels/core/cpu/stencil.h"
#include "kernels/interpolation/cpu/landing.h"
#include "kernels/interpolation/warping.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace cpu;

// `flow_warp`: the four corners, with their bilinear weights.
template <typename Real>
class BilinearTaps {
 public:
  BilinearTaps(const CpuContext& context, const WarpInputs<Real>& inputs)
      : context_(context),
        flow_(inputs.flow),
        frames_(Frames::of(inputs.flow)),
        domain_(Domain<Real>::starting_at(0, frames_.height, frames_.width)) {}

  [[nodiscard]] static int64_t taps() { return 4; }
  [[nodiscard]] Span reach(const Run& run) const { return corner_rows(context_, run, flow_); }

  void locate(const Run& run, TapTable<Real> table, bool with_weights) const {
    for_each(run, [=, frames = frames_](const auto& landing, int64_t i) {
      unrolled<4>([&](int tap) {
        const auto place = landing.clamped_place(tap / 2, tap % 2, frames);
        landing.select(place, kNowhere).store(table.places[tap] + i);
        if (with_weights) landing.weight(tap).store(table.weights[tap] + i);
      });
    });
  }

  void write_gradients(const Run& run, Matrix<Real> dots,
                       const WarpGradients<Real>& gradients) const {
    RunValues<Real, 2> flow_gradient;
    for_each(run, [&flow_gradient, dots]<typename Vec>(const Landing<Vec>& landing, int64_t i) {
      Vec values[4];
      unrolled<4>([&](int tap) { values[tap] = Vec::load(dots[tap] + i); });
      landing.select(landing.slope_x(values)).store(flow_gradient[0] + i);
      landing.select(landing.slope_y(values)).store(flow_gradient[1] + i);
    });
    flow_gradient.store(context_, run, gradients.of_flow);
  }

 private:
  template <typename Visit>
  void for_each(const Run& run, const Visit& visit) const {
    for_each_landing(context_, run, flow_, domain_, visit);
  }

  const CpuContext& context_;
  AnyMap<const Real> flow_;
  Frames frames_;
  Domain<Real> domain_;
};

// `filter_interpolation`: a K x K window. A tap's weight is the filter's value times the bilinear
// weight of the corner in its quadrant.
template <typename Real>
class FilterTaps {
 public:
  FilterTaps(const CpuContext& context, const WarpInputs<Real>& inputs)
      : context_(context),
        inputs_(inputs),
        frames_(Frames::of(inputs.flow)),
        side_(static_cast<int>(std::sqrt(static_cast<double>(inputs.filter.size(1))))),
        domain_(Domain<Real>::inside(frames_.height, frames_.width)),
        flow_range_(Domain<Real>::flow_within_half(frames_.height, frames_.width)) {}

  [[nodiscard]] int64_t taps() const { return inputs_.filter.size(1); }

  [[nodiscard]] Span reach(const Run& run) const {
    const Span rows = corner_rows(context_, run, inputs_.flow);
    return {std::min<int64_t>(rows.begin - side_ / 2, run.y),
            std::max<int64_t>(rows.end + side_ / 2, run.rows().end)};
  }

  // An inactive pixel copies the input: its first tap is the pixel itself, with weight 1.
  void locate(const Run& run, TapTable<Real> table, bool with_weights) const {
    if (with_weights) run.load(context_, inputs_.filter, {0, taps()}, table.weights);
    const auto fill = [=, frames = frames_, side = side_]<typename Vec>(
                          const Landing<Vec>& landing, const Motion<Vec>& motion, int64_t i) {
      const auto own_place = motion.origin + motion.from.row * frames.width +
                             min(motion.from.column, frames.width - 1);
      for_each_tap(side, [&](int64_t tap, int down, int across) {
        const auto place = landing.clamped_place(down, across, frames);
        landing.select(place, tap == 0 ? own_place : kNowhere).store(table.places[tap] + i);
        if (!with_weights) return;
        Real* const weights = table.weights[tap] + i;
        const Vec weight = landing.weight(quadrant(down, across)) * Vec::load(weights);
        landing.select(weight, tap == 0 ? 1 : 0).store(weights);
      });
    };
    for_each(run, fill);
  }

  void write_gradients(const Run& run, Matrix<Real> dots,
                       const WarpGradients<Real>& gradients) const {
    if (gradients.of_flow) write_flow_gradient(run, dots, gradients.of_flow);
    if (!gradients.of_filter) return;
    const auto weigh = [=, side = side_]<typename Vec>(const Landing<Vec>& landing,
                                                       const Motion<Vec>& /*motion*/, int64_t i) {
      for_each_tap(side, [&](int64_t tap, int down, int across) {
        Real* const dot = dots[tap] + i;
        landing.select(landing.weight(quadrant(down, across)) * Vec::load(dot)).store(dot);
      });
    };
    for_each(run, weigh);
    run.store(context_, dots, gradients.of_filter, {0, taps()});
  }

 private:
  static int quadrant(int down, int across) { return (down > 0 ? 2 : 0) + (across > 0 ? 1 : 0); }

  // Calls visit(tap, its offsets from the first corner).
  template <typename Visit>
  static void for_each_tap(int side, const Visit& visit) {
    const int first = 1 - side / 2;
    int64_t tap = 0;
    for (int down = first; down < first + side; ++down) {
      for (int across = first; across < first + side; ++across) visit(tap++, down, across);
    }
  }

  void write_flow_gradient(const Run& run, Matrix<Real> dots, const AnyMap<Real>& grad_flow) const {
    RunValues<Real, 4> quadrants;
    RunValues<Real, 1> filter;
    for_each_tap(side_, [&](int64_t tap, int down, int across) {
      run.load(context_, inputs_.filter, {tap, tap + 1}, filter.all());
      const Real* const dot = dots[tap];
      Real* const sum = quadrants[quadrant(down, across)];
      for_each_vector<Real>(context_, run.size, [&filter, dot, sum]<typename Vec>(int64_t i) {
        multiply_add(Vec::load(filter[0] + i), Vec::load(dot + i), Vec::load(sum + i))
            .store(sum + i);
      });
    });
    RunValues<Real, 2> flow_gradient;
    for_each(run, [&]<typename Vec>(const Landing<Vec>& landing, const Motion<Vec>& /*motion*/,
                                    int64_t i) {
      Vec values[4];
      unrolled<4>([&](int corner) { values[corner] = Vec::load(quadrants[corner] + i); });
      landing.select(landing.slope_x(values)).store(flow_gradient[0] + i);
      landing.select(landing.slope_y(values)).store(flow_gradient[1] + i);
    });
    flow_gradient.store(context_, run, grad_flow);
  }

  // Calls visit(landing, motion, index in the run).
  template <typename Visit>
  void for_each(const Run& run, const Visit& visit) const {
    for_each_motion<Real>(
        context_, run, inputs_.flow,
        [domain = domain_, flow_range = flow_range_, visit](const auto& motion, int64_t i) {
          Landing landing(motion, domain);
          landing.require(motion.u, flow_range.x);
          landing.require(motion.v, flow_range.y);
          visit(landing, motion, i);
        });
  }

  const CpuContext& context_;
  const WarpInputs<Real>& inputs_;
  Frames frames_;
  int side_;
  Domain<Real> domain_;
  Domain<Real> flow_range_;  // bounds the flow, not where it lands
};

template <typename Real, typename Taps>
Stencil<Real> stencil_of(const Taps& taps, bool with_weights) {
  return {.taps = taps.taps(),
          .locate = [&taps, with_weights](
                        const Run& run,
                        const TapTable<Real>& table) { taps.locate(run, table, with_weights); },
          .reach = [&taps](const Run& run) { return taps.reach(run); },
          .takes_stacks = true};
}

// Calls use(sampler, BilinearTaps or FilterTaps).
template <typename Real, typename Use>
void with_taps(const CpuContext& context, const WarpInputs<Real>& inputs, const Use& use) {
  const Sampler<Real> sampler(context, Frames::of(inputs.input), inputs.input.size(1));
  inputs.filter ? use(sampler, FilterTaps(context, inputs))
                : use(sampler, BilinearTaps(context, inputs));
}

}  // namespace

template <typename Real>
void warp(const CpuContext& context, const WarpInputs<Real>& inputs, const AnyMap<Real>& output) {
  with_taps(context, inputs, [&](const Sampler<Real>& sampler, const auto& taps) {
    sampler.gather(stencil_of<Real>(taps, /*with_weights=*/true), inputs.input, {.sums = output});
  });
}

template <typename Real>
void warp_backward(const CpuContext& context, const WarpInputs<Real>& inputs,
                   const WarpGradients<Real>& gradients) {
  with_taps(context, inputs, [&](const Sampler<Real>& sampler, const auto& taps) {
    if (gradients.of_flow || gradients.of_filter) {
      const auto use_dots = [&](const Run& run, Matrix<Real> dots) {
        taps.write_gradients(run, dots, gradients);
      };
      sampler.gather(stencil_of<Real>(taps, /*with_weights=*/false), inputs.input,
                     {.partner = gradients.of_output, .use_dots = use_dots});
    }
    if (gradients.of_input) {
      sampler.scatter(stencil_of<Real>(taps, /*with_weights=*/true), gradients.of_output,
                      gradients.of_input);
    }
  });
}

#define INSTANTIATE(Real)                                                              \
  template void warp(const CpuContext&, const WarpInputs<Real>&, const AnyMap<Real>&); \
  template void warp_backward(const CpuContext&, const WarpInputs<Real>&,              \
                              const WarpGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
