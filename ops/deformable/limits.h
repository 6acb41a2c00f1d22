// The limits of the family's kernels, which count in ints.
#pragma once

#include "ops/core/checks.h"

namespace encoding_ops::ops::deformable {

inline constexpr double kMaxCount = 0x1p31;
// Padded to whole rows, a pixel then stays below 2^31 bytes.
inline constexpr double kMaxChannels = 0x1p24;

// A symbolic size counts as 1, and is checked when the kernel runs.
template <typename... Sizes>
double known_product(const Sizes&... sizes) {
  return (static_cast<double>(sizes.maybe_as_int().value_or(1)) * ...);
}

}  // namespace encoding_ops::ops::deformable
