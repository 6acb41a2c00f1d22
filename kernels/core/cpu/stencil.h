// Warping and splatting on the CPU. Each pixel has a few *taps*: places in its frame, with weights
// that all channels share. An operator says what they are, and a Sampler does the rest.
#pragma once

#include <functional>

#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

// A place is y * width + x, or this one, which reads as zero and keeps nothing.
inline constexpr int32_t kNowhere = -1;

// Both are (tap, pixel of the run), with room for whole vectors.
template <typename Real>
struct TapTable {
  Matrix<int32_t> places;
  Matrix<Real> weights;
};

// Its functions are called from several threads, on runs of at most kMaxRunLength pixels.
template <typename Real>
struct Stencil {
  int64_t taps;
  // Fills the table. Whatever it writes past the run's end must be a place too.
  std::function<void(const Run&, const TapTable<Real>&)> locate;
  // Bounds the rows of a run's places.
  std::function<Span(const Run&)> reach;
};

// What to compute from the values at a pixel's taps. Either part may be absent.
template <typename Real>
struct Gathered {
  // Their weighted sum.
  AnyMap<Real> sums = {};
  // Their dot products with the pixel's channels in `partner`, as (tap, pixel of the run). If that
  // is the gradient of the sums, these are the gradients of the weights.
  AnyMap<const Real> partner = {};
  std::function<void(const Run&, Matrix<Real> dots)> use_dots = {};
};

// It takes a few channels at a time, on a *canvas* that has them side by side in each pixel, so
// that a tap is one or two vectors whatever the flow and the tensors' strides.
template <typename Real>
class Sampler {
 public:
  // For maps of these frames, with 1 to `channels` channels.
  Sampler(const CpuContext& context, const Frames& frames, int64_t channels);

  void gather(const Stencil<Real>& stencil, const AnyMap<const Real>& source,
              const Gathered<Real>& results) const;
  // The transpose of the weighted sum: each pixel of `values` is added to the places of its taps.
  // Absent values are ones.
  void scatter(const Stencil<Real>& stencil, const AnyMap<const Real>& values,
               const AnyMap<Real>& sums) const;

 private:
  const CpuContext& context_;
  Frames frames_;
  int64_t images_per_round_;
  Real* canvas_;
};

}  // namespace encoding_ops::kernels
