// When a scatter's float32 sums can *drift*: accumulate rounding errors that do not cancel.
//
// Each addition rounds by up to half an ulp of the sum. Similar terms round the same way every
// time, so the error grows with their number, to 10% if all pixels of a 4K frame land on one
// target. A target can get that many terms only from distant source pixels, so nearby ones keep the
// plain, fast addition. cpu/partial_sums.h and gpu/unbiased_sum.cuh handle the distant ones.
#pragma once

#include <cmath>
#include <cstdlib>

#include "kernels/core/frame.h"

namespace encoding_ops::kernels {

// At most 65 x 65 source pixels are this near to a target, so its sum errs by about 1e-4 at worst.
inline constexpr int kNearPixels = 32;

// How many terms a sum may take by plain addition, for about the same error.
inline constexpr int kPlainTerms = 8192;

ENCODING_HOST_DEVICE bool is_far(Point from, Point to, int near = kNearPixels) {
  return std::abs(to.y - from.y) > near || std::abs(to.x - from.x) > near;
}

// Whether `sum` is so much larger that adding `term` loses many of its bits. If not, the addition
// errs by at most 2^-16 of the term.
ENCODING_HOST_DEVICE bool is_absorbed(float term, float sum) {
  return term != 0 && std::fabs(sum) > 256 * std::fabs(term);
}

// About 2^32 / the golden ratio, for Fibonacci hashing: its multiples spread evenly over 32 bits.
inline constexpr uint32_t kGoldenRatio = 0x9e3779b1;

// A multiplicative hash. Use the high bits of the result, which are the best mixed.
ENCODING_HOST_DEVICE uint32_t hash32(uint32_t key) {
  key *= kGoldenRatio;
  return (key ^ key >> 15) * kGoldenRatio;
}

}  // namespace encoding_ops::kernels
