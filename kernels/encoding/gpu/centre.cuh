// centre.h across the lanes of a warp.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/centre.h"

namespace encoding_ops::kernels::encoding {

// The nearest of what kLanes adjacent lanes have found. All of them get it.
template <int kLanes, typename Real>
__device__ __forceinline__ Real nearest_in_lanes(NearestValue<Real> nearest) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    nearest.merge({__shfl_xor_sync(kAllLanes, nearest.value, bit),
                   __shfl_xor_sync(kAllLanes, nearest.distance, bit)});
  }
  return nearest.value;
}

}  // namespace encoding_ops::kernels::encoding
