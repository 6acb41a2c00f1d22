// The float64 buffer that the ranks of a process group add up in one all_reduce:
//
//   | tag | count | channel 0 | channel 1 | ...
//
// A channel has two words: Σx and Σx² in forward, Σg and Σg(x − μ) in backward. For float64 data it
// has two more, which hold the low parts of forward's sums.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/syncbn/totals.h"

namespace encoding_ops::kernels::syncbn {

// With a process group, a launcher is called twice: before the all_reduce and after it.
enum class Phase : uint8_t { kWhole, kBeforeExchange, kAfterExchange };

enum class Direction : uint8_t { kForward, kBackward };

inline constexpr int kTagWord = 0;
inline constexpr int kCountWord = 1;
inline constexpr int kHeaderWords = 2;

// The tags are infinities: equal ones add up to the same tag, and unequal ones to NaN. That detects
// a rank that skipped a backward pass, so that its next forward pass meets the others' backward.
ENCODING_HOST_DEVICE double tag_of(Direction direction) {
  return direction == Direction::kForward ? HUGE_VAL : -HUGE_VAL;
}

// An all_reduce can only add, so CentralMoments are sent as Σx and Σx², and recovering M2 cancels
// digits. float64 has enough to spare for float32 data. For float64 data, each sum is sent as a
// high and a low part.
template <typename Real>
class Exchange {
  static constexpr bool kHasLowParts = std::is_same_v<Real, double>;

 public:
  static constexpr int kWordsPerChannel = kHasLowParts ? 4 : 2;

  Exchange() = default;
  Exchange(double* words, uint64_t group_id) : words_(words), group_id_(group_id) {}

  // After one mismatch, a group's later exchanges may pair different layers, which no tag detects.
  // If the host never reads the tag, the device keeps the failed groups' ids in this table.
  template <size_t kSize>
  void remember_mismatches_in(uint64_t (*table)[kSize]) {
    failed_group_ = reinterpret_cast<uint64_t*>(table) + group_id_ % kSize;
  }
  [[nodiscard]] bool has_group() const { return group_id_ != 0; }

  // The values per channel on all ranks together, or NaN if the ranks are out of step.
  [[nodiscard]] ENCODING_HOST_DEVICE double count(Direction direction) const {
    const bool failed_before = failed_group_ != nullptr && *failed_group_ == group_id_;
    return words_[kTagWord] == tag_of(direction) && !failed_before ? words_[kCountWord] : NAN;
  }

  ENCODING_HOST_DEVICE void remember_mismatch(Direction direction) const {
    if (failed_group_ != nullptr && words_[kTagWord] != tag_of(direction))
      *failed_group_ = group_id_;
  }

  ENCODING_HOST_DEVICE void put(int64_t channel, int64_t count, const Sums<Real>& sums) const {
    write(Direction::kBackward, channel, count, {sums.sum_a, sums.sum_ab, 0, 0});
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Sums<Real> sums(int64_t channel) const {
    return {static_cast<Real>(word(channel, 0)), static_cast<Real>(word(channel, 1))};
  }

  ENCODING_HOST_DEVICE void put(int64_t channel, int64_t count,
                                const CentralMoments<Real>& moments) const {
    const auto n = static_cast<double>(count);
    const double mean = moments.mean;
    const double sum = n * mean;
    if constexpr (kHasLowParts) {
      const double high_sum = high_part(sum);
      const double low_sum = std::fma(n, mean, -high_sum);
      const double high_squares = high_part(high_sum * mean);
      const double low_squares = std::fma(high_sum, mean, -high_squares) + low_sum * mean;
      write(Direction::kForward, channel, count,
            {high_sum, high_squares, low_sum, low_squares + moments.m2});
    } else {
      write(Direction::kForward, channel, count, {sum, sum * mean + moments.m2, 0, 0});
    }
  }

  [[nodiscard]] ENCODING_HOST_DEVICE CentralMoments<Real> moments(int64_t channel) const {
    const double n = count(Direction::kForward);
    if (n == 0) return {};
    const double high_sum = word(channel, 0);
    const double low_sum = word(channel, 2);
    const double mean = (high_sum + low_sum) / n;
    const double remainder = std::fma(-n, mean, high_sum) + low_sum;  // of the division
    const double m2 = std::fma(-mean, high_sum, word(channel, 1)) +
                      (word(channel, 3) - mean * (low_sum + remainder));
    return {static_cast<Real>(n), static_cast<Real>(mean + remainder / n),
            static_cast<Real>(m2 < 0 ? 0 : m2)};
  }

 private:
  // Keeps 33 significant bits. Such numbers add up across ranks without rounding if their
  // magnitudes are alike, as they are in the case that cancels.
  ENCODING_HOST_DEVICE static double high_part(double value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    bits &= ~uint64_t{0} << 20;
    memcpy(&value, &bits, sizeof(bits));
    return value;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE double word(int64_t channel, int index) const {
    return index < kWordsPerChannel ? words_[kHeaderWords + kWordsPerChannel * channel + index] : 0;
  }

  ENCODING_HOST_DEVICE void write(Direction direction, int64_t channel, int64_t count,
                                  const double (&words)[4]) const {
    if (channel == 0) {
      words_[kTagWord] = tag_of(direction);
      words_[kCountWord] = static_cast<double>(count);
    }
    for (int i = 0; i < kWordsPerChannel; ++i)
      words_[kHeaderWords + kWordsPerChannel * channel + i] = words[i];
  }

  double* words_ = nullptr;
  uint64_t group_id_ = 0;
  uint64_t* failed_group_ = nullptr;
};

}  // namespace encoding_ops::kernels::syncbn
