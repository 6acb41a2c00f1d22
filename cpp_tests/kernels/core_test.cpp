#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>

#include "kernels/core/dtypes.h"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels {
namespace {

// Every finite value survives a round trip, and each midpoint goes to its even neighbour.
template <typename T>
void expect_round_to_nearest_even(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const float value = widen(T{bits});
    ASSERT_EQ(narrow<T>(value).bits, bits);
    ASSERT_EQ(narrow<T>(-value).bits, bits | 0x8000);
    const auto next = static_cast<uint16_t>(bits + 1);
    const float gap = next < infinity ? widen(T{next}) - value
                                      : value - widen(T{static_cast<uint16_t>(bits - 1)});
    const float midpoint = value + gap / 2;
    ASSERT_EQ(narrow<T>(midpoint).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(narrow<T>(std::nextafter(midpoint, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(std::nextafter(midpoint, INFINITY)).bits, next);
  }
  EXPECT_EQ(widen(T{infinity}), INFINITY);
  EXPECT_EQ(narrow<T>(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(NAN))));
}

TEST(Dtypes, Half) {
  EXPECT_EQ(widen(Half{0x3c00}), 1.0F);
  EXPECT_EQ(widen(Half{0x0001}), 0x1p-24F);
  expect_round_to_nearest_even<Half>(0x7c00);
}

TEST(Dtypes, BFloat16) {
  EXPECT_EQ(widen(BFloat16{0x3f80}), 1.0F);
  expect_round_to_nearest_even<BFloat16>(0x7f80);
}

TEST(Divisor, EqualsDivisionAtEveryMagnitude) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat
  const auto draw = [&] { return static_cast<int64_t>(random() >> (1 + random() % 63)); };
  for (int trial = 0; trial < 100000; ++trial) {
    const int64_t divisor = std::max<int64_t>(draw(), 1);
    const int64_t value = draw();
    const int64_t multiple = value / divisor * divisor;
    for (const int64_t dividend : {value, multiple, std::max<int64_t>(multiple - 1, 0),
                                   std::numeric_limits<int64_t>::max()}) {
      ASSERT_EQ(dividend / Divisor(divisor), dividend / divisor) << dividend << " / " << divisor;
    }
  }
}

TEST(IntDivisor, EqualsDivisionAtEveryMagnitude) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat
  const auto draw = [&] { return static_cast<int>(random() >> (1 + random() % 31)); };
  constexpr int kMaxInt = std::numeric_limits<int>::max();
  for (int trial = 0; trial < 100000; ++trial) {
    const int divisor = trial == 0 ? kMaxInt : std::max(draw(), 1);
    const int multiple = draw() / divisor * divisor;
    for (const int dividend : {draw(), multiple, std::max(multiple - 1, 0), kMaxInt}) {
      const auto [quotient, remainder] = IntDivisor(divisor).divide(dividend);
      ASSERT_EQ(quotient, dividend / divisor) << dividend << " / " << divisor;
      ASSERT_EQ(remainder, dividend % divisor) << dividend << " % " << divisor;
    }
  }
}

}  // namespace
}  // namespace encoding_ops::kernels
