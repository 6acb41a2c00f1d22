#pragma once

#include "kernels/core/view.h"

namespace encoding_ops::kernels::detection {

// A tensor that comes in two widths, read as the wider. An absent one reads as zeros.
template <typename Narrow, typename Wide, int kRank>
struct EitherWidth {
  View<const Narrow, kRank> narrow;
  View<const Wide, kRank> wide;

  template <typename... Index>
  ENCODING_HOST_DEVICE Wide operator()(Index... index) const {
    if (narrow) return narrow(index...);
    return wide ? wide(index...) : 0;
  }
};

template <int kRank>
using Integers = EitherWidth<int32_t, int64_t, kRank>;

}  // namespace encoding_ops::kernels::detection
