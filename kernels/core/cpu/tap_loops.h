// The hot loops of a Sampler, each over one run. A canvas and a run's own values both have kLanes
// channels side by side in each pixel.
#pragma once

#include "kernels/core/cpu/stencil.h"

namespace encoding_ops::kernels {

template <typename Vec, int kLanes>
class TapLoops {
  using Real = Vec::Scalar;
  static constexpr int kWidth = std::min(kLanes, Vec::kLanes);
  static constexpr int kParts = kLanes / kWidth;
  using Part = Simd<Real, kWidth>;

 public:
  TapLoops(const TapTable<Real>& table, int64_t taps, int64_t pixels)
      : table_(table), taps_(taps), pixels_(pixels) {}

  void write_weighted_sums(const Real* canvas, Real* sums) const {
    for (int64_t x = 0; x < pixels_; ++x) {
      Part sum[kParts];
      unrolled<kParts>([&](int i) { sum[i] = 0; });
#pragma GCC unroll 4
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const Part weight = table_.weights[tap][x];
        const int64_t place = table_.places[tap][x];
        unrolled<kParts>([&](int i) {
          sum[i] = multiply_add(weight, Part::load(part(canvas, place, i)), sum[i]);
        });
      }
      unrolled<kParts>([&](int i) { sum[i].store(part(sums, x, i)); });
    }
  }

  // A vector's worth of pixels at a time, which makes summing across lanes cheap.
  void add_dots(const Real* canvas, const Real* partner, Matrix<Real> dots) const {
    for (int64_t x = 0; x < pixels_; x += kWidth) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        Part products[kWidth];
        unrolled<kWidth>([&](int pixel) {
          const int64_t place = table_.places[tap][x + pixel];
          unrolled<kParts>([&](int i) {
            const Part product =
                Part::load(part(canvas, place, i)) * Part::load(part(partner, x + pixel, i));
            products[pixel] = i == 0 ? product : products[pixel] + product;
          });
        });
        (Part::load(dots[tap] + x) + Part::sum_each(products)).store(dots[tap] + x);
      }
    }
  }

  // Leaves the canvas alone outside `owned`.
  void scatter(const Real* values, Real* canvas, Span owned) const {
    for (int64_t x = 0; x < pixels_; ++x) {
      Part value[kParts];
      unrolled<kParts>([&](int i) { value[i] = Part::load(part(values, x, i)); });
#pragma GCC unroll 4
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const int64_t place = table_.places[tap][x];
        if (!owned.contains(place)) continue;
        const Part weight = table_.weights[tap][x];
        unrolled<kParts>([&](int i) {
          Real* const sum = part(canvas, place, i);
          multiply_add(weight, value[i], Part::load(sum)).store(sum);
        });
      }
    }
  }

 private:
  template <typename T>
  static T* part(T* pixels, int64_t pixel, int index) {
    return pixels + pixel * kLanes + int64_t{index} * kWidth;
  }

  TapTable<Real> table_;
  int64_t taps_;
  int64_t pixels_;
};

}  // namespace encoding_ops::kernels
