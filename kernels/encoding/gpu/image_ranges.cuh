// The images of a batch meet only in the gradients of the codewords and the scale. So a task can be
// cut into two ranges of images, which need not take the same kernels.
#pragma once

#include <numeric>

#include "kernels/core/gpu/vectors.h"
#include "kernels/encoding/gpu/range_sums.cuh"

namespace encoding_ops::kernels::encoding {

// The most images whose part of x is a whole number of vectors.
template <typename T>
int64_t images_in_whole_vectors(const Sizes& sizes) {
  const int64_t per_image = sizes.positions * sizes.features;
  const int64_t period = kVectorChannels<T> / std::gcd(per_image, int64_t{kVectorChannels<T>});
  return sizes.images / period * period;
}

// `partials` is the range's row (range_sums.cuh).
template <typename T>
Params<T> images_of(const Params<T>& p, int64_t first, int64_t count, Compute<T>* partials) {
  const int64_t features = p.sizes.features;
  const int64_t codewords = p.sizes.codewords;
  Params<T> range = p;
  range.sizes.images = range.x.sizes[0] = range.grad_x.sizes[0] = count;
  range.x.data += first * p.x.strides[0];
  if (p.grad_x) range.grad_x.data += first * p.grad_x.strides[0];
  range.given_table = p.given_table.starting_at(0, first);
  range.grad_encoded = p.grad_encoded.starting_at(0, first);
  range.result_table = p.result_table.starting_at(0, first);
  range.encoded = p.encoded.starting_at(0, first);
  if (p.grad_codewords) {
    const View<Compute<T>, 2> matrix{partials, {codewords, features}, {features, 1}};
    range.grad_codewords = MixedView<T, 2>(matrix);
  }
  if (p.grad_scale) {
    const View<Compute<T>, 1> vector{partials + codewords * features, {codewords}, {1}};
    range.grad_scale = MixedView<T, 1>(vector);
  }
  return range;
}

}  // namespace encoding_ops::kernels::encoding
