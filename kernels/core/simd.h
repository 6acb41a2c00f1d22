// A CPU vector of floats or doubles. Lanes (lanes.cuh) has the same vocabulary on the GPU, so
// element-wise arithmetic is written once, as a template over either.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "kernels/core/dtypes.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace encoding_ops::kernels {
namespace detail {

template <typename T, int kWidth>
struct VectorOf {
  // GCC drops the attribute from a dependent `using` alias.
  typedef T Type __attribute__((vector_size(sizeof(T) * kWidth)));  // NOLINT(modernize-use-using)
};

#ifdef __x86_64__
// These pass memory: a 32-byte vector must not cross a call between instruction sets.
[[gnu::target("avx2")]] inline void broadcast_to_32_bytes(float value, void* to) {
  _mm256_storeu_ps(static_cast<float*>(to), _mm256_set1_ps(value));
}
[[gnu::target("avx2")]] inline void broadcast_to_32_bytes(double value, void* to) {
  _mm256_storeu_pd(static_cast<double*>(to), _mm256_set1_pd(value));
}
[[gnu::target("avx2,f16c")]] inline void widen_8_halves(const Half* from, void* to) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  _mm256_storeu_ps(static_cast<float*>(to), _mm256_cvtph_ps(halves));
}
[[gnu::target("avx2,f16c")]] inline void narrow_8_halves(const void* from, Half* to) {
  const __m256 floats = _mm256_loadu_ps(static_cast<const float*>(from));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}
[[gnu::target("avx2")]] inline void pack_8_words(const void* from, BFloat16* to) {
  const __m256i words = _mm256_loadu_si256(static_cast<const __m256i*>(from));
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
[[gnu::target("avx2")]] inline void widen_8_bfloat16s(const BFloat16* from, void* to) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}
#endif

}  // namespace detail

// Take kWidth from for_best_instruction_set(), or 1 for the tail of a row.
template <typename Real, int kWidth>
class Simd {
  using Vector = detail::VectorOf<Real, kWidth>::Type;
  using Bits = detail::VectorOf<uint32_t, kWidth>::Type;

 public:
  using Scalar = Real;
  static constexpr int kLanes = kWidth;

  Simd() = default;
  // Written out because GCC would copy the struct in 16-byte pieces, through the stack.
  // NOLINTBEGIN(modernize-use-equals-default)
  Simd(const Simd& other) : lanes_(other.lanes_) {}
  Simd& operator=(const Simd& other) {
    lanes_ = other.lanes_;
    return *this;
  }
  // NOLINTEND(modernize-use-equals-default)
  // NOLINTNEXTLINE(misc-explicit-constructor): scalars mix freely with vectors in formulas
  Simd(Real value) {
#ifdef __x86_64__
    // GCC would build this vector lane by lane, before it knows the instruction set.
    if constexpr (sizeof(Vector) == 32) {
      detail::broadcast_to_32_bytes(value, &lanes_);
      return;
    }
#endif
    lanes_ = value - Vector{};
  }

  template <typename T>
  static Simd load(const T* from) {
    Simd result;
    if constexpr (std::is_same_v<T, Real>) {
      std::memcpy(&result.lanes_, from, sizeof(Vector));
#ifdef __x86_64__
    } else if constexpr (kWidth == 8 && std::is_same_v<T, Half>) {
      detail::widen_8_halves(from, &result.lanes_);
    } else if constexpr (kWidth == 8) {
      detail::widen_8_bfloat16s(from, &result.lanes_);
#endif
    } else {
      for (int i = 0; i < kWidth; ++i) result.lanes_[i] = widen(from[i]);
    }
    return result;
  }

  template <typename T>
  void store(T* to) const {
    if constexpr (std::is_same_v<T, Real>) {
      std::memcpy(to, &lanes_, sizeof(Vector));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const auto bits = __builtin_bit_cast(Bits, lanes_);
      // NOLINTNEXTLINE(misc-redundant-expression): all ones where NaN, and that is a NaN too
      const auto is_nan = __builtin_bit_cast(Bits, lanes_ != lanes_);
      const Bits kept = ((bits + 0x7fffU + ((bits >> 16) & 1U)) | is_nan) >> 16;
#ifdef __x86_64__
      if constexpr (kWidth == 8) return detail::pack_8_words(&kept, to);
#endif
      for (int i = 0; i < kWidth; ++i) to[i].bits = static_cast<uint16_t>(kept[i]);
#ifdef __x86_64__
    } else if constexpr (kWidth == 8) {
      detail::narrow_8_halves(&lanes_, to);
#endif
    } else {
      for (int i = 0; i < kWidth; ++i) to[i] = narrow<T>(lanes_[i]);
    }
  }

  [[nodiscard]] Real get(int lane) const { return lanes_[lane]; }
  void set(int lane, Real value) { lanes_[lane] = value; }

  [[nodiscard]] Real sum() const {
    if constexpr (kWidth == 1) {
      return lanes_[0];
    } else {
      using Halved = Simd<Real, kWidth / 2>;
      Real values[kWidth];
      store(values);
      return (Halved::load(values) + Halved::load(values + kWidth / 2)).sum();
    }
  }

  friend Simd operator+(const Simd& a, const Simd& b) { return of(a.lanes_ + b.lanes_); }
  friend Simd operator-(const Simd& a, const Simd& b) { return of(a.lanes_ - b.lanes_); }
  friend Simd operator*(const Simd& a, const Simd& b) { return of(a.lanes_ * b.lanes_); }
  friend Simd operator-(const Simd& a) { return of(-a.lanes_); }
  friend Simd reciprocal(const Simd& a) { return of(Real{1} / a.lanes_); }
  friend Simd multiply_add(const Simd& a, const Simd& b, const Simd& c) {
    return of(a.lanes_ * b.lanes_ + c.lanes_);
  }

  // NaN selects `otherwise`.
  friend Simd if_nonpositive(const Simd& test, const Simd& then, const Simd& otherwise) {
    return of(test.lanes_ <= Real{0} ? then.lanes_ : otherwise.lanes_);
  }

  friend Simd exp(const Simd& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return x.each([](Real value) { return std::exp(value); });
    } else {
      Simd power;
      const Simd rest = x.split_exponential(power);
      return power * (rest + 1);
    }
  }

  // In float, for x < 88 only.
  friend Simd expm1(const Simd& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return x.each([](Real value) { return std::expm1(value); });
    } else {
      Simd power;
      const Simd rest = x.split_exponential(power);
      return multiply_add(power, rest, power - 1);
    }
  }

  friend Simd log1p(const Simd& x) {
    return x.each([](Real value) { return std::log1p(value); });
  }

 private:
  static Simd of(const Vector& lanes) {
    Simd result;
    result.lanes_ = lanes;
    return result;
  }

  template <typename Function>
  [[nodiscard]] Simd each(Function function) const {
    Simd result;
    for (int i = 0; i < kWidth; ++i) result.lanes_[i] = function(lanes_[i]);
    return result;
  }

  // e^x = power * (1 + result), with power = 2^round(x / ln 2). The power saturates to 0 below
  // x = -87.7 and to Inf above 88.4.
  Simd split_exponential(Simd& power) const {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
    constexpr float kLn2High =
        0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers): few bits, so exact
    constexpr float kLn2Low = 0x1.7f7d1cp-20F;
    const Simd x = if_nonpositive(*this + 88, -88, if_nonpositive(89 - *this, 89, *this));
    const Simd shifted = multiply_add(x, std::numbers::log2e_v<float>, kRounder);
    const Simd exponent = shifted - kRounder;
    power.lanes_ =
        __builtin_bit_cast(Vector, (__builtin_bit_cast(Bits, shifted.lanes_) + 127U) << 23);

    const Simd r = x - exponent * kLn2High - exponent * kLn2Low;
    Simd series = 1.0F / 5040;  // Taylor's, which is exact to float for |r| <= ln 2 / 2
    series = multiply_add(series, r, 1.0F / 720);
    series = multiply_add(series, r, 1.0F / 120);
    series = multiply_add(series, r, 1.0F / 24);
    series = multiply_add(series, r, 1.0F / 6);
    series = multiply_add(series, r, 1.0F / 2);
    return multiply_add(series, r * r, r);
  }

  Vector lanes_;
};

}  // namespace encoding_ops::kernels
