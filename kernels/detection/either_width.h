// Reads a tensor whose element width is chosen at run time, which saves a kernel for each width.
#pragma once

#include "kernels/core/view.h"

namespace encoding_ops::kernels::detection {

// At most one of the views is present. Values are returned as Wide, and are zero if neither is.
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
