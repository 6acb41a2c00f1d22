// A SIMD register of floats or doubles. ThreadVector (gpu/thread_vector.cuh) has the same interface
// on the GPU, so element-wise arithmetic is written once, as a template over either.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <utility>

#include "kernels/core/dtypes.h"
#include "kernels/core/unrolled.h"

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

// The lanes of `second` are numbered after those of `first`.
template <int... kLane, typename Vector>
void shuffle(const Vector& first, const Vector& second, Vector& result) {
#if __has_builtin(__builtin_shufflevector)
  result = __builtin_shufflevector(first, second, kLane...);
#else  // g++ 11
  result = __builtin_shuffle(first, second, decltype(first < second){kLane...});
#endif
}

#ifdef __x86_64__
// These take and return vectors through memory, because baseline and AVX2 code pass a 32-byte
// vector by different calling conventions.
[[gnu::target("avx2")]] inline void broadcast_to_32_bytes(float value, void* to) {
  _mm256_storeu_ps(static_cast<float*>(to), _mm256_set1_ps(value));
}
[[gnu::target("avx2")]] inline void broadcast_to_32_bytes(double value, void* to) {
  _mm256_storeu_pd(static_cast<double*>(to), _mm256_set1_pd(value));
}
[[gnu::target("avx2")]] inline void broadcast_to_32_bytes(int32_t value, void* to) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_set1_epi32(value));
}
[[gnu::target("avx2")]] inline void sqrt_8_floats(const void* from, void* to) {
  _mm256_storeu_ps(static_cast<float*>(to),
                   _mm256_sqrt_ps(_mm256_loadu_ps(static_cast<const float*>(from))));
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
[[gnu::target("avx2")]] inline void narrow_8_words(const void* from, BFloat16* to) {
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

// Take kWidth from for_best_instruction_set(), or 1 for the tail of a row. With int32_t for Real,
// it holds the indices that go with such a vector.
template <typename Real, int kWidth>
class Simd {
  using Vector = detail::VectorOf<Real, kWidth>::Type;
  using Bits = detail::VectorOf<uint32_t, kWidth>::Type;

 public:
  using Scalar = Real;
  static constexpr int kLanes = kWidth;

  Simd() = default;
  // Written out because GCC would copy the struct 16 bytes at a time, through the stack.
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

  // from[indices[lane]]. Separate loads beat the gather instruction on many CPUs.
  template <typename T>
  static Simd gather(const T* from, const int32_t* indices) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      if constexpr (std::is_same_v<T, Real>) {
        return of(Vector{from[indices[kLane]]...});
      } else {
        using Shorts = detail::VectorOf<uint16_t, kWidth>::Type;
        T values[kWidth];
        const Shorts bits{from[indices[kLane]].bits...};
        std::memcpy(values, &bits, sizeof(bits));
        return load(values);
      }
    }(std::make_integer_sequence<int, kWidth>{});
  }

  template <typename T>
  void store(T* to) const {
    if constexpr (std::is_same_v<T, Real>) {
      std::memcpy(to, &lanes_, sizeof(Vector));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      // Rounds to nearest even. A NaN becomes all ones, which is a NaN too.
      const auto bits = __builtin_bit_cast(Bits, lanes_);
      // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself
      const auto is_nan = __builtin_bit_cast(Bits, lanes_ != lanes_);
      const Bits rounded = ((bits + 0x7fffU + ((bits >> 16) & 1U)) | is_nan) >> 16;
#ifdef __x86_64__
      if constexpr (kWidth == 8) return detail::narrow_8_words(&rounded, to);
#endif
      for (int i = 0; i < kWidth; ++i) to[i].bits = static_cast<uint16_t>(rounded[i]);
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

  // Converts each lane as static_cast does, so a float must be in the range of an integer `To`.
  template <typename To>
  [[nodiscard]] Simd<To, kWidth> cast() const {
    using Result = Simd<To, kWidth>;
    return Result::of(__builtin_convertvector(lanes_, typename Result::Vector));
  }

  // Transposes a square matrix in registers, by swapping blocks of kBlock lanes and then ever
  // smaller ones.
  template <int kBlock = kWidth / 2>
  static void transpose(Simd (&rows)[kWidth]) {
    if constexpr (kBlock > 0) {
#pragma GCC unroll 8
      for (int i = 0; i < kWidth; ++i) {
        if ((i & kBlock) != 0) continue;
        swap_blocks<kBlock>(rows[i], rows[i + kBlock], std::make_integer_sequence<int, kWidth>{});
      }
      transpose<kBlock / 2>(rows);
    }
  }

  // Transposes kCount rows, a power of two: the first lanes of all rows come first, then their
  // second lanes, and so on. deinterleave() undoes it.
  template <int kCount>
  static void interleave(Simd (&rows)[kCount]) {
    transpose_rows</*kInterleaves=*/true>(rows, std::make_integer_sequence<int, kWidth>{});
  }
  template <int kCount>
  static void deinterleave(Simd (&rows)[kCount]) {
    transpose_rows</*kInterleaves=*/false>(rows, std::make_integer_sequence<int, kWidth>{});
  }

  // Lane i of the result is the horizontal sum of rows[i]. The rows are overwritten.
  template <int kBlock = kWidth / 2>
  static Simd sum_each(Simd (&rows)[kWidth]) {
    if constexpr (kBlock == 0) {
      return rows[0];
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) {
        swap_blocks<kBlock>(rows[i], rows[i + kBlock], std::make_integer_sequence<int, kWidth>{});
        rows[i] = rows[i] + rows[i + kBlock];
      }
      return sum_each<kBlock / 2>(rows);
    }
  }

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
  friend Simd operator/(const Simd& a, const Simd& b) { return of(a.lanes_ / b.lanes_); }
  friend Simd operator-(const Simd& a) { return of(-a.lanes_); }
  friend Simd reciprocal(const Simd& a) { return of(Real{1} / a.lanes_); }
  friend Simd multiply_add(const Simd& a, const Simd& b, const Simd& c) {
    return of(a.lanes_ * b.lanes_ + c.lanes_);
  }

  // NaN selects `otherwise`.
  friend Simd if_nonpositive(const Simd& test, const Simd& then, const Simd& otherwise) {
    return of(test.lanes_ <= Real{0} ? then.lanes_ : otherwise.lanes_);
  }

  // NaN selects `otherwise`. Value may be this type or its indices.
  template <typename Value>
  friend Simd<Value, kWidth> if_greater(const Simd& a, const Simd& b,
                                        const Simd<Value, kWidth>& then,
                                        const Simd<Value, kWidth>& otherwise) {
    return select(a.lanes_ > b.lanes_, then, otherwise);
  }

  friend bool any_greater(const Simd& a, const Simd& b) {
    uint64_t words[sizeof(Vector) / sizeof(uint64_t)];
    const auto greater = a.lanes_ > b.lanes_;
    std::memcpy(words, &greater, sizeof(words));
    uint64_t any = 0;
#pragma GCC unroll 4
    for (const uint64_t word : words) any |= word;
    return any != 0;
  }

  // In both, NaN selects `b`.
  friend Simd min(const Simd& a, const Simd& b) {
    return of(a.lanes_ < b.lanes_ ? a.lanes_ : b.lanes_);
  }
  friend Simd max(const Simd& a, const Simd& b) {
    return of(a.lanes_ > b.lanes_ ? a.lanes_ : b.lanes_);
  }

  friend Simd sqrt(const Simd& x) {
#ifdef __x86_64__
    if constexpr (kWidth == 8) {
      Simd result;
      detail::sqrt_8_floats(&x.lanes_, &result.lanes_);
      return result;
    }
#endif
    return x.map_lanes([](Real value) { return std::sqrt(value); });
  }

  friend Simd exp(const Simd& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return x.map_lanes([](Real value) { return std::exp(value); });
    } else {
      Simd power;
      const Simd fraction = x.reduce_exp_range(power);
      return power * (fraction + 1);
    }
  }

  // In float, for x < 88 only.
  friend Simd expm1(const Simd& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return x.map_lanes([](Real value) { return std::expm1(value); });
    } else {
      Simd power;
      const Simd fraction = x.reduce_exp_range(power);
      return multiply_add(power, fraction, power - 1);
    }
  }

  friend Simd erf(const Simd& x) {
    if constexpr (std::is_same_v<Real, double>) {
      return x.map_lanes([](Real value) { return std::erf(value); });
    } else {
      // Abramowitz and Stegun 7.1.26, whose absolute error is below 1.5e-7.
      const Simd t = reciprocal(multiply_add(max(x, -x), 0.3275911F, 1));
      Simd series = multiply_add(t, 1.061405429F, -1.453152027F);
      series = multiply_add(series, t, 1.421413741F);
      series = multiply_add(series, t, -0.284496736F);
      series = multiply_add(series, t, 0.254829592F);
      const Simd magnitude = 1 - series * t * exp(-x * x);
      return if_nonpositive(x, -magnitude, magnitude);
    }
  }

  friend Simd log1p(const Simd& x) {
    return x.map_lanes([](Real value) { return std::log1p(value); });
  }

 private:
  template <typename, int>
  friend class Simd;

  static Simd of(const Vector& lanes) {
    Simd result;
    result.lanes_ = lanes;
    return result;
  }

  template <typename Mask, typename Other>
  static Other select(const Mask& mask, const Other& then, const Other& otherwise) {
    using OtherMask = decltype(then.lanes_ < otherwise.lanes_);
    return Other::of(__builtin_convertvector(mask, OtherMask) ? then.lanes_ : otherwise.lanes_);
  }

  template <typename Function>
  [[nodiscard]] Simd map_lanes(Function function) const {
    Simd result;
    for (int i = 0; i < kWidth; ++i) result.lanes_[i] = function(lanes_[i]);
    return result;
  }

  // Swaps the odd blocks of `upper` with the even blocks of `lower`.
  template <int kBlock, int... kLane>
  static void swap_blocks(Simd& upper, Simd& lower,
                          std::integer_sequence<int, kLane...> /*lanes*/) {
    const Vector first = upper.lanes_;
    const Vector second = lower.lanes_;
    detail::shuffle<((kLane & kBlock) == 0 ? kLane : kWidth + kLane - kBlock)...>(first, second,
                                                                                  upper.lanes_);
    detail::shuffle<((kLane & kBlock) == 0 ? kLane + kBlock : kWidth + kLane)...>(first, second,
                                                                                  lower.lanes_);
  }

  // log2(kCount) perfect shuffles of all the rows' lanes, or their inverses.
  template <bool kInterleaves, int kCount, int... kLane>
  static void transpose_rows(Simd (&rows)[kCount], std::integer_sequence<int, kLane...> /*lanes*/) {
    if constexpr (kCount == kWidth) {
      transpose(rows);
    } else {
      constexpr int kHalf = kCount / 2;
#pragma GCC unroll 2
      for (int step = 1; step < kCount; step *= 2) {
        Vector from[kCount];
        unrolled<kCount>([&](int i) { from[i] = rows[i].lanes_; });
        unrolled<kHalf>([&](int i) {
          if constexpr (kInterleaves) {
            detail::shuffle<(kLane / 2 + kLane % 2 * kWidth)...>(from[i], from[i + kHalf],
                                                                 rows[2 * i].lanes_);
            detail::shuffle<((kWidth + kLane) / 2 + kLane % 2 * kWidth)...>(
                from[i], from[i + kHalf], rows[2 * i + 1].lanes_);
          } else {
            detail::shuffle<(2 * kLane)...>(from[2 * i], from[2 * i + 1], rows[i].lanes_);
            detail::shuffle<(2 * kLane + 1)...>(from[2 * i], from[2 * i + 1],
                                                rows[i + kHalf].lanes_);
          }
        });
      }
    }
  }

  // Range reduction: e^x = power * (1 + result), with power = 2^round(x / ln 2). The power
  // saturates to 0 below x = -87.7 and to Inf above 88.4.
  Simd reduce_exp_range(Simd& power) const {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
    constexpr float kLn2High =
        0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers): few bits, so exact
    constexpr float kLn2Low = 0x1.7f7d1cp-20F;
    const Simd x = max(-88, min(89, *this));
    const Simd shifted = multiply_add(x, std::numbers::log2e_v<float>, kRounder);
    const Simd exponent = shifted - kRounder;
    power.lanes_ =
        __builtin_bit_cast(Vector, (__builtin_bit_cast(Bits, shifted.lanes_) + 127U) << 23);

    const Simd r = x - exponent * kLn2High - exponent * kLn2Low;
    // The Taylor series, accurate to float for |r| <= ln 2 / 2. Estrin's scheme halves its latency.
    const Simd square = r * r;
    const Simd high = multiply_add(multiply_add(r, 1.0F / 5040, 1.0F / 720), square,
                                   multiply_add(r, 1.0F / 120, 1.0F / 24));
    const Simd series = multiply_add(high, square, multiply_add(r, 1.0F / 6, 1.0F / 2));
    return multiply_add(series, square, r);
  }

  Vector lanes_;
};

template <typename Vec>
using IntsOf = Simd<int32_t, Vec::kLanes>;

template <typename Vec>
IntsOf<Vec> lane_indices() {
  static constexpr int32_t kLaneIndices[] = {0, 1, 2, 3, 4, 5, 6, 7};
  return IntsOf<Vec>::load(kLaneIndices);
}

}  // namespace encoding_ops::kernels
