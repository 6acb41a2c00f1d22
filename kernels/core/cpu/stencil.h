// Warping and splatting on the CPU. Each pixel p has a few *taps*: pixels of its frame, with
// weights that all channels share. An operator describes its taps in a Stencil, and a Sampler
// computes
//
//   gather    sums[c, p] = sum over taps t of weight(t, p) * source[c, place(t, p)]
//             dots[t, p] = sum over channels c of partner[c, p] * source[c, place(t, p)]
//   scatter   sums[c, place(t, p)] += weight(t, p) * values[c, p]
#pragma once

#include <functional>

#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

// A *place* is a pixel's index y * width + x, or kNowhere: a gather reads that as zero, and a
// scatter skips it.
inline constexpr int32_t kNowhere = -1;

// The taps of one run. Both matrices are (tap, pixel), padded to whole vectors.
template <typename Real>
struct TapTable {
  Matrix<int32_t> places;
  Matrix<Real> weights;
};

// Its functions are called from several threads, on runs of at most kMaxRunLength pixels.
template <typename Real>
struct Stencil {
  int64_t taps;
  // Fills the table. Places written past the run's end must be valid too, since they may be read.
  std::function<void(const Run&, const TapTable<Real>&)> locate;
  // The range of rows that a run's taps can touch.
  std::function<Span(const Run&)> reach;
  // Whether a run may cover a stack of images (run.h). Places then count from the first image.
  bool takes_stacks = false;
};

// What a gather computes. Either the sums or the dot products may be absent.
template <typename Real>
struct GatherOutputs {
  // The weighted sum of each pixel's taps.
  AnyMap<Real> sums = {};
  // use_dots() receives the dot product of each tap with the pixel's channels in `partner`, as
  // (tap, pixel). If `partner` is the gradient of the sums, these are the gradients of the weights.
  AnyMap<const Real> partner = {};
  std::function<void(const Run&, Matrix<Real> dots)> use_dots = {};
};

// It works on an NHWC copy of a few channels at a time, so that a tap is a contiguous SIMD access
// whatever the flow and the strides of the tensors.
template <typename Real>
class Sampler {
 public:
  // For maps of these frames, with 1 to `channels` channels.
  Sampler(const CpuContext& context, const Frames& frames, int64_t channels);

  void gather(const Stencil<Real>& stencil, const AnyMap<const Real>& source,
              const GatherOutputs<Real>& results) const;
  // The adjoint of the weighted sum: each pixel of `values` is added to its taps. Absent values
  // count as ones.
  void scatter(const Stencil<Real>& stencil, const AnyMap<const Real>& values,
               const AnyMap<Real>& sums) const;

 private:
  const CpuContext& context_;
  Frames frames_;
  int64_t images_per_round_;
  Real* buffer_;
};

}  // namespace encoding_ops::kernels
