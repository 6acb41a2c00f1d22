// `flow_warp`, `filter_interpolation` and `softsplat` differ only in their *stencils*: the square
// window of taps that a pixel reads or adds to, and the taps' weights. A thread holds the weights
// of one *panel* of the window at a time, in registers. A stencil has:
//
//   kSide             the side of a panel
//   kClampsToFrame    whether a tap outside the frame moves to the nearest pixel, or is dropped
//   kCopiesInactive   whether an inactive pixel is copied unchanged, or contributes nothing
//   side()            the side of the window
//   halo_before()     how many taps the window starts before the landing's first corner
//   flow, land()      where a pixel lands
//   load_weights()    loads what a panel's weights need that does not depend on the landing
//   finish_weights()  turns that into the weights
//
// The last two are apart so that those loads are in flight together with the flow's.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/core/gpu/tile_scatter.cuh"
#include "kernels/interpolation/gpu/landing.cuh"
#include "kernels/interpolation/splat.h"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Stencil>
__device__ __forceinline__ Panel panel_at(const Stencil& stencil, Point first) {
  constexpr int kSide = Stencil::kSide;
  return {first, {min(kSide, stencil.side() - first.y), min(kSide, stencil.side() - first.x)}};
}

// Moves to the next panel in row-major order. Returns false after the last.
template <typename Stencil>
__device__ __forceinline__ bool advance(const Stencil& stencil, Panel& panel) {
  Point next = panel.first + Point{0, Stencil::kSide};
  if (next.x >= stencil.side()) next = {next.y + Stencil::kSide, 0};
  if (next.y >= stencil.side()) return false;
  panel = panel_at(stencil, next);
  return true;
}

template <typename Stencil, typename Visit>
__device__ __forceinline__ void for_each_panel(const Stencil& stencil, const Visit& visit) {
  Panel panel = panel_at(stencil, {0, 0});
#pragma unroll 1
  do {
    visit(panel);
  } while (advance(stencil, panel));
}

// `flow_warp`: the four corners, with their bilinear weights.
template <typename Scalar>
struct BilinearStencil {
  using Real = Scalar;
  static constexpr int kSide = 2;
  static constexpr bool kClampsToFrame = true;
  static constexpr bool kCopiesInactive = false;

  FlowField<Real> flow;

  [[nodiscard]] ENCODING_HOST_DEVICE static constexpr int side() { return kSide; }
  [[nodiscard]] __device__ static constexpr int halo_before() { return 0; }
  [[nodiscard]] __device__ static constexpr Panel whole() { return {{0, 0}, {kSide, kSide}}; }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(Point pixel, Motion<Real> motion,
                                                              bool has_pixel) const {
    return flow.land(pixel, motion, has_pixel);
  }

  __device__ __forceinline__ void load_weights(int, Point, Panel, Real (&)[kSide][kSide]) const {}

  __device__ __forceinline__ void finish_weights(int /*image*/, const Landing<Real>& landing,
                                                 Panel panel, Real (&weights)[kSide][kSide]) const {
    for_each_in_panel<kSide>([&](int j, int i) {
      weights[j][i] = landing.weight(panel.first.y + j, panel.first.x + i);
    });
  }
};

// `filter_interpolation`: a K x K window. A tap's weight is the filter's value times the bilinear
// weight of the corner in its quadrant. DAIN's 4 x 4 window is a single panel:
//
//   a a b b
//   a A B b     A, B, C and D are the landing's corners.
//   c C D d     The taps marked a take the bilinear weight of A, and so on.
//   c c d d
template <typename Scalar, bool kIsFourByFour>
struct FilterStencil {
  static constexpr bool kIsOnePanel = kIsFourByFour;
  using Real = Scalar;
  static constexpr int kSide = 4;
  static constexpr bool kClampsToFrame = true;
  static constexpr bool kCopiesInactive = true;

  FlowField<Real> flow;
  Domain<Real> flow_range;  // bounds the flow, not where it lands
  AnyMap<const Real> filter;
  int runtime_side;

  FilterStencil(const AnyMap<const Real>& flow, const AnyMap<const Real>& filter)
      : flow(FlowField<Real>::inside(flow)),
        flow_range(Domain<Real>::flow_within_half(frame_of(flow).y, frame_of(flow).x)),
        filter(filter),
        runtime_side(static_cast<int>(std::sqrt(static_cast<double>(filter.size(1))))) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int side() const { return kIsOnePanel ? kSide : runtime_side; }
  [[nodiscard]] __device__ int halo_before() const { return side() / 2 - 1; }
  // Whether a row or column of taps takes the weight of corner 0 or corner 1 on its axis.
  [[nodiscard]] __device__ int corner_of(int tap) const { return tap > halo_before() ? 1 : 0; }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(Point pixel, Motion<Real> motion,
                                                              bool has_pixel) const {
    return flow.land(pixel, motion, has_pixel & flow_range.contains(motion.uv[0], motion.uv[1]));
  }

  // Calls visit(j, i, whether the panel has that tap, its address) in a map of the filter's shape.
  template <typename Map, typename Visit>
  __device__ __forceinline__ void for_each_tap(const Map& map, int image, Point pixel, Panel panel,
                                               const Visit& visit) const {
    with_element(map, image, panel.first.y * side() + panel.first.x, pixel, [&](auto* tap) {
      for_each_in_panel<kSide>([&](int j, int i) {
        visit(j, i, j < panel.extent.y && i < panel.extent.x, tap);
        tap += (i + 1 < kSide ? 1 : side() - i) * map.stride(1);
      });
    });
  }

  __device__ __forceinline__ void load_weights(int image, Point pixel, Panel panel,
                                               Real (&taps)[kSide][kSide]) const {
    for_each_tap(filter, image, pixel, panel, [&](int j, int i, bool exists, const auto* tap) {
      taps[j][i] = widen(load_or_zero(exists, tap));
    });
  }

  __device__ __forceinline__ void finish_weights(int /*image*/, const Landing<Real>& landing,
                                                 Panel panel, Real (&weights)[kSide][kSide]) const {
    for_each_in_panel<kSide>([&](int j, int i) {
      weights[j][i] *= landing.weight(corner_of(panel.first.y + j), corner_of(panel.first.x + i));
    });
  }
};

// `softsplat`: a corner's weight is its bilinear weight times the source's mass, divided by the
// target's total if `totals` is present.
template <typename Real>
struct SplatStencil : BilinearStencil<Real> {
  static constexpr bool kClampsToFrame = false;

  // What is stored at one corner's target pixel.
  struct Target {
    Real divisor;  // zero if the corner is dropped
    Real maximum;
  };

  AnyMap<const Real> metrics;
  SplatMode mode;
  // Both have contiguous planes, and may be absent.
  View<const Real, 4> totals;
  View<const Real, 4> maxima;

  // Gives 1 in the modes without a metric.
  [[nodiscard]] __device__ __forceinline__ Real metric(int image, Point pixel) const {
    Real value[1] = {1};
    load_pixel(metrics, image, pixel, value);
    return value[0];
  }

  [[nodiscard]] __device__ __forceinline__ Target target(int image, const Landing<Real>& landing,
                                                         Point corner) const {
    const Point at = landing.corner() + corner;
    const Point frame = this->flow.frame();
    const bool is_valid = landing.is_active & is_in_frame(at, frame);
    const auto load = [&](const View<const Real, 4>& map) {
      return load_or_zero(is_valid & static_cast<bool>(map),
                          plane_of(map, image) + as_index(at.y * frame.x + at.x));
    };
    const Real total = load(totals);
    return {is_valid && !totals ? 1 : total, load(maxima)};
  }

  [[nodiscard]] __device__ __forceinline__ Real mass(Real metric, const Target& target) const {
    if (mode != SplatMode::kSoft) return metric;
    // The maximum is NaN where nothing lands, and -inf where every metric is -inf. fmax() makes
    // both finite.
    const Real maximum = fmax(target.maximum, kLowest);
    const Real exponent = fabs(maximum) <= kSafeMetric ? metric : metric - maximum;
    return exp(exponent > kMaxExponent<Real> ? kMaxExponent<Real> : exponent);
  }

  [[nodiscard]] __device__ __forceinline__ static Real normalize(Real weight,
                                                                 const Target& target) {
    return target.divisor == 0 ? 0 : fast_divide(weight, target.divisor);
  }

  // Passes the metric to finish_weights() in weights[0][0].
  __device__ __forceinline__ void load_weights(int image, Point pixel, Panel /*panel*/,
                                               Real (&weights)[2][2]) const {
    weights[0][0] = metric(image, pixel);
  }

  __device__ __forceinline__ void finish_weights(int image, const Landing<Real>& landing,
                                                 Panel panel, Real (&weights)[2][2]) const {
    const Real source_metric = weights[0][0];
    Target targets[2][2] = {};
    for_each_corner([&](int j, int i) {
      if (j < panel.extent.y && i < panel.extent.x)
        targets[j][i] = target(image, landing, panel.first + Point{j, i});
    });
    for_each_corner([&](int j, int i) {
      const Real weight = landing.weight(panel.first.y + j, panel.first.x + i);
      weights[j][i] = normalize(mass(source_metric, targets[j][i]) * weight, targets[j][i]);
    });
  }

 private:
  static constexpr Real kLowest = std::numeric_limits<Real>::lowest();
};

}  // namespace encoding_ops::kernels::interpolation::gpu
