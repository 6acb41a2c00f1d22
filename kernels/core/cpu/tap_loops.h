// The hot loops of a Sampler, each over one run. They are vectorized along the channels: `image`
// and the run's values are both NHWC, with kChannels per pixel. With one channel, the two
// gathers are vectorized along the pixels.
#pragma once

#include "kernels/core/cpu/stencil.h"

namespace encoding_ops::kernels {

template <typename Vec, int kChannels>
class TapLoops {
  using Real = Vec::Scalar;
  static constexpr int kWidth = std::min(kChannels, Vec::kLanes);
  static constexpr int kVectorsPerPixel = kChannels / kWidth;
  using ChannelVec = Simd<Real, kWidth>;

 public:
  TapLoops(const TapTable<Real>& table, int64_t taps, int64_t pixels)
      : table_(table), taps_(taps), pixels_(pixels) {}

  void write_weighted_sums(const Real* image, Real* sums) const {
    if constexpr (kChannels == 1) return write_sums_along_pixels(image, sums);
    for (int64_t x = 0; x < pixels_; ++x) {
      ChannelVec sum[kVectorsPerPixel];
      unrolled<kVectorsPerPixel>([&](int i) { sum[i] = 0; });
#pragma GCC unroll 4
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const ChannelVec weight = table_.weights[tap][x];
        const int64_t place = table_.places[tap][x];
        unrolled<kVectorsPerPixel>([&](int i) {
          sum[i] = multiply_add(weight, ChannelVec::load(vector_at(image, place, i)), sum[i]);
        });
      }
      unrolled<kVectorsPerPixel>([&](int i) { sum[i].store(vector_at(sums, x, i)); });
    }
  }

  // Takes kWidth pixels at a time, so that their horizontal sums share one transposing reduction.
  void add_dots(const Real* image, const Real* partner, Matrix<Real> dots) const {
    if constexpr (kChannels == 1) return add_dots_along_pixels(image, partner, dots);
    for (int64_t x = 0; x < pixels_; x += kWidth) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        ChannelVec products[kWidth];
        unrolled<kWidth>([&](int pixel) {
          const int64_t place = table_.places[tap][x + pixel];
          unrolled<kVectorsPerPixel>([&](int i) {
            const ChannelVec product = ChannelVec::load(vector_at(image, place, i)) *
                                       ChannelVec::load(vector_at(partner, x + pixel, i));
            products[pixel] = i == 0 ? product : products[pixel] + product;
          });
        });
        (ChannelVec::load(dots[tap] + x) + ChannelVec::sum_each(products)).store(dots[tap] + x);
      }
    }
  }

  // Skips the taps outside `owned`, this thread's range of places.
  void scatter(const Real* values, Real* image, Span owned) const {
    for (int64_t x = 0; x < pixels_; ++x) {
      ChannelVec value[kVectorsPerPixel];
      unrolled<kVectorsPerPixel>(
          [&](int i) { value[i] = ChannelVec::load(vector_at(values, x, i)); });
#pragma GCC unroll 4
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const int64_t place = table_.places[tap][x];
        if (!owned.contains(place)) continue;
        const ChannelVec weight = table_.weights[tap][x];
        unrolled<kVectorsPerPixel>([&](int i) {
          Real* const sum = vector_at(image, place, i);
          multiply_add(weight, value[i], ChannelVec::load(sum)).store(sum);
        });
      }
    }
  }

 private:
  void write_sums_along_pixels(const Real* image, Real* sums) const {
    for (int64_t x = 0; x < pixels_; x += Vec::kLanes) {
      Vec sum = 0;
      for (int64_t tap = 0; tap < taps_; ++tap) {
        sum = multiply_add(Vec::load(table_.weights[tap] + x),
                           Vec::gather(image, table_.places[tap] + x), sum);
      }
      sum.store(sums + x);
    }
  }

  void add_dots_along_pixels(const Real* image, const Real* partner, Matrix<Real> dots) const {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      for (int64_t x = 0; x < pixels_; x += Vec::kLanes) {
        multiply_add(Vec::gather(image, table_.places[tap] + x), Vec::load(partner + x),
                     Vec::load(dots[tap] + x))
            .store(dots[tap] + x);
      }
    }
  }

  template <typename T>
  static T* vector_at(T* pixels, int64_t pixel, int index) {
    return pixels + pixel * kChannels + int64_t{index} * kWidth;
  }

  TapTable<Real> table_;
  int64_t taps_;
  int64_t pixels_;
};

}  // namespace encoding_ops::kernels
