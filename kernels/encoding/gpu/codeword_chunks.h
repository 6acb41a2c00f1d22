// Without a softmax, the codewords meet only in dx. So every other result of scaled_l2 and
// aggregate can be computed for one *chunk* of the codewords at a time, by kernels that hold only
// so many.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

template <typename Stored, typename T, int... kDim>
ENCODING_HOST_DEVICE Stored* start_of(const MixedView<T, sizeof...(kDim)>& view,
                                      std::integer_sequence<int, kDim...> /*dims*/) {
  Stored* start = nullptr;
  view.with_pointer([&](auto* data) { start = reinterpret_cast<Stored*>(data); }, 0 * kDim...);
  return start;
}

// The view that starts at index `first` of dimension `dim`.
template <typename T, int kRank>
MixedView<T, kRank> starting_at(const MixedView<T, kRank>& view, int dim, int64_t first) {
  using Wide = std::conditional_t<std::is_const_v<T>, const Compute<T>, Compute<T>>;
  const auto stored_as = [&]<typename Stored>() {
    View<Stored, kRank> result;
    for (int n = 0; n < kRank; ++n) result.strides[n] = view.stride(n);
    result.data =
        start_of<Stored>(view, std::make_integer_sequence<int, kRank>{}) + first * view.stride(dim);
    return MixedView<T, kRank>(result);
  };
  if (!view) return view;
  return view.is_narrow() ? stored_as.template operator()<T>()
                          : stored_as.template operator()<Wide>();
}

// The task for at most `count` codewords from `first` on, without dx.
template <typename T>
Params<T> chunk_of(const Params<T>& p, int64_t first, int64_t count) {
  Params<T> chunk = p;
  chunk.sizes.codewords = std::min(count, p.sizes.codewords - first);
  chunk.codewords = starting_at(p.codewords, 0, first);
  chunk.scale = starting_at(p.scale, 0, first);
  chunk.given_table = starting_at(p.given_table, 2, first);
  chunk.grad_encoded = starting_at(p.grad_encoded, 1, first);
  chunk.result_table = starting_at(p.result_table, 2, first);
  chunk.encoded = starting_at(p.encoded, 1, first);
  chunk.grad_x = {};
  chunk.grad_codewords = starting_at(p.grad_codewords, 0, first);
  chunk.grad_scale = starting_at(p.grad_scale, 0, first);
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
