// The limits of kernels that index (B, C, H, W) maps with ints.
#pragma once

#include "kernels/core/bilinear.h"
#include "ops/core/checks.h"

namespace encoding_ops::ops {

inline void check_range(const Checks& check, std::string_view name, int64_t value, int64_t least,
                        int64_t most) {
  if (value < least || value > most)
    check.fail(name, c10::str("from ", least, " to ", most), value);
}

// The kernels count pixels in ints. Symbolic sizes pass, and are checked when the kernel runs.
inline void check_frame(const Checks& check, std::string_view name, c10::SymIntArrayRef sizes) {
  const int64_t height = sizes[sizes.size() - 2].maybe_as_int().value_or(0);
  const int64_t width = sizes.back().maybe_as_int().value_or(0);
  check.require(std::max(height, width) <= kernels::kMaxSide && height * width < int64_t{1} << 31,
                name, "of fewer than 2^31 pixels, with sides below 2^29", "shape ", sizes);
}

inline void check_feature_map(const Checks& check, std::string_view name, const Tensor& map) {
  check(name, map).floating().rank(4);
  check_frame(check, name, map.sym_sizes());
  check.require(map.sym_size(1).maybe_as_int().value_or(0) < int64_t{1} << 28, name,
                "of fewer than 2^28 channels", "shape ", map.sym_sizes());
}

}  // namespace encoding_ops::ops
