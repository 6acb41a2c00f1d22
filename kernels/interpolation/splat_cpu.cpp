// `softsplat` on the CPU; splat.h has the formulas.
//
// SplatTaps lists the four corners of a run of source pixels and their weights, with a pixel in
// each lane. The Sampler (core/cpu/stencil.h) does the scatters and gathers. Forward scatters
// twice: the masses for the totals, and then the input with normalized weights.
#include <atomic>
#include <limits>
#include <span>

#include "kernels/core/cpu/sources.h"
#include "kernels/core/cpu/stencil.h"
#include "kernels/interpolation/cpu/landing.h"
#include "kernels/interpolation/splat.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace cpu;

// The targets of a vector of source pixels, at one of their corners.
template <typename Vec>
struct Target {
  IntsOf<Vec> place;  // in the frame, even where the corner is not valid
  Vec mass;
  Vec total;     // 1 if there are no totals
  Vec is_valid;  // 0 or 1

  [[nodiscard]] Vec select(const Vec& value) const {
    return if_greater(is_valid, 0, value, Vec(0));
  }
};

// A vector of source pixels.
template <typename Vec>
struct SourceSplat {
  using Real = Vec::Scalar;

  Landing<Vec> landing;
  Vec metric;  // the mass itself, unless there are maxima
  Frames frames;
  // Of this image, or null.
  const Real* totals;
  const Real* maxima;

  [[nodiscard]] Target<Vec> target(int corner) const {
    using Ints = IntsOf<Vec>;
    const Ints row = landing.y.cell + corner / 2;
    const Ints column = landing.x.cell + corner % 2;
    const Ints margin =
        min(min(row + 1, frames.height - row), min(column + 1, frames.width - column));
    const Vec in_frame = landing.select(if_greater(margin, 0, Vec(1), Vec(0)));
    const Ints place = landing.clamped_place(corner / 2, corner % 2, frames);
    const Vec mass = maxima == nullptr ? metric : shifted_mass(gather(maxima, place));
    if (totals == nullptr) return {place, mass, 1, in_frame};
    const Vec total = gather(totals, place);
    return {place, mass, total, if_nonpositive(max(total, -total), 0, in_frame)};
  }

  [[nodiscard]] Vec shifted_mass(const Vec& maximum) const {
    return exp(min(kMaxExponent<Real>, metric - maximum));
  }

  [[nodiscard]] Vec weight(int corner, const Target<Vec>& at) const {
    return at.mass * landing.weight(corner) / at.total;
  }
};

// Whether any metric is beyond kSafeMetric. Usually none is, so the pass that finds the maxima is
// skipped, and a source needs one exp() instead of one for each corner.
template <typename Real>
bool needs_maxima(const CpuContext& context, const SplatInputs<Real>& inputs) {
  if (inputs.mode != SplatMode::kSoft) return false;
  std::atomic<bool> found = false;
  parallel_runs(context, Frames::of(inputs.metric), 1, [&](const Run& run) {
    if (found.load(std::memory_order_relaxed)) return;
    RunValues<Real, 1> metric;
    metric.load(context, run, inputs.metric);
    for_each_vector<Real>(context, run.size, [&]<typename Vec>(int64_t i) {
      const Vec values = Vec::load(metric[0] + i);
      if (any_greater(max(values, -values), Vec(kSafeMetric))) found = true;
    });
  });
  return found;
}

template <typename Real>
class SplatTaps {
 public:
  SplatTaps(const CpuContext& context, const SplatInputs<Real>& inputs,
            const View<const Real, 4>& totals, const View<const Real, 4>& maxima)
      : context_(context),
        inputs_(inputs),
        totals_(totals),
        maxima_(maxima),
        frames_(Frames::of(inputs.flow)),
        domain_(Domain<Real>::starting_at(-1, frames_.height, frames_.width)) {}

  // If `factors` is present, it is (B, 4, H, W) and multiplies the weight of each corner.
  [[nodiscard]] Stencil<Real> stencil(const View<Real, 4>& factors = {}) const {
    const auto locate = [this, factors](const Run& run, TapTable<Real> table) {
      const bool scaled = static_cast<bool>(factors);
      if (scaled) run.load(context_, factors, {0, 4}, table.weights);
      for_each(run, [table, scaled]<typename Vec>(const SourceSplat<Vec>& splat, int64_t i) {
        unrolled<4>([&](int corner) {
          const Target<Vec> at = splat.target(corner);
          Real* const weights = table.weights[corner] + i;
          const Vec weight = splat.weight(corner, at);
          at.select(scaled ? weight * Vec::load(weights) : weight).store(weights);
          if_greater(at.is_valid, 0, at.place, IntsOf<Vec>(kNowhere))
              .store(table.places[corner] + i);
        });
      });
    };
    return {.taps = 4, .locate = locate, .reach = [this](const Run& run) {
              return corner_rows(context_, run, inputs_.flow);
            }};
  }

  void find_maxima(const View<Real, 4>& maxima) const {
    constexpr Real kNone = -std::numeric_limits<Real>::infinity();
    const Span images{0, frames_.count};
    const Sources sources(context_, frames_, images, kMaxRunLength,
                          [&](const Run& run) { return corner_rows(context_, run, inputs_.flow); });
    parallel_rows(context_, images, frames_.height, cost_of(4, frames_.width), [&] {
      return [&](int64_t image, Span rows) {
        Real* const plane = &maxima(image, 0, 0, 0);
        const Span owned{rows.begin * frames_.width, rows.end * frames_.width};
        const std::span<Real> values(plane + owned.begin, plane + owned.end);
        std::ranges::fill(values, kNone);
        sources.for_each(image, rows, [&](const Run& run) { update_maxima(run, plane, owned); });
        // A safe maximum becomes 0, which gives the masses that skipping this pass would. The whole
        // batch decides whether the pass runs, and an image's result must not depend on that.
        for (Real& value : values) {
          value = value == kNone || std::abs(value) <= kSafeMetric ? 0 : value;
        }
      };
    });
  }

  // `dots` has grad_output(q) . input(p) for each corner q of each source p. `output_dots` has
  // grad_output(q) . output(q) for the whole image, or is null for kSum.
  void write_gradients(const Run& run, Matrix<Real> dots, const Real* output_dots,
                       const SplatGradients<Real>& gradients) const {
    RunValues<Real, 2> grad_flow;
    RunValues<Real, 1> grad_metric;
    const bool is_soft = inputs_.mode == SplatMode::kSoft;
    for_each(run, [&, dots, output_dots]<typename Vec>(const SourceSplat<Vec>& splat, int64_t i) {
      Vec grad_weight[4];  // of the bilinear weights
      Vec metric_sum = 0;
      unrolled<4>([&](int corner) {
        const Target<Vec> at = splat.target(corner);
        Vec dot = Vec::load(dots[corner] + i);
        if (output_dots != nullptr) dot = dot - gather(output_dots, at.place);
        const Vec ratio = at.mass / at.total;
        grad_weight[corner] = at.select(dot * (is_soft ? min(kMaxRatio<Real>, ratio) : ratio));
        const Vec grad_mass = is_soft ? grad_weight[corner] : at.select(dot / at.total);
        metric_sum = multiply_add(splat.landing.weight(corner), grad_mass, metric_sum);
      });
      splat.landing.slope_x(grad_weight).store(grad_flow[0] + i);
      splat.landing.slope_y(grad_weight).store(grad_flow[1] + i);
      metric_sum.store(grad_metric[0] + i);
    });
    grad_flow.store(context_, run, gradients.of_flow);
    grad_metric.store(context_, run, gradients.of_metric);
  }

 private:
  void update_maxima(const Run& run, Real* maxima, Span owned) const {
    RunValues<int32_t, 4> places;
    const auto locate = [&places, frames = frames_]<typename Vec>(const Landing<Vec>& landing,
                                                                  int64_t i) {
      unrolled<4>([&](int corner) {
        const Target<Vec> at =
            SourceSplat<Vec>{landing, 1, frames, nullptr, nullptr}.target(corner);
        if_greater(at.select(landing.weight(corner)), 0, at.place, IntsOf<Vec>(kNowhere))
            .store(places[corner] + i);
      });
    };
    for_each_landing(context_, run, inputs_.flow, domain_, locate);
    RunValues<Real, 1> metric;
    metric.load(context_, run, inputs_.metric);
    // Corner by corner, so that consecutive updates seldom hit one address and wait for a store.
    for (int corner = 0; corner < 4; ++corner) {
      for (int64_t i = 0; i < run.size; ++i) {
        const int64_t place = places[corner][i];
        if (owned.contains(place)) maxima[place] = std::max(maxima[place], metric[0][i]);
      }
    }
  }

  // Calls visit(splat, index in the run).
  template <typename Visit>
  void for_each(const Run& run, const Visit& visit) const {
    RunValues<Real, 1> metric;
    metric.load(context_, run, inputs_.metric);
    const auto plane = [&](const View<const Real, 4>& map) {
      return map ? &map(run.image, 0, 0, 0) : nullptr;
    };
    const auto with_metric = [&metric, visit, mode = inputs_.mode, frames = frames_,
                              totals = plane(totals_), maxima = plane(maxima_)]<typename Vec>(
                                 const Landing<Vec>& at, int64_t i) {
      Vec own = 1;
      if (mode == SplatMode::kLinear || mode == SplatMode::kSoft) own = Vec::load(metric[0] + i);
      if (mode == SplatMode::kSoft && maxima == nullptr) own = exp(own);
      visit(SourceSplat<Vec>{at, own, frames, totals, maxima}, i);
    };
    for_each_landing(context_, run, inputs_.flow, domain_, with_metric);
  }

  const CpuContext& context_;
  const SplatInputs<Real>& inputs_;
  View<const Real, 4> totals_;
  View<const Real, 4> maxima_;
  Frames frames_;
  Domain<Real> domain_;
};

}  // namespace

template <typename Real>
void splat(const CpuContext& context, const SplatInputs<Real>& inputs, const AnyMap<Real>& output,
           const View<Real, 4>& totals) {
  const View<Real, 4> masses = one_channel(totals, kMassChannel);
  View<Real, 4> maxima = one_channel(totals, kMaximumChannel);
  const Frames frames = Frames::of(inputs.input);
  if (needs_maxima(context, inputs)) {
    SplatTaps<Real>(context, inputs, {}, {}).find_maxima(maxima);
  } else if (maxima) {
    RunValues<Real, 1> zeros;
    parallel_runs(context, frames, 1, [&](const Run& run) { zeros.store(context, run, maxima); });
    maxima = {};
  }
  const Sampler<Real> sampler(context, frames, inputs.input.size(1));
  const SplatTaps<Real> unnormalized(context, inputs, {}, maxima.as_const());
  const SplatTaps<Real> normalized(context, inputs, masses.as_const(), maxima.as_const());
  if (masses) sampler.scatter(unnormalized.stencil(), {}, masses);
  sampler.scatter(normalized.stencil(), inputs.input, output);
}

template <typename Real>
void splat_backward(const CpuContext& context, const SplatInputs<Real>& inputs,
                    const View<const Real, 4>& totals, const SplatGradients<Real>& gradients) {
  const Frames frames = Frames::of(inputs.input);
  const Sampler<Real> sampler(context, frames, inputs.input.size(1));
  const auto maxima =
      needs_maxima(context, inputs) ? one_channel(totals, kMaximumChannel) : View<const Real, 4>{};
  const SplatTaps taps(context, inputs, one_channel(totals, kMassChannel), maxima);
  const auto gather = [&](const AnyMap<const Real>& partner, const auto& use_dots) {
    sampler.gather(taps.stencil(), gradients.of_output, {gradients.of_input, partner, use_dots});
  };
  if (!gradients.of_flow && !gradients.of_metric) return gather({}, nullptr);
  if (!totals) {
    return gather(inputs.input, [&](const Run& run, Matrix<Real> dots) {
      taps.write_gradients(run, dots, nullptr, gradients);
    });
  }

  // Scattering the sources' dot products gives the output's (see splat.h).
  const View<Real, 4> all_dots = frames.scratch<Real>(context, 4);
  const View<Real, 4> output_dots = frames.scratch<Real>(context, 1);
  gather(inputs.input,
         [&](const Run& run, Matrix<Real> dots) { run.store(context, dots, all_dots, {0, 4}); });
  sampler.scatter(taps.stencil(all_dots), {}, output_dots);
  parallel_runs(context, frames, 16, [&](const Run& run) {
    RunValues<Real, 4> dots;
    dots.load(context, run, all_dots);
    taps.write_gradients(run, dots.all(), &output_dots(run.image, 0, 0, 0), gradients);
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
