// Without a softmax, the codewords meet only in dx. So every other result of scaled_l2 and
// aggregate can be computed for one *chunk* of the codewords at a time, by kernels that hold only
// so many.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

// The task for at most `count` codewords from `first` on, without dx.
template <typename T>
Params<T> chunk_of(const Params<T>& p, int64_t first, int64_t count) {
  Params<T> chunk = p;
  chunk.sizes.codewords = std::min(count, p.sizes.codewords - first);
  chunk.codewords = p.codewords.starting_at(0, first);
  chunk.scale = p.scale.starting_at(0, first);
  chunk.given_table = p.given_table.starting_at(2, first);
  chunk.grad_encoded = p.grad_encoded.starting_at(1, first);
  chunk.result_table = p.result_table.starting_at(2, first);
  chunk.encoded = p.encoded.starting_at(1, first);
  chunk.grad_x = {};
  chunk.grad_codewords = p.grad_codewords.starting_at(0, first);
  chunk.grad_scale = p.grad_scale.starting_at(0, first);
  return chunk;
}

// What the chunks leave to do.
template <typename T>
Params<T> only_grad_x(Params<T> p) {
  p.result_table = {};
  p.grad_codewords = {};
  p.grad_scale = {};
  return p;
}

}  // namespace encoding_ops::kernels::encoding
