// The totals come first, and each tap's weight is divided by the total at its place. Every mode is
// then a plain scatter, and the input's gradient a plain gather.
#include "kernels/core/cpu/stencil.h"
#include "kernels/interpolation/cpu/landing.h"
#include "kernels/interpolation/splat.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace cpu;

// One corner of a vector of pixels.
template <typename Pack>
struct Target {
  IntsOf<Pack> place;  // in the frame, even where the corner does not count
  Pack total;          // 1 if there are no totals
  Pack counts;         // 0 or 1

  [[nodiscard]] Pack select(const Pack& value) const {
    return if_greater(counts, 0, value, Pack(0));
  }
};

// A vector of pixels.
template <typename Pack>
struct Splat {
  using Real = Pack::Scalar;

  Landing<Pack> landing;
  Pack mass;
  Frames frames;
  const Real* totals;  // of this image, or null

  [[nodiscard]] Target<Pack> target(int corner) const {
    using Ints = IntsOf<Pack>;
    const Ints row = landing.y.cell + corner / 2;
    const Ints column = landing.x.cell + corner % 2;
    const Ints margin =
        min(min(row + 1, frames.height - row), min(column + 1, frames.width - column));
    const Pack in_frame = landing.select(if_greater(margin, 0, Pack(1), Pack(0)));
    const Ints place = landing.clamped_place(corner / 2, corner % 2, frames);
    if (totals == nullptr) return {place, 1, in_frame};
    const Pack total = gather(totals, place);
    return {place, total, if_nonpositive(max(total, -total), 0, in_frame)};
  }

  [[nodiscard]] Pack weight(int corner, const Target<Pack>& at) const {
    return mass * landing.weight(corner) / at.total;
  }
};

template <typename Real>
class Splats {
 public:
  Splats(const CpuContext& context, const SplatInputs<Real>& inputs, const Real* totals)
      : context_(context),
        inputs_(inputs),
        totals_(totals),
        frames_(Frames::of(inputs.flow)),
        domain_(Domain<Real>::from(-1, frames_.height, frames_.width)) {}

  // With `factors`, of shape (B, 4, H, W), each weight is multiplied by its own.
  [[nodiscard]] Stencil<Real> stencil(const View<Real, 4>& factors = {}) const {
    const auto locate = [this, factors](const Run& run, TapTable<Real> table) {
      const bool scaled = static_cast<bool>(factors);
      if (scaled) run.load(context_, factors, {0, 4}, table.weights);
      for_each(run, [table, scaled]<typename Pack>(const Splat<Pack>& splat, int64_t i) {
        unrolled<4>([&](int corner) {
          const Target<Pack> at = splat.target(corner);
          Real* const weights = table.weights[corner] + i;
          const Pack weight = splat.weight(corner, at);
          at.select(scaled ? weight * Pack::load(weights) : weight).store(weights);
          if_greater(at.counts, 0, at.place, IntsOf<Pack>(kNowhere))
              .store(table.places[corner] + i);
        });
      });
    };
    return {.taps = 4, .locate = locate, .reach = [this](const Run& run) {
              return corner_rows(context_, run, inputs_.flow);
            }};
  }

  // `dots` are those of each pixel with the incoming gradient at its corners. `output_dots` has
  // those of the output with it, for this image, or is null for kSum.
  void write_gradients(const Run& run, Matrix<Real> dots, const Real* output_dots,
                       const SplatGradients<Real>& gradients) const {
    RunValues<Real, 2> of_flow;
    RunValues<Real, 1> of_metric;
    const bool is_soft = inputs_.mode == SplatMode::kSoft;
    for_each(run, [&, dots, output_dots]<typename Pack>(const Splat<Pack>& splat, int64_t i) {
      Pack of_weight[4];  // the bilinear one
      Pack metric_sum = 0;
      unrolled<4>([&](int corner) {
        const Target<Pack> at = splat.target(corner);
        Pack dot = Pack::load(dots[corner] + i);
        if (output_dots != nullptr) dot = dot - gather(output_dots, at.place);
        of_weight[corner] = at.select(dot * (splat.mass / at.total));
        const Pack of_mass = is_soft ? of_weight[corner] : at.select(dot / at.total);
        metric_sum = multiply_add(splat.landing.weight(corner), of_mass, metric_sum);
      });
      splat.landing.slope_x(of_weight).store(of_flow[0] + i);
      splat.landing.slope_y(of_weight).store(of_flow[1] + i);
      metric_sum.store(of_metric[0] + i);
    });
    of_flow.store(context_, run, gradients.of_flow);
    of_metric.store(context_, run, gradients.of_metric);
  }

 private:
  // Calls visit(splat, index in the run).
  template <typename Visit>
  void for_each(const Run& run, const Visit& visit) const {
    RunValues<Real, 1> metric;
    metric.load(context_, run, inputs_.metric);
    const Real* const totals = totals_ ? totals_ + run.image * frames_.pixels() : nullptr;
    const auto with_mass = [&metric, totals, visit, mode = inputs_.mode,
                            frames = frames_]<typename Pack>(const Landing<Pack>& at, int64_t i) {
      Pack mass = 1;
      if (mode == SplatMode::kLinear) mass = Pack::load(metric[0] + i);
      if (mode == SplatMode::kSoft) mass = exp(Pack::load(metric[0] + i));
      visit(Splat<Pack>{at, mass, frames, totals}, i);
    };
    for_each_landing(context_, run, inputs_.flow, domain_, with_mass);
  }

  const CpuContext& context_;
  const SplatInputs<Real>& inputs_;
  const Real* totals_;
  Frames frames_;
  Domain<Real> domain_;
};

}  // namespace

template <typename Real>
void splat(const CpuContext& context, const SplatInputs<Real>& inputs, const AnyMap<Real>& output,
           const View<Real, 4>& totals) {
  const Sampler<Real> sampler(context, Frames::of(inputs.input), inputs.input.size(1));
  if (totals) sampler.scatter(Splats<Real>(context, inputs, nullptr).stencil(), {}, totals);
  sampler.scatter(Splats(context, inputs, totals.data).stencil(), inputs.input, output);
}

template <typename Real>
void splat_backward(const CpuContext& context, const SplatInputs<Real>& inputs,
                    const View<const Real, 4>& totals, const SplatGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.input);
  const Sampler<Real> sampler(context, frames, inputs.input.size(1));
  const Splats splats(context, inputs, totals.data);
  const auto gather = [&](const AnyMap<const Real>& partner, const auto& use_dots) {
    sampler.gather(splats.stencil(), gradients.of_output, {gradients.of_input, partner, use_dots});
  };
  if (!gradients.of_flow && !gradients.of_metric) return gather({}, nullptr);
  if (!totals) {
    return gather(inputs.input, [&](const Run& run, Matrix<Real> dots) {
      splats.write_gradients(run, dots, nullptr, gradients);
    });
  }

  // The output is a weighted sum of pixels, so its dot products are the same sum of theirs. That
  // spares keeping the output, which in 16 bits would be too coarse anyway.
  const View<Real, 4> all_dots = frames.scratch<Real>(context, 4);
  const View<Real, 4> output_dots = frames.scratch<Real>(context, 1);
  gather(inputs.input,
         [&](const Run& run, Matrix<Real> dots) { run.store(context, dots, all_dots, {0, 4}); });
  sampler.scatter(splats.stencil(all_dots), {}, output_dots);
  share_runs(context, frames, 16, [&](const Run& run) {
    RunValues<Real, 4> dots;
    dots.load(context, run, all_dots);
    splats.write_gradients(run, dots.all(), &output_dots(run.image, 0, 0, 0), gradients);
  });
}

#define INSTANTIATE(Real)                                                               \
  template void splat(const CpuContext&, const SplatInputs<Real>&, const AnyMap<Real>&, \
                      const View<Real, 4>&);                                            \
  template void splat_backward(const CpuContext&, const SplatInputs<Real>&,             \
                               const View<const Real, 4>&, const SplatGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
