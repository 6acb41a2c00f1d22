// Adds up the parameters' gradients of several ranges of images, in order. Each range has a row of
// partial sums: the codewords' gradient, and then the scale's.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

// Rounded up, so that each row is aligned.
ENCODING_HOST_DEVICE int64_t range_row_size(const Sizes& sizes) {
  return round_up(sizes.codewords * (sizes.features + 1), 4);
}

// A block owns one codeword.
template <typename T>
__global__ void add_ranges_kernel(const Params<T> p, const Compute<T>* rows, int ranges) {
  const auto sum_at = [&](int64_t column) {
    Compute<T> sum = 0;
    for (int range = 0; range < ranges; ++range)
      sum += rows[range * range_row_size(p.sizes) + column];
    return sum;
  };
  const int64_t features = p.sizes.features;
  const int64_t k = blockIdx.x;
  for (int64_t d = threadIdx.x; p.grad_codewords && d < features; d += blockDim.x)
    p.grad_codewords.set(sum_at(k * features + d), k, d);
  if (p.grad_scale && threadIdx.x == 0)
    p.grad_scale.set(sum_at(p.sizes.codewords * features + k), k);
}

template <typename T>
void add_ranges(const CudaContext& context, const Params<T>& p, const Compute<T>* rows,
                int ranges) {
  const LaunchShape shape{.blocks = p.sizes.codewords, .threads = 128};
  launch(context, add_ranges_kernel<T>, shape, p, rows, ranges);
}

}  // namespace encoding_ops::kernels::encoding
