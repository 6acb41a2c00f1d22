// The tensor-core instructions of sm_80 and later, one function each. fragment.cuh builds on them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// Four 8x8 matrices of 16-bit values. Lane i names row i % 8 of matrix i / 8.
template <bool kTransposed>
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&words)[4], SharedAddress row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  }
}

// Four such matrices as the quarters of a 16x16 one, the left ones first.
template <int kPitchBytes>
__device__ __forceinline__ void stmatrix_x4(SharedAddress corner, const uint32_t (&words)[4]) {
  const int lane = lane_index();
#if __CUDA_ARCH__ >= 900
  const SharedAddress row = corner + lane % 16 * kPitchBytes + lane / 16 * 16;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#else
  const SharedAddress first = corner + lane / 4 * kPitchBytes + lane % 4 * 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) store_shared(first + i % 2 * 8 * kPitchBytes + i / 2 * 16, words[i]);
#endif
}

// sum (16x8) += a (16x16) * b (16x8)
__device__ __forceinline__ void mma_bfloat16(float* sum, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// The same for either 16-bit type.
template <typename T>
__device__ __forceinline__ void mma_16_bit(float* sum, uint4 a, uint2 b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    mma_bfloat16(sum, a, b);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

// sum (16x8) += a (16x8) * b (8x8). The low 13 bits of each operand are ignored.
__device__ __forceinline__ void mma_tf32(float* sum, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// To nearest. Volatile, or a loop would hoist it and hold both halves of a constant in registers.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm volatile("add.u32 %0, %1, 0x1000;" : "=r"(bits) : "r"(__float_as_uint(value)));
  return bits & 0xffffe000U;
}

// What mma_tf32 ignores of a float. Volatile for the same reason.
__device__ __forceinline__ uint32_t tf32_low_part(uint32_t bits) {
  uint32_t kept;
  asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(kept) : "r"(bits));
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(kept));
}
__device__ __forceinline__ uint2 tf32_low_part(uint2 b) {
  return {tf32_low_part(b.x), tf32_low_part(b.y)};
}
__device__ __forceinline__ uint4 tf32_low_part(uint4 a) {
  return {tf32_low_part(a.x), tf32_low_part(a.y), tf32_low_part(a.z), tf32_low_part(a.w)};
}

// A lane's words of one operand: uint4 on the left of a product, uint2 on the right. A float is
// split into a leading TF32 value and a rest.
template <typename T, typename Words>
struct Operand {
  Words leading;
  Words rest;

  Operand() = default;
  __device__ __forceinline__ Operand(Words words) : leading(words) {
    if constexpr (std::is_same_v<T, float>) {
      constexpr int kCount = sizeof(Words) / sizeof(float);
      float large[kCount];
      float small[kCount];
      memcpy(small, &words, sizeof(words));
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        large[i] = __uint_as_float((__float_as_uint(small[i]) + 0x1000) & 0xffffe000U);
        small[i] -= large[i];
      }
      memcpy(&leading, large, sizeof(words));
      memcpy(&rest, small, sizeof(words));
    }
  }
};

// sum (16x8) += a[0] * b[0] + a[1] * b[1] + ... Beside floats, 16-bit values are given widened, and
// are exact in TF32.
template <typename A, typename B, int kCount>
__device__ __forceinline__ void mma_accumulate(float* sum, const Operand<A, uint4> (&a)[kCount],
                                               const Operand<B, uint2> (&b)[kCount]) {
  if constexpr (sizeof(A) == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) mma_16_bit<A>(sum, a[i].leading, b[i].leading);
  } else {
    float products[4] = {};  // tensor cores truncate, so they are not given the long sum
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      mma_tf32(products, a[i].rest, b[i].leading);
      if constexpr (sizeof(B) == 4) mma_tf32(products, a[i].leading, b[i].rest);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) mma_tf32(products, a[i].leading, b[i].leading);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += products[i];
  }
}

}  // namespace encoding_ops::kernels
