// `separable_conv_flow` on the CPU; centroid.h has the formula. A thread owns a band of rows, and
// the lanes of a vector are adjacent pixels.
#include <array>
#include <span>

#include "kernels/core/cpu/run.h"
#include "kernels/interpolation/centroid.h"

namespace encoding_ops::kernels::interpolation {
namespace {

constexpr int kTapsPerPass = 8;
constexpr size_t kRunsPerGroup = 16;
using RunGroup = std::span<const Run>;
enum Moment : uint8_t { kMean, kSum };

Span moments_of(int64_t axis) { return {2 * axis, 2 * axis + 2}; }

template <typename Vec>
Vec if_has_centroid(const Vec& sum, const Vec& then, const Vec& otherwise) {
  return if_greater(max(sum, -sum), 0, then, otherwise);
}

// Calls visit(group of consecutive runs) over all frames, on all threads. Going through a whole
// group for a few taps at a time gives the hardware prefetcher a few long streams instead of many
// short ones. Each thread calls make_visitor() once, to set up its buffers.
template <typename MakeVisitor>
void parallel_run_groups(const CpuContext& context, const Frames& frames, double cost,
                         const MakeVisitor& make_visitor) {
  const int64_t stack = frames.images_per_run(kMaxRunLength);
  parallel_stacks(context, frames, {0, frames.count}, stack, cost, [&] {
    return [&, visit = make_visitor()](int64_t image, Span rows) mutable {
      Run runs[kRunsPerGroup];
      size_t count = 0;
      for_each_run(image, rows, frames, kMaxRunLength, [&](const Run& run) {
        if (count == kRunsPerGroup) visit(RunGroup(runs, std::exchange(count, 0)));
        runs[count++] = run;
      });
      visit(RunGroup(runs, count));
    };
  });
}

// Adds some taps to a run's moments. After the filter's last tap, it divides the first moment by
// the sum, which gives the mean.
template <typename Real>
void add_taps(const CpuContext& context, const Run& run, const AnyMap<const Real>& filter,
              Span taps, RunValues<Real, kTapsPerPass>& weights, RunValues<Real, 2>& moments) {
  run.load(context, filter, taps, weights.all());
  const bool is_last = taps.end == filter.size(1);
  for_each_vector<Real>(context, run.size, [&, taps, is_last]<typename Vec>(int64_t x) {
    Vec first = taps.begin == 0 ? 0 : Vec::load(moments[kMean] + x);
    Vec sum = taps.begin == 0 ? 0 : Vec::load(moments[kSum] + x);
    Vec tap = static_cast<Real>(taps.begin);
    for (int i = 0; i < taps.size(); ++i, tap = tap + 1) {
      const Vec weight = Vec::load(weights[i] + x);
      first = multiply_add(weight, tap, first);
      sum = sum + weight;
    }
    (is_last ? first / sum : first).store(moments[kMean] + x);
    sum.store(moments[kSum] + x);
  });
}

}  // namespace

template <typename Real>
void find_centroids(const CpuContext& context, const FilterPair<const Real>& filters,
                    const AnyMap<Real>& output, const AnyMap<Real>& moments) {
  const int64_t count = filters.along[0].size(1);
  const Real centre = static_cast<Real>(count - 1) / 2;
  parallel_run_groups(context, Frames::of(output), cost_of(2, count), [&] {
    return [&, run_moments = std::array<RunValues<Real, 2>, kRunsPerGroup>(),
            weights = RunValues<Real, kTapsPerPass>(),
            centroids = RunValues<Real, 1>()](RunGroup runs) mutable {
      for (const int axis : {0, 1}) {
        for_each_chunk(count, kTapsPerPass, [&](Span taps) {
          for (size_t i = 0; i < runs.size(); ++i) {
            add_taps(context, runs[i], filters.along[axis], taps, weights, run_moments[i]);
          }
        });
        for (size_t i = 0; i < runs.size(); ++i) {
          RunValues<Real, 2>& own = run_moments[i];
          for_each_vector<Real>(context, runs[i].size, [&]<typename Vec>(int64_t x) {
            if_has_centroid<Vec>(Vec::load(own[kSum] + x), Vec::load(own[kMean] + x) - centre,
                                 kNoCentroid)
                .store(centroids[0] + x);
          });
          runs[i].store(context, own.all(), moments, moments_of(axis));
          runs[i].store(context, centroids.all(), output, {axis, axis + 1});
        }
      }
    };
  });
}

template <typename Real>
void find_centroids_backward(const CpuContext& context, const AnyMap<const Real>& grad_output,
                             const AnyMap<const Real>& moments, const FilterPair<Real>& gradients) {
  for (const int axis : {0, 1}) {
    const AnyMap<Real>& gradient = gradients.along[axis];
    if (!gradient) continue;
    parallel_run_groups(context, Frames::of(gradient), cost_of(gradient.size(1)), [&] {
      return [&, own = RunValues<Real, 2>(), grad = RunValues<Real, 1>(),
              results = RunValues<Real, kTapsPerPass>()](RunGroup runs) mutable {
        for_each_chunk(gradient.size(1), kTapsPerPass, [&](Span taps) {
          for (const Run& run : runs) {
            run.load(context, moments, moments_of(axis), own.all());
            run.load(context, grad_output, {axis, axis + 1}, grad.all());
            for_each_vector<Real>(context, run.size, [&, taps]<typename Vec>(int64_t x) {
              const Vec sum = Vec::load(own[kSum] + x);
              const Vec mean = if_has_centroid<Vec>(sum, Vec::load(own[kMean] + x), 0);
              const Vec slope = if_has_centroid<Vec>(sum, Vec::load(grad[0] + x) / sum, 0);
              Vec tap = static_cast<Real>(taps.begin);
              for (int i = 0; i < taps.size(); ++i, tap = tap + 1) {
                (slope * (tap - mean)).store(results[i] + x);
              }
            });
            run.store(context, results.all(), gradient, taps);
          }
        });
      };
    });
  }
}

#define INSTANTIATE(Real)                                                             \
  template void find_centroids(const CpuContext&, const FilterPair<const Real>&,      \
                               const AnyMap<Real>&, const AnyMap<Real>&);             \
  template void find_centroids_backward(const CpuContext&, const AnyMap<const Real>&, \
                                        const AnyMap<const Real>&, const FilterPair<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
