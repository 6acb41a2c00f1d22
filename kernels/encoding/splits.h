// Split reduction over positions, as in split-K, for all kernels but the fused one. A
// *split* is a range of one image's positions. Each writes its own partial sums, which a second
// pass adds in a fixed order.
#pragma once

#include "kernels/core/integer.h"
#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

template <typename Real>
struct Splits {
  int64_t length = 0;  // positions in each split
  int64_t per_image = 0;
  int64_t count = 0;
  Real* pooled = nullptr;      // (count, K, D), if the task pools
  Real* grad_scale = nullptr;  // (count, K)

  // Makes about `wanted` splits, at least one for each image, and allocates their partial sums. The
  // length is rounded up to `multiple`.
  template <typename T>
  Splits(const Context& context, const Params<T>& p, int64_t wanted, int64_t multiple)
      : length(round_up(ceil_div(p.sizes.positions, ceil_div(wanted, p.sizes.images)), multiple)),
        per_image(ceil_div(p.sizes.positions, length)),
        count(per_image * p.sizes.images) {
    const int64_t rows = count * p.sizes.codewords;
    grad_scale = context.scratch<Real>(rows * (1 + (Steps::of(p).pools ? p.sizes.features : 0)));
    pooled = grad_scale + rows;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int64_t image(int64_t split) const {
    return split / per_image;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t begin(int64_t split) const {
    return split % per_image * length;
  }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t end(int64_t split, const Sizes& sizes) const {
    return clamp(begin(split) + length, 0, sizes.positions);
  }
};

// The GPU's second pass, which writes E or dc, and the scale's gradient.
template <typename T>
void reduce_splits(const CudaContext& context, const Params<T>& p,
                   const Splits<Compute<T>>& splits);

// Σ term(i) for i below `count`, in two levels. `count` can be as large as the batch, and one long
// sum would round far more than a sum of short ones.
template <typename Value, int kUnroll = 8, typename Term>
ENCODING_HOST_DEVICE Value chunked_sum(int64_t count, const Term& term) {
  constexpr int64_t kChunk = 256;
  Value total = 0;
  for (int64_t first = 0; first < count; first += kChunk) {
    Value sum = 0;
    const int64_t end = clamp(first + kChunk, 0, count);
    ENCODING_UNROLL_BY(kUnroll)
    for (int64_t i = first; i < end; ++i) sum = sum + term(i);
    total = total + sum;
  }
  return total;
}

}  // namespace encoding_ops::kernels::encoding
