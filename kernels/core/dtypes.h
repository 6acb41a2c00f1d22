// The four element types, and the type that each is computed in.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/core/portability.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

// Calls MACRO with each element type, for explicit instantiation of a launcher.
#define ENCODING_FOR_EACH_DTYPE(MACRO) MACRO(float) MACRO(double) MACRO(Half) MACRO(BFloat16)

namespace encoding_ops::kernels {

// Storage only, with torch's bit layouts: widen() to compute, narrow() to store.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <typename T>
using Compute = std::conditional_t<std::is_same_v<std::remove_const_t<T>, double>, double, float>;

// The largest relative error of rounding to T.
template <typename T>
inline constexpr double kUnitRoundoff = std::numeric_limits<T>::epsilon() / 2;
template <>
inline constexpr double kUnitRoundoff<Half> = 0x1p-11;
template <>
inline constexpr double kUnitRoundoff<BFloat16> = 0x1p-8;

ENCODING_HOST_DEVICE float widen(float value) { return value; }
ENCODING_HOST_DEVICE double widen(double value) { return value; }

ENCODING_HOST_DEVICE float widen(BFloat16 value) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(uint32_t{value.bits} << 16);
#else
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
#endif
}

ENCODING_HOST_DEVICE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7fffU;
  const uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;  // Inf, NaN: all ones
  const float result = magnitude < 0x400
                           ? static_cast<float>(magnitude) * 0x1p-24F
                           : std::bit_cast<float>((magnitude << 13) + (exponent_shift << 23));
  return (value.bits & 0x8000U) != 0 ? -result : result;
#endif
}

namespace detail {

// Drops the lowest kDropped bits, rounding to nearest and ties to even.
template <int kDropped, typename Bits>
Bits round_off(Bits bits) {
  return (bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U)) >> kDropped;
}

ENCODING_HOST_DEVICE uint16_t bfloat16_bits(float value) {
#ifdef __CUDA_ARCH__
  return static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x;
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<uint16_t>(is_nan ? 0x7fc0 : round_off<16>(bits));
#endif
}

ENCODING_HOST_DEVICE uint16_t half_bits(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t magnitude_bits = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
  const auto magnitude = std::bit_cast<float>(magnitude_bits);
  uint32_t bits = 0x7e00;  // NaN fails every comparison below
  if (magnitude < 0x1p-14F) {
    // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
    bits = std::bit_cast<uint32_t>(magnitude + 0.5F) - std::bit_cast<uint32_t>(0.5F);
  } else if (magnitude < 0x1p16F) {
    bits = round_off<13>(magnitude_bits - ((127U - 15U) << 23));
  } else if (magnitude >= 0x1p16F) {
    bits = 0x7c00;
  }
  return static_cast<uint16_t>(bits | ((std::bit_cast<uint32_t>(value) >> 16) & 0x8000U));
#endif
}

}  // namespace detail

template <typename T>
ENCODING_HOST_DEVICE T narrow(Compute<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return {detail::half_bits(value)};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {detail::bfloat16_bits(value)};
  } else {
    return value;
  }
}

#ifdef __CUDACC__
// Two 16-bit values share a register, the first in its low half.
template <typename T>
__device__ __forceinline__ uint32_t narrow_pair(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

template <typename T>
__device__ __forceinline__ float widen_from_pair(uint32_t pair, int index) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(index == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    return widen(T{static_cast<uint16_t>(pair >> (16 * index))});
  }
}
#endif

}  // namespace encoding_ops::kernels
