#include "kernels/core/cpu/run.h"
#include "kernels/interpolation/centroid.h"

namespace encoding_ops::kernels::interpolation {
namespace {

constexpr int kTapsAtOnce = 8;
enum Moment : uint8_t { kMean, kSum };

Span moments_of(int64_t axis) { return {2 * axis, 2 * axis + 2}; }

template <typename Pack>
Pack if_centred(const Pack& sum, const Pack& then, const Pack& otherwise) {
  return if_greater(max(sum, -sum), 0, then, otherwise);
}

template <typename Real>
RunValues<Real, 2> find_moments(const CpuContext& context, const Run& run,
                                const AnyMap<const Real>& filter) {
  RunValues<Real, 2> moments;
  RunValues<Real, kTapsAtOnce> weights;
  for_each_piece(filter.size(1), kTapsAtOnce, [&](Span taps) {
    run.load(context, filter, taps, weights.all());
    for_each_vector<Real>(context, run.size, [&, taps]<typename Pack>(int64_t x) {
      Pack first = Pack::load(moments[kMean] + x);
      Pack sum = Pack::load(moments[kSum] + x);
      for (int i = 0; i < taps.size(); ++i) {
        const Pack weight = Pack::load(weights[i] + x);
        first = multiply_add(weight, static_cast<Real>(taps.begin + i), first);
        sum = sum + weight;
      }
      (taps.end == filter.size(1) ? first / sum : first).store(moments[kMean] + x);
      sum.store(moments[kSum] + x);
    });
  });
  return moments;
}

}  // namespace

template <typename Real>
void find_centroids(const CpuContext& context, const FilterPair<const Real>& filters,
                    const AnyMap<Real>& output, const AnyMap<Real>& moments) {
  const int64_t taps = filters.along[0].size(1);
  const Real centre = static_cast<Real>(taps - 1) / 2;
  share_runs(context, Frames::of(output), cost_of(2, taps), [&](const Run& run) {
    RunValues<Real, 2> centroids;
    for (const int axis : {0, 1}) {
      RunValues<Real, 2> own = find_moments(context, run, filters.along[axis]);
      for_each_vector<Real>(context, run.size, [&]<typename Pack>(int64_t x) {
        if_centred<Pack>(Pack::load(own[kSum] + x), Pack::load(own[kMean] + x) - centre,
                         kNoCentroid)
            .store(centroids[axis] + x);
      });
      run.store(context, own.all(), moments, moments_of(axis));
    }
    centroids.store(context, run, output);
  });
}

template <typename Real>
void find_centroids_backward(const CpuContext& context, const AnyMap<const Real>& of_output,
                             const AnyMap<const Real>& moments, const FilterPair<Real>& gradients) {
  for (const int axis : {0, 1}) {
    const AnyMap<Real>& gradient = gradients.along[axis];
    if (!gradient) continue;
    share_runs(context, Frames::of(gradient), cost_of(gradient.size(1)), [&](const Run& run) {
      RunValues<Real, 2> own;
      RunValues<Real, 1> incoming;
      RunValues<Real, kTapsAtOnce> results;
      run.load(context, moments, moments_of(axis), own.all());
      run.load(context, of_output, {axis, axis + 1}, incoming.all());
      for_each_piece(gradient.size(1), kTapsAtOnce, [&](Span taps) {
        for_each_vector<Real>(context, run.size, [&, taps]<typename Pack>(int64_t x) {
          const Pack sum = Pack::load(own[kSum] + x);
          const Pack mean = if_centred<Pack>(sum, Pack::load(own[kMean] + x), 0);
          const Pack slope = if_centred<Pack>(sum, Pack::load(incoming[0] + x) / sum, 0);
          for (int i = 0; i < taps.size(); ++i) {
            (slope * (static_cast<Real>(taps.begin + i) - mean)).store(results[i] + x);
          }
        });
        run.store(context, results.all(), gradient, taps);
      });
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
