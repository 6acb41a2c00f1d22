// When a scatter's float32 sums can drift.
//
// Adding a term rounds by up to half a unit in the sum's last place. Like terms round the same way
// every time, so the error grows with their number: to 10% for the pixels of a 4K frame. Only
// pixels that come from far away can be that many, so the others keep the plain, fast addition.
#pragma once

#include <cmath>
#include <cstdlib>

#include "kernels/core/frame.h"

namespace encoding_ops::kernels {

// 65 x 65 pixels are near a place, and can make its sum err by about 1e-4.
inline constexpr int kNearPixels = 32;

// So many terms can make a sum err by about as much.
inline constexpr int kPlainTerms = 8192;

ENCODING_HOST_DEVICE bool is_far(Point from, Point to, int near = kNearPixels) {
  return std::abs(to.y - from.y) > near || std::abs(to.x - from.x) > near;
}

// Otherwise the addition errs by at most 2^-16 of the term itself.
ENCODING_HOST_DEVICE bool is_absorbed(float term, float sum) {
  return term != 0 && std::fabs(sum) > 256 * std::fabs(term);
}

// As a fraction of 2^32. Its multiples spread evenly over that range.
inline constexpr uint32_t kGoldenRatio = 0x9e3779b1;

// Spreads the bits of a key over the high bits of the result.
ENCODING_HOST_DEVICE uint32_t hash32(uint32_t key) {
  key *= kGoldenRatio;
  return (key ^ key >> 15) * kGoldenRatio;
}

}  // namespace encoding_ops::kernels
