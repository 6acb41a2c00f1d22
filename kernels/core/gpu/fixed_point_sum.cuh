// Deterministic atomic sums: terms are added in 64-bit fixed point, so their order does not matter.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace encoding_ops::kernels {

// The largest finite magnitude among some values, from which a FixedPointSum takes its scale.
// Initialise it with zero bytes.
template <typename Real>
struct MaxMagnitude {
  using Bits = std::conditional_t<sizeof(Real) == 8, unsigned long long, unsigned>;

  Bits bits;  // non-negative floats sort like their bits

  // `magnitude` is finite and not negative.
  __device__ static MaxMagnitude of(Real magnitude) {
    MaxMagnitude result;
    memcpy(&result.bits, &magnitude, sizeof(magnitude));
    return result;
  }

  __device__ void include(Real magnitude) {
    if (const Bits candidate = of(magnitude).bits; candidate > bits) atomicMax(&bits, candidate);
  }

  // Every finite magnitude that was included is below 2^exponent().
  [[nodiscard]] __device__ int exponent() const {
    Real magnitude;
    memcpy(&magnitude, &bits, sizeof(magnitude));
    return bits == 0 ? 0 : ilogb(magnitude) + 1;
  }
};

// Integer addition is associative, so this sum has the same bits in any order. Initialise it with
// zero bytes. A float uses one word, which keeps 60 - log2_terms bits of the largest possible term.
// A double adds a second word for as many bits again.
template <typename Real>
class FixedPointSum {
 public:
  struct Format {
    int exponent;    // every term's magnitude is below 2^exponent
    int log2_terms;  // there are at most 2^log2_terms terms

    [[nodiscard]] __device__ int bits() const { return 60 - log2_terms; }
  };

  __device__ void add(Real value, Format format) {
    if (!isfinite(value)) {
      atomicOr(words_, (value < 0 ? 0 : kPositiveInfinity) | (value > 0 ? 0 : kNegativeInfinity));
      return;
    }
    value = scalbn(value, format.bits() - format.exponent);
#pragma unroll
    for (Word& word : words_) {
      const Real whole = rint(value);
      atomicAdd(&word, static_cast<Word>(static_cast<int64_t>(whole) * kUnit));
      value = scalbn(value - whole, format.bits());
    }
  }

  [[nodiscard]] __device__ bool is_zero() const { return (words_[0] | words_[kWords - 1]) == 0; }

  [[nodiscard]] __device__ Real value(Format format) const {
    if (const Word flags = words_[0] % kUnit) {
      return flags == kPositiveInfinity ? INFINITY : flags == kNegativeInfinity ? -INFINITY : NAN;
    }
    Real sum = 0;
#pragma unroll
    for (int i = kWords - 1; i >= 0; --i) {
      sum =
          scalbn(sum, -format.bits()) + static_cast<Real>(static_cast<int64_t>(words_[i]) / kUnit);
    }
    return scalbn(sum, format.exponent - format.bits());
  }

 private:
  using Word = unsigned long long;
  static constexpr int kWords = sizeof(Real) / 4;
  // Sums are multiples of kUnit, which leaves the two lowest bits to flag non-finite terms. NaN
  // sets both.
  static constexpr int kPositiveInfinity = 1;
  static constexpr int kNegativeInfinity = 2;
  static constexpr int kUnit = 4;

  Word words_[kWords];
};

}  // namespace encoding_ops::kernels
