// Sums over positions are taken in parts, each over a run of one image's positions, and the parts
// are then added in a fixed order. For the CPU kernel and the general GPU kernels.
#pragma once

#include "kernels/core/integer.h"
#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

template <typename Real>
struct Parts {
  int64_t length = 0;  // positions in each
  int64_t per_image = 0;
  int64_t count = 0;
  Real* pooled = nullptr;      // (count, K, D), if the task pools
  Real* grad_scale = nullptr;  // (count, K)

  // About `wanted` of them, each a multiple of `granule` long.
  template <typename T>
  Parts(const Context& context, const Params<T>& p, int64_t wanted, int64_t granule)
      : length(round_up(ceil_div(p.sizes.positions, ceil_div(wanted, p.sizes.images)), granule)),
        per_image(ceil_div(p.sizes.positions, length)),
        count(per_image * p.sizes.images) {
    const int64_t rows = count * p.sizes.codewords;
    grad_scale = context.scratch<Real>(rows * (1 + (Steps::of(p).pools ? p.sizes.features : 0)));
    pooled = grad_scale + rows;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t image(int64_t part) const { return part / per_image; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t begin(int64_t part) const {
    return part % per_image * length;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t end(int64_t part, const Sizes& sizes) const {
    return clamp(begin(part) + length, 0, sizes.positions);
  }
};

// Σ term(i) for i below `count`. There may be a part for each image, and one long sum would round
// far more than a sum of short ones.
template <typename Value, int kUnroll = 8, typename Term>
ENCODING_HOST_DEVICE Value add_in_runs(int64_t count, const Term& term) {
  constexpr int64_t kRun = 256;
  Value total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Value sum = 0;
    const int64_t end = clamp(first + kRun, 0, count);
    ENCODING_UNROLL_BY(kUnroll)
    for (int64_t i = first; i < end; ++i) sum = sum + term(i);
    total = total + sum;
  }
  return total;
}

}  // namespace encoding_ops::kernels::encoding
