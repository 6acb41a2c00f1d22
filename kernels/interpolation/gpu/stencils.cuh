// `flow_warp`, `filter_interpolation` and `softsplat` differ only in their *stencils*: the square
// window that a pixel reads or adds to, and its weights. A stencil has:
//
//   kSide            of a panel, the part of the window whose weights a thread holds at once
//   kClamps          whether a tap outside the frame goes to the nearest pixel, or is dropped
//   kCopies          whether a pixel that does not take part stands for itself, or for nothing
//   side(), lead()   the window's side, and how far it starts before the landing's first corner
//   land(), weigh()
#pragma once

#include <cmath>

#include "kernels/core/gpu/tile_scatter.cuh"
#include "kernels/interpolation/gpu/landing.cuh"
#include "kernels/interpolation/splat.h"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Stencil, typename Real>
__device__ __forceinline__ Point origin_of(const Stencil& stencil, const Landing<Real>& landing) {
  return landing.corner() - Point{stencil.lead(), stencil.lead()};
}

template <typename Stencil>
__device__ __forceinline__ Panel panel_at(const Stencil& stencil, Point first) {
  constexpr int kSide = Stencil::kSide;
  return {first, {min(kSide, stencil.side() - first.y), min(kSide, stencil.side() - first.x)}};
}

// Moves on to the next panel, if there is one.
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

template <typename Scalar>
struct Bilinear {
  using Real = Scalar;
  static constexpr int kSide = 2;
  static constexpr bool kClamps = true;
  static constexpr bool kCopies = false;

  Flow<Real> flow;

  [[nodiscard]] __device__ static constexpr int side() { return kSide; }
  [[nodiscard]] __device__ static constexpr int lead() { return 0; }
  [[nodiscard]] __device__ static constexpr Panel whole() { return {{0, 0}, {kSide, kSide}}; }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(int64_t image, Point pixel,
                                                              bool exists) const {
    return flow.land(image, pixel, exists);
  }

  __device__ __forceinline__ void weigh(int64_t /*image*/, Point /*pixel*/,
                                        const Landing<Real>& landing, Panel panel,
                                        Real (&weights)[kSide][kSide]) const {
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        weights[j][i] = landing.weight(panel.first.y + j, panel.first.x + i);
    }
  }
};

// Each quadrant of the window takes the weight of one corner.
template <typename Scalar>
class Filtered {
 public:
  using Real = Scalar;
  static constexpr int kSide = 4;
  static constexpr bool kClamps = true;
  static constexpr bool kCopies = true;

  Filtered(const AnyMap<const Real>& flow, const AnyMap<const Real>& filter)
      : flow_(Flow<Real>::inside(flow)),
        steps_(Domain<Real>::steps_within_half(frame_of(flow).y, frame_of(flow).x)),
        filter_(filter),
        side_(static_cast<int>(std::sqrt(static_cast<double>(filter.size(1))))) {}

  [[nodiscard]] __device__ int side() const { return side_; }
  [[nodiscard]] __device__ int lead() const { return side_ / 2 - 1; }
  // The corner that a row or a column of taps belongs to.
  [[nodiscard]] __device__ int half(int tap) const { return tap > lead() ? 1 : 0; }

  [[nodiscard]] __device__ __forceinline__ Landing<Real> land(int64_t image, Point pixel,
                                                              bool exists) const {
    Real flow[2] = {};
    load_pixel(flow_.map, image, pixel, flow);
    return flow_.land(pixel, flow, exists && steps_.contains(flow[0], flow[1]));
  }

  // Calls visit(j, i, whether the panel has that tap, its address in a map of the filter's shape).
  template <typename Map, typename Visit>
  __device__ __forceinline__ void for_each_tap(const Map& map, int64_t image, Point pixel,
                                               Panel panel, const Visit& visit) const {
    const auto from_first = [&](auto* row) {
#pragma unroll
      for (int j = 0; j < kSide; ++j, row += side_ * map.stride(1)) {
#pragma unroll
        for (int i = 0; i < kSide; ++i)
          visit(j, i, j < panel.extent.y && i < panel.extent.x, row + i * map.stride(1));
      }
    };
    map.with_pointer(from_first, image, panel.first.y * side_ + panel.first.x, pixel.y, pixel.x);
  }

  __device__ __forceinline__ void load_filter(int64_t image, Point pixel, Panel panel,
                                              Real (&taps)[kSide][kSide]) const {
    for_each_tap(filter_, image, pixel, panel, [&](int j, int i, bool exists, const auto* tap) {
      taps[j][i] = widen(load_or_zero(exists, tap));
    });
  }

  [[nodiscard]] __device__ __forceinline__ Real corner_weight(const Landing<Real>& landing,
                                                              Point tap) const {
    return landing.weight(half(tap.y), half(tap.x));
  }

  __device__ __forceinline__ void weigh(int64_t image, Point pixel, const Landing<Real>& landing,
                                        Panel panel, Real (&weights)[kSide][kSide]) const {
    load_filter(image, pixel, panel, weights);
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        weights[j][i] *= corner_weight(landing, panel.first + Point{j, i});
    }
  }

 private:
  Flow<Real> flow_;
  Domain<Real> steps_;  // of the flow itself
  AnyMap<const Real> filter_;
  int side_;
};

// A weight is divided by the total at its place, if there are totals, and multiplied by a factor of
// its own, if there are factors.
template <typename Real>
struct Splatting : Bilinear<Real> {
  static constexpr bool kClamps = false;

  AnyMap<const Real> metric;
  SplatMode mode;
  View<const Real, 4> totals;
  View<const Real, 4> factors;  // (B, 4, H, W)

  [[nodiscard]] __device__ __forceinline__ Real mass(int64_t image, Point pixel) const {
    Real value[1] = {1};
    load_pixel(metric, image, pixel, value);
    return mode == SplatMode::kSoft ? exp(value[0]) : value[0];
  }

  // What a corner's terms are divided by. It is zero if the corner does not count.
  [[nodiscard]] __device__ __forceinline__ Real divisor(int64_t image, const Landing<Real>& landing,
                                                        Point corner) const {
    const Point at = landing.corner() + corner;
    const Point frame = this->flow.frame();
    const bool counts = landing.takes_part && is_in_frame(at, frame);
    if (!totals) return counts ? 1 : 0;
    return load_or_zero(counts, totals.data + image * totals.strides[0] + (at.y * frame.x + at.x));
  }

  [[nodiscard]] __device__ __forceinline__ Real share(Real weight, Real divisor) const {
    if (divisor == 0) return 0;
    return totals ? weight / divisor : weight;
  }

  __device__ __forceinline__ void weigh(int64_t image, Point pixel, const Landing<Real>& landing,
                                        Panel panel, Real (&weights)[2][2]) const {
    const auto for_each_corner = [&](const auto& visit) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (j < panel.extent.y && i < panel.extent.x)
            visit(weights[j][i], panel.first + Point{j, i});
        }
      }
    };
    for_each_corner([&](Real& weight, Point corner) { weight = divisor(image, landing, corner); });
    const Real own_mass = mass(image, pixel);
    for_each_corner([&](Real& weight, Point corner) {
      weight = share(own_mass * landing.weight(corner.y, corner.x), weight);
      if (factors) weight *= factors(image, 2 * corner.y + corner.x, pixel.y, pixel.x);
    });
  }
};

}  // namespace encoding_ops::kernels::interpolation::gpu
