// Floating-point sums and maxima that many threads add to. fixed_point_sum.cuh has the repeatable
// kind.
#pragma once

#include <cfloat>
#include <cstring>
#include <type_traits>

namespace encoding_ops::kernels {

__device__ __forceinline__ void atomic_add(float* sum, float value) { atomicAdd(sum, value); }

__device__ __forceinline__ void atomic_add(double* sum, double value) {
#if __CUDA_ARCH__ >= 600
  atomicAdd(sum, value);
#else
  auto* const bits = reinterpret_cast<unsigned long long*>(sum);
  for (unsigned long long seen = *bits, assumed = ~seen; seen != assumed;) {
    assumed = seen;
    seen = atomicCAS(bits, assumed, __double_as_longlong(__longlong_as_double(assumed) + value));
  }
#endif
}

// Given a plain condition, the compiler branches around each sum and the arithmetic of its address.
__device__ __forceinline__ void atomic_add_if(bool wanted, float* global, float value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(global),
      "f"(value), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void atomic_add_if(bool wanted, double* global, double value) {
  if (wanted) atomic_add(global, value);
}

// The hardware's sum of floats takes a subnormal for zero. This one does so only beside a normal,
// or when it has lost to many other terms, since waiting for its turn among millions would take
// hours.
template <typename Real>
__device__ __forceinline__ void atomic_add_keeping_subnormals(Real* global, Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    if (fabs(value) < FLT_MIN) {
      if (value == 0) return;
      constexpr int kAttempts = 64;
      auto* const bits = reinterpret_cast<unsigned*>(global);
      unsigned seen = 0;
#pragma unroll 1
      for (int attempt = 0; attempt <= kAttempts; ++attempt) {
        const unsigned assumed = seen;
        seen = atomicCAS(bits, assumed, __float_as_uint(__uint_as_float(assumed) + value));
        if (seen == assumed) break;
      }
      return;
    }
  }
  atomic_add(global, value);
}

// A maximum starts with all bits set, which is a NaN. Non-negative numbers are ordered like their
// bits as signed integers, and negative ones against their bits as unsigned integers.
template <typename Real>
__device__ __forceinline__ void atomic_max(Real* maximum, Real value) {
  using Signed = std::conditional_t<sizeof(Real) == 8, long long, int>;
  using Unsigned = std::make_unsigned_t<Signed>;
  Signed bits;
  memcpy(&bits, &value, sizeof(bits));
  if (bits >= 0) {
    atomicMax(reinterpret_cast<Signed*>(maximum), bits);
  } else {
    atomicMin(reinterpret_cast<Unsigned*>(maximum), static_cast<Unsigned>(bits));
  }
}

}  // namespace encoding_ops::kernels
