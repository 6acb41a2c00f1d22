// centre.h across the lanes of a warp.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/centre.h"

namespace encoding_ops::kernels::encoding {

// The nearest of what kLanes adjacent lanes have found. All of them get it.
template <int kLanes, typename Real>
__device__ __forceinline__ Real nearest_in_lanes(NearestValue<Real> nearest) {
  nearest.key = reduce_lanes<1, kLanes>(nearest.key, [](auto a, auto b) { return a < b ? a : b; });
  return nearest.value();
}

}  // namespace encoding_ops::kernels::encoding
