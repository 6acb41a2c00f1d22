// One pixel of a window (window.h), with SIMD lanes across its channels.
#pragma once

#include "kernels/detection/cpu/window.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Vector, int kVectors>
struct Pixel {
  using Vec = Vector;
  using Real = Vec::Scalar;
  static constexpr int kCount = kVectors;
  static constexpr int kChannels = kCount * Vec::kLanes;

  Vec vectors[kCount];

  Pixel() {
    for_each_vector([&](int i, int /*channel*/) { vectors[i] = Real{0}; });
  }
  explicit Pixel(const Real* from) {
    for_each_vector([&](int i, int channel) { vectors[i] = Vec::load(from + channel); });
  }

  // Calls use(index of a vector, its first channel).
  template <typename Use>
  static void for_each_vector(const Use& use) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) use(i, i * Vec::kLanes);
  }

  void add(const Pixel& other, const Vec& weight) {
    for_each_vector([&](int i, int /*channel*/) {
      vectors[i] = multiply_add(other.vectors[i], weight, vectors[i]);
    });
  }

  void store(Real* to) const {
    for_each_vector([&](int i, int channel) { vectors[i].store(to + channel); });
  }

  [[nodiscard]] Real dot(const Pixel& other) const {
    Vec sum = Real{0};
    for_each_vector(
        [&](int i, int /*channel*/) { sum = multiply_add(vectors[i], other.vectors[i], sum); });
    return sum.sum();
  }
};

// These two load and store the pixels of a map's window.
template <typename PixelType>
struct DenseAccess {
  using Pixel = PixelType;

  Pixel load(const Pixel::Real* from) const { return Pixel(from); }
  void store(const Pixel& pixel, Pixel::Real* to) const { pixel.store(to); }
};

template <typename PixelType>
struct StridedAccess {
  using Pixel = PixelType;
  static constexpr int kLanes = Pixel::Vec::kLanes;

  int channels;
  int64_t pitch;

  Pixel load(const Pixel::Real* from) const {
    Pixel pixel;
    unrolled<kNarrowBlock>([&](int c) {
      if (c < channels) pixel.vectors[c / kLanes].set(c % kLanes, from[c * pitch]);
    });
    return pixel;
  }
  void store(const Pixel& pixel, Pixel::Real* to) const {
    unrolled<kNarrowBlock>([&](int c) {
      if (c < channels) to[c * pitch] = pixel.vectors[c / kLanes].get(c % kLanes);
    });
  }
};

// *to += weight * pixel
template <typename Access, typename Real>
void add_to(const Access& access, Real* to, const typename Access::Pixel& pixel, Real weight) {
  auto sum = access.load(to);
  sum.add(pixel, weight);
  access.store(sum, to);
}

// Calls body(the access that suits the window and this CPU).
template <typename Real, typename Body>
void with_access(const Window<Real>& map, const Body& body) {
  for_best_instruction_set<Real>(map.context(), [&]<typename Vec>(std::type_identity<Vec>) {
    constexpr int kNarrowLanes = std::min(Vec::kLanes, kNarrowBlock);
    using Narrow = Pixel<Simd<Real, kNarrowLanes>, kNarrowBlock / kNarrowLanes>;
    if (map.block() == 1) {
      body(DenseAccess<Pixel<Simd<Real, 1>, 1>>{});
    } else if (map.block() == kWideBlock<Real>) {
      body(DenseAccess<Pixel<Vec, kWideBlock<Real> / Vec::kLanes>>{});
    } else if (map.block() == kWideBlock<Real> / 2) {
      body(DenseAccess<Pixel<Vec, kWideBlock<Real> / 2 / Vec::kLanes>>{});
    } else if (map.is_in_place()) {
      body(StridedAccess<Narrow>{map.channels(), map.channel_pitch()});
    } else {
      body(DenseAccess<Narrow>{});
    }
  });
}

}  // namespace encoding_ops::kernels::detection::cpu
