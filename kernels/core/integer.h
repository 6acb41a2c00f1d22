// Integer arithmetic for indexing.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/core/portability.h"

namespace encoding_ops::kernels {

ENCODING_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

ENCODING_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// How far `data` lies past a multiple of `bytes`.
ENCODING_HOST_DEVICE int misalignment(const void* data, unsigned bytes = 16) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(data) % bytes);
}

ENCODING_HOST_DEVICE bool is_aligned(const void* data, unsigned bytes = 16) {
  return misalignment(data, bytes) == 0;
}

// std::clamp is not callable on the device.
template <typename Integer>
ENCODING_HOST_DEVICE constexpr Integer clamp(Integer value, std::type_identity_t<Integer> low,
                                             std::type_identity_t<Integer> high) {
  const Integer at_least_low = value < low ? low : value;
  return at_least_low > high ? high : at_least_low;
}

// Divides any non-negative int64 by a fixed positive one with a multiplication and a shift
// (Granlund and Montgomery's method). GPUs have no integer divider.
class Divisor {
  using Wide = __uint128_t;

 public:
  explicit Divisor(int64_t divisor)
      : shift_(64 - std::countl_zero(static_cast<uint64_t>(divisor - 1))),
        multiplier_(static_cast<uint64_t>((((Wide{1} << shift_) - divisor) << 64) / divisor) + 1) {}

  ENCODING_HOST_DEVICE friend int64_t operator/(int64_t value, const Divisor& by) {
    const auto dividend = static_cast<uint64_t>(value);
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(dividend, by.multiplier_);
#else
    const auto high = static_cast<uint64_t>((Wide{dividend} * by.multiplier_) >> 64);
#endif
    return static_cast<int64_t>((high + dividend) >> by.shift_);
  }

 private:
  int shift_;
  uint64_t multiplier_;
};

// The same for 32-bit ints, in a third of the instructions.
class IntDivisor {
 public:
  struct Result {
    int quotient;
    int remainder;
  };

  explicit IntDivisor(int64_t divisor)
      : divisor_(static_cast<int>(divisor)),
        shift_(64 - std::countl_zero(static_cast<uint64_t>(divisor - 1))),
        multiplier_(
            static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

  [[nodiscard]] ENCODING_HOST_DEVICE int divisor() const { return divisor_; }

  // `value` must be below 2^31.
  [[nodiscard]] ENCODING_HOST_DEVICE Result divide(uint32_t value) const {
    const auto high = static_cast<uint32_t>((uint64_t{value} * multiplier_) >> 32);
    const auto quotient = static_cast<int>((high + value) >> shift_);
    return {quotient, static_cast<int>(value) - quotient * divisor_};
  }

 private:
  int divisor_;
  int shift_;
  uint32_t multiplier_;
};

}  // namespace encoding_ops::kernels
