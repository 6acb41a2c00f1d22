// Atomic float32 sums that do not drift (drift.h), however many terms they get.
//
// atomicAdd returns the old sum, from which the addition's rounding error follows exactly.
// Stochastic rounding then cancels that error on average: one ulp is added or subtracted, with
// probability |error| / ulp. Unlike a compensated sum, this needs no second array and no second
// pass.
#pragma once

#include "kernels/core/drift.h"
#include "kernels/core/gpu/atomic_sum.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {
namespace detail {

// Warp aggregation: lanes with the same address sum their terms into the first of them, which alone
// returns true. Otherwise so many atomics could be in flight that the sum would outgrow their
// corrections.
template <int kCount>
__device__ __forceinline__ bool aggregate_in_warp(const float* address, float (&terms)[kCount]) {
#if __CUDA_ARCH__ >= 700
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(address));
  const bool is_first = (peers & lanemask_lt()) == 0;
#pragma unroll 1
  for (unsigned others = peers & (peers - 1); others != 0; others &= others - 1) {
#pragma unroll
    for (float& term : terms) {
      const float other = __shfl_sync(peers, term, __ffs(static_cast<int>(others)) - 1);
      if (is_first) term += other;
    }
  }
  return is_first;
#else
  return true;
#endif
}

}  // namespace detail

// Call this after an atomicAdd of `term` to `sum` that returned `before`.
__device__ __forceinline__ void cancel_rounding(float* sum, float before, float term) {
  if (!is_absorbed(term, before)) return;
  const float after = __fadd_rn(before, term);
  const float error = term - (after - before);
  const float ulp = __uint_as_float(__float_as_uint(after) & 0x7f800000) * FLT_EPSILON;
  const uint32_t random = hash32(hash32(blockIdx.x * blockDim.x + threadIdx.x) + clock());
  if (static_cast<float>(random) * 0x1p-32F * ulp < fabsf(error))
    atomicAdd(sum, copysignf(ulp, error));
}

// Adds the first `count` terms (at least 1) to sums that are `stride` apart. With kVectorized, the
// sums are one whole, aligned float4.
template <bool kVectorized = false, int kCount, typename Real>
__device__ __forceinline__ void add_unbiased(Real* first, int64_t stride, int count,
                                             const Real (&terms)[kCount]) {
  Real lane_terms[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) lane_terms[i] = kVectorized || i < count ? terms[i] : 0;
  if constexpr (std::is_same_v<Real, float>) {
    if (!detail::aggregate_in_warp(first, lane_terms)) return;
    float before[kCount];
#if __CUDA_ARCH__ >= 900
    if constexpr (kVectorized) {
      const float4 found = atomicAdd(reinterpret_cast<float4*>(first),
                                     {lane_terms[0], lane_terms[1], lane_terms[2], lane_terms[3]});
      memcpy(before, &found, sizeof(before));
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        before[i] = i < count ? atomicAdd(first + i * stride, lane_terms[i]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) cancel_rounding(first + i * stride, before[i], lane_terms[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomic_add_if(i < count, first + i * stride, lane_terms[i]);
  }
}

// Adds the terms of a weighted mean: weighted values, and last the weight itself. A tiny weight
// takes the path that keeps subnormals, because it may be all that its target pixel receives.
template <int kCount, typename Real>
__device__ __forceinline__ void add_weighted(bool from_far, Real* first, int64_t stride,
                                             const Real (&terms)[kCount]) {
  if (from_far && fabs(terms[kCount - 1]) >= 0x1p-100F)
    return add_unbiased(first, stride, kCount, terms);
#pragma unroll
  for (int i = 0; i < kCount; ++i) atomic_add_keeping_subnormals(first + i * stride, terms[i]);
}

}  // namespace encoding_ops::kernels
