// Atomic float32 sums that do not drift (drift.h), however many terms they get.
//
// An atomic addition returns the sum that it found, from which its rounding error follows exactly.
// Stochastic rounding then cancels that error on average: with a probability in proportion to it,
// one unit in the last place is added too. This needs no second array and no second pass.
#pragma once

#include "kernels/core/drift.h"
#include "kernels/core/gpu/atomic_sum.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {
namespace detail {

// Lanes with one address add their terms up, and only the first of them returns true. Otherwise so
// many additions could be in flight that the sum would outgrow their corrections.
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

// After an atomic addition of `term`, which found `before` at `sum`.
__device__ __forceinline__ void cancel_rounding(float* sum, float before, float term) {
  if (!is_absorbed(term, before)) return;
  const float after = __fadd_rn(before, term);
  const float error = term - (after - before);
  const float unit = __uint_as_float(__float_as_uint(after) & 0x7f800000) * FLT_EPSILON;
  const uint32_t random = hash32(hash32(blockIdx.x * blockDim.x + threadIdx.x) + clock());
  if (static_cast<float>(random) * 0x1p-32F * unit < fabsf(error))
    atomicAdd(sum, copysignf(unit, error));
}

// Adds the first `count` terms, which is at least 1, to sums that are `stride` apart. With
// kOneVector, those are a whole, aligned vector of four.
template <bool kOneVector = false, int kCount, typename Real>
__device__ __forceinline__ void add_unbiased(Real* first, int64_t stride, int count,
                                             const Real (&terms)[kCount]) {
  Real own[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) own[i] = kOneVector || i < count ? terms[i] : 0;
  if constexpr (std::is_same_v<Real, float>) {
    if (!detail::aggregate_in_warp(first, own)) return;
    float before[kCount];
#if __CUDA_ARCH__ >= 900
    if constexpr (kOneVector) {
      const float4 found =
          atomicAdd(reinterpret_cast<float4*>(first), {own[0], own[1], own[2], own[3]});
      memcpy(before, &found, sizeof(before));
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        before[i] = i < count ? atomicAdd(first + i * stride, own[i]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) cancel_rounding(first + i * stride, before[i], own[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomic_add_if(i < count, first + i * stride, own[i]);
  }
}

// The last term is a weight, and any others are multiples of it. It counts even if subnormal.
template <int kCount, typename Real>
__device__ __forceinline__ void add_weighted(bool from_far, Real* first, int64_t stride,
                                             const Real (&terms)[kCount]) {
  if (from_far && fabs(terms[kCount - 1]) >= 0x1p-100F)
    return add_unbiased(first, stride, kCount, terms);
#pragma unroll
  for (int i = 0; i < kCount; ++i) atomic_add_keeping_subnormals(first + i * stride, terms[i]);
}

}  // namespace encoding_ops::kernels
