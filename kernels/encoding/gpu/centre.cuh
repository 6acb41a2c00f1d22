// The search for a feature's centre (centre.h), across the lanes of a sub-warp.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/centre.h"

namespace encoding_ops::kernels::encoding {

// The nearest value that any lane of the sub-warp has found. All its lanes get the result.
template <int kSubwarpSize, typename Real>
__device__ __forceinline__ Real nearest_in_subwarp(NearestValue<Real> nearest) {
  nearest.key =
      reduce_lanes<1, kSubwarpSize>(nearest.key, [](auto a, auto b) { return a < b ? a : b; });
  return nearest.value();
}

}  // namespace encoding_ops::kernels::encoding
