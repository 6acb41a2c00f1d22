// Floating-point atomics. Their sums depend on the order of the threads; fixed_point_sum.cuh has a
// deterministic sum.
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

// A predicated atomic. With a plain `if`, the compiler branches around each atomic and its address
// arithmetic.
__device__ __forceinline__ void atomic_add_if(bool predicate, float* global, float value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(global),
      "f"(value), "r"(int{predicate})
      : "memory");
}

__device__ __forceinline__ void atomic_add_if(bool predicate, double* global, double value) {
  if (predicate) atomic_add(global, value);
}

// A float atomicAdd flushes subnormals to zero, so a subnormal term is added by compare-and-swap.
// It can still be lost in two ways: a later normal term flushes a subnormal sum, and the loop gives
// up after kMaxRetries, since retrying against millions of threads would take hours.
template <typename Real>
__device__ __forceinline__ void atomic_add_keeping_subnormals(Real* global, Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    if (fabs(value) < FLT_MIN) {
      if (value == 0) return;
      constexpr int kMaxRetries = 64;
      auto* const bits = reinterpret_cast<unsigned*>(global);
      unsigned seen = 0;
#pragma unroll 1
      for (int attempt = 0; attempt <= kMaxRetries; ++attempt) {
        const unsigned assumed = seen;
        seen = atomicCAS(bits, assumed, __float_as_uint(__uint_as_float(assumed) + value));
        if (seen == assumed) break;
      }
      return;
    }
  }
  atomic_add(global, value);
}

// Initialise `maximum` with all bits set (a NaN), which any value replaces. Non-negative floats
// sort like their bits as signed integers, and negative floats in the reverse order of their bits
// as unsigned integers.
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
