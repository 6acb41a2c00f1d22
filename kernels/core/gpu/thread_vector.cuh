// The elements of one 16-byte vector, widened, in the registers of one GPU thread. It mirrors the
// interface of Simd (cpu/simd.h), so element-wise arithmetic is written once for both devices.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/core/dtypes.h"

namespace encoding_ops::kernels {

template <typename T>
class ThreadVector {
  using Real = Compute<T>;

 public:
  using Scalar = Real;
  static constexpr int kLanes = sizeof(uint4) / sizeof(T);  // elements, named as in Simd

  ThreadVector() = default;
  __device__ ThreadVector(Real value) : ThreadVector(generate([=](int) { return value; })) {}

  template <typename Function>
  __device__ __forceinline__ static ThreadVector generate(Function element) {
    ThreadVector result;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) result.elements_[i] = element(i);
    return result;
  }

  __device__ static ThreadVector unpack(uint4 bits) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
      return generate([&](int i) { return widen_from_pair<T>(pairs[i / 2], i % 2); });
    } else {
      T stored[kLanes];
      memcpy(stored, &bits, sizeof(bits));
      return generate([&](int i) { return widen(stored[i]); });
    }
  }

  __device__ uint4 pack() const {
    uint4 bits;
    if constexpr (sizeof(T) == 2) {
      bits = {narrowed_pair(0), narrowed_pair(2), narrowed_pair(4), narrowed_pair(6)};
    } else {
      memcpy(&bits, elements_, sizeof(bits));
    }
    return bits;
  }

  // `index` must be known at compile time, or the elements move from registers to local memory.
  __device__ Real get(int index) const { return elements_[index]; }
  __device__ void set(int index, Real value) { elements_[index] = value; }

  __device__ Real sum() const {
    Real total = elements_[0];
#pragma unroll
    for (int i = 1; i < kLanes; ++i) total += elements_[i];
    return total;
  }

  __device__ friend ThreadVector operator+(const ThreadVector& a, const ThreadVector& b) {
    return generate([&](int i) { return a.get(i) + b.get(i); });
  }
  __device__ friend ThreadVector operator-(const ThreadVector& a, const ThreadVector& b) {
    return generate([&](int i) { return a.get(i) - b.get(i); });
  }
  __device__ friend ThreadVector operator*(const ThreadVector& a, const ThreadVector& b) {
    return generate([&](int i) { return a.get(i) * b.get(i); });
  }
  __device__ friend ThreadVector operator-(const ThreadVector& a) {
    return generate([&](int i) { return -a.get(i); });
  }
  __device__ friend ThreadVector reciprocal(const ThreadVector& a) {
    if constexpr (std::is_same_v<Real, float>) {
      return generate([&](int i) { return __fdividef(1.0F, a.get(i)); });
    } else {
      return generate([&](int i) { return 1 / a.get(i); });
    }
  }
  __device__ friend ThreadVector multiply_add(const ThreadVector& a, const ThreadVector& b,
                                              const ThreadVector& c) {
    return generate([&](int i) { return ::fma(a.get(i), b.get(i), c.get(i)); });
  }
  // NaN selects `otherwise`.
  __device__ friend ThreadVector if_nonpositive(const ThreadVector& test, const ThreadVector& then,
                                                const ThreadVector& otherwise) {
    return generate([&](int i) { return test.get(i) <= 0 ? then.get(i) : otherwise.get(i); });
  }
  __device__ friend ThreadVector exp(const ThreadVector& x) {
    return generate([&](int i) { return ::exp(x.get(i)); });
  }
  __device__ friend ThreadVector expm1(const ThreadVector& x) {
    return generate([&](int i) { return ::expm1(x.get(i)); });
  }
  __device__ friend ThreadVector erf(const ThreadVector& x) {
    return generate([&](int i) { return ::erf(x.get(i)); });
  }
  __device__ friend ThreadVector log1p(const ThreadVector& x) {
    return generate([&](int i) { return ::log1p(x.get(i)); });
  }

 private:
  __device__ uint32_t narrowed_pair(int first) const {
    return narrow_pair<T>(elements_[first], elements_[first + 1]);
  }

  Real elements_[kLanes];
};

}  // namespace encoding_ops::kernels
